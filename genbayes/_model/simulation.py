"""Predictions and replicated data, for each draw of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Unit

from genbayes._model.factors import Factor, simulator
from genbayes._model.latents import Visit
from genbayes._model.messages import Site, is_in_scan, unwrap
from genbayes._model.sites import Call
from genbayes._model.target import Target, check_stored
from genbayes._model.tracing import trace

Values = dict[str, np.ndarray]


def random_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    """The data of `count` JAX keys. Splitting one would cost a compilation."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def _fresh(site: Site, key: jax.Array) -> Any:
    """What an observed site predicts, rather than what it was told; None if it cannot say."""
    fn, observed = site["fn"], site["value"]
    if isinstance(fn, Factor):
        if (source := simulator(fn.quote)) is None:
            return fn.act
        fn, observed = source, fn.observed
    elif isinstance(unwrap(fn), Unit):
        return None
    elif site["infer"].get("role") == "prediction" or is_in_scan(site):
        # A `scan` conditioned on a shorter series has already drawn its forecast.
        return observed
    batch = jnp.shape(observed)[: jnp.ndim(observed) - fn.event_dim]
    try:
        return fn.expand(jnp.broadcast_shapes(batch, fn.batch_shape)).sample(key)
    except NotImplementedError:
        return None


def predictor(
    target: Target, call: Call, example: Values
) -> Callable[[Values, np.random.Generator], Values]:
    """A function from draws of the latent sites to the sites that they predict under `call`."""
    names = [latent.name for latent in target.latents]
    sizes: dict[str, int] = {}

    def predict(_: None, values: dict[str, jax.Array], key: jax.Array) -> dict[str, Any]:
        def choose(visit: Visit, site: Site) -> Any:
            if visit.key not in target.layout:
                return None
            value = values[target.layout[visit.key].name]
            fitted, wanted = value.shape[len(visit.steps) :], site["fn"].shape()
            if fitted != (*site["kwargs"]["sample_shape"], *wanted):
                raise ValueError(
                    f"Site '{site['name']}' was fitted with shape {fitted}, but these arguments "
                    f"give it shape {wanted}. Keep its size as it was in the fit, or give the "
                    "latents of new groups a site of their own."
                )
            # NumPyro draws the steps of a longer `scan` that the fit did not reach.
            return value[visit.step] if value.shape[: len(visit.steps)] == visit.steps else value

        model_key, key = jax.random.split(jax.random.wrap_key_data(key))
        predictions = []
        for index, (name, site) in enumerate(call.run(choose, model_key)[0].items()):
            value = site["value"] if site["type"] in ("sample", "deterministic") else None
            if site.get("is_observed") and site["type"] == "sample":
                value = _fresh(site, jax.random.fold_in(key, index))
            if value is not None and (name not in names or value.shape != values[name].shape):
                predictions.append({name: jnp.asarray(value)})
                sizes[name] = jnp.size(value)
        return {"sites": predictions}

    traced = trace(predict, None, {n: example[n][0] for n in names}, np.zeros(2, np.uint32))

    def run(values: Values, rng: np.random.Generator) -> Values:
        keys = random_keys(rng, len(values[names[0]]))
        check_stored(len(keys), sizes, "Predict fewer rows at a time.")
        found = traced.map("sites", {name: values[name] for name in names}, keys)
        return {name: value for entry in found for name, value in entry.items()}

    return run


def simulated_targets(
    target: Target, z: np.ndarray, count: int, rng: np.random.Generator
) -> list[Target]:
    """Copies of the target whose fields and networks are simulated at `z`."""
    values = target.constrain(z[None], deterministic=False)
    repeated = {name: np.broadcast_to(v, (count, *v.shape[1:])) for name, v in values.items()}
    draws = predictor(target, target.call, values)(repeated, rng)
    fields = [site.name for site in target.sites if site.field]
    if not set(fields) <= set(draws) & set(target.traced.replaceable):
        raise ValueError(
            f"The dependence within {fields} is measured by simulation, which needs a family "
            "that can be simulated, observed as a NumPy array."
        )
    return [target.with_fields({name: draws[name][i] for name in fields}) for i in range(count)]
