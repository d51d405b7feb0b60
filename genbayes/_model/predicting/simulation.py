"""Predictions and replicated data, for each draw of the parameters."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Unit

from genbayes._compiling.indexing import check_ranges
from genbayes._compiling.jaxprs import uses
from genbayes._compiling.program import Program
from genbayes._compiling.tracing import trace
from genbayes._model.call import Call
from genbayes._model.factors import Factor, simulator
from genbayes._model.messages import Site, arrays_in, is_in_scan, unwrap
from genbayes._model.target import Target, check_stored
from genbayes._model.visits import Visit

Values = dict[str, np.ndarray]

_FOR_NEW_GROUPS = (
    "To predict for a new group, fit with an effect for it that no row uses, or let the model "
    "draw its effect at a site that the fit does not visit; either way it comes from the prior."
)


def random_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    """The data of `count` JAX keys. Splitting one would cost a compilation."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(data: jax.Array) -> jax.Array:
    """One of `random_keys` as a key of the usual kind, whichever kind is JAX's default."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _prediction_at(site: Site, key: jax.Array) -> Any:
    """A new draw or point prediction for an observed site, or None if it can give neither."""
    fn, observed = site["fn"], site["value"]
    if isinstance(fn, Factor):
        if (source := simulator(fn.predictive)) is None:
            return fn.prediction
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


def fitted_value(values: dict[str, jax.Array], visit: Visit, site: Site) -> Any:
    """The draw of a latent site, or None if the fit had no such site, which is then drawn anew."""
    if visit.name not in values:
        return None
    value = values[visit.name]
    fitted, wanted = value.shape[len(visit.steps) :], site["fn"].shape()
    if fitted != (*site["kwargs"]["sample_shape"], *wanted):
        raise ValueError(
            f"Site '{visit.name}' was fitted with shape {fitted}, but these arguments give it "
            f"shape {wanted}. Keep its size as it was in the fit. {_FOR_NEW_GROUPS}"
        )
    # NumPyro draws the steps of a longer `scan` that the fit did not reach.
    return value[visit.step] if value.shape[: len(visit.steps)] == visit.steps else value


def _in_turn(program: Program, name: str, data: list[Any], *inputs: Any) -> Any:
    """One draw after another. Side by side, the chains of fields would all wait for the slowest."""
    return jax.lax.map(lambda one: program.call(data, name, *one), inputs)


def predictor(
    target: Target,
    call: Call,
    example: Values,
    kept: Callable[[jax.Array], jax.Array] = lambda value: value,
) -> Callable[[Values, np.random.Generator], Values]:
    """A function from draws of the latent sites to what is `kept` of their predictions."""
    names = list(target.layout)
    sizes: dict[str, int] = {}

    def predict(_: None, values: dict[str, jax.Array], key: jax.Array) -> dict[str, Any]:
        model_key, key = jax.random.split(as_key(key))
        sites, predictions = call.run(partial(fitted_value, values), model_key)[0], OrderedDict()
        for index, (site_name, site) in enumerate(sites.items()):
            found = site["value"] if site["type"] in ("sample", "deterministic") else None
            if site.get("is_observed") and site["type"] == "sample":
                found = _prediction_at(site, jax.random.fold_in(key, index))
            for name, value in arrays_in(site_name, found).items():
                if name not in names or value.shape != values[name].shape:
                    predictions[name] = kept(value)
                    sizes[name] = predictions[name].size
        return {"sites": predictions}

    inputs = {name: example[name][0] for name in names}, np.zeros(2, np.uint32)
    traced = trace(predict, None, *inputs)
    has_field = any(site.field for site in target.sites)
    is_uneven = has_field and uses(traced.program.select("sites"), "while")
    is_in_turn = is_uneven and jax.default_backend() == "cpu"
    mapped = partial(traced.map, apply=_in_turn) if is_in_turn else traced.map

    def run(values: Values, rng: np.random.Generator) -> Values:
        keys = random_keys(rng, len(values[names[0]]))
        check_stored(len(keys), sizes, "Predict fewer rows at a time.")
        if call is not target.call:
            cure = f"Use the fit's numbers for the groups. {_FOR_NEW_GROUPS}"
            check_ranges(traced, *inputs, names=("sites",), cure=cure)
        return dict(mapped("sites", {name: values[name] for name in names}, keys))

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
            f"The dependence within {fields} is measured by simulation, which needs each to be "
            "observed as a NumPy array."
        )
    return [target.with_fields({name: draws[name][i] for name in fields}) for i in range(count)]
