"""Points at which a target can be evaluated, or else an error that says which site is at fault."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._compiling.tracing import trace
from genbayes._model.building import prior_terms
from genbayes._model.observations import first_rows, refuse_observations
from genbayes._model.sites import Observed, is_data
from genbayes._model.target import Target


def usable_starts(
    target: Target,
    candidates: np.ndarray,
    count: int,
    fallback: Callable[[], Iterable[np.ndarray]] = tuple,
) -> np.ndarray:
    """The first `count` candidates where the density and its gradient are finite.

    If there are none, `fallback` is asked for more.
    """
    every_row = jax.device_put(np.ones(target.num_rows))

    def is_usable(z: np.ndarray) -> bool:
        return bool(np.isfinite(np.r_[target.evaluate(every_row, z, 1.0)[:2]]).all())

    starts = list(islice(filter(is_usable, candidates), count))
    starts = starts or list(islice(filter(is_usable, fallback()), count))
    if not starts:
        _explain_failure(target, candidates[0])
    return np.resize(starts, (count, target.size))


def check_gradients(target: Target, points: np.ndarray) -> None:
    """Refuse a site whose loss changes from point to point without ever having a slope."""
    no_rows = jax.device_put(np.zeros(target.num_rows))
    for index, site in enumerate(target.sites):
        alone, totals = np.eye(len(target.sites))[index], []
        for z in points:
            _, gradient, by_site = target.evaluate(no_rows, z, 0.0, alone)
            if np.any(np.isfinite(gradient) & (gradient != 0)):
                break
            totals.append(by_site[index])
        else:
            if len(target.sites) == 1 or len(set(totals)) > 1:
                raise ValueError(
                    f"The loss at site '{site.name}' has no gradient: it is flat or made of "
                    "steps, like a 0–1 loss, so NUTS cannot follow it. Use a loss with a slope, "
                    "such as gb.losses.Hinge() or gb.losses.Logistic(), and check that its "
                    "prediction depends on a parameter."
                )


def describe_undefined(target: Target, z: np.ndarray) -> str:
    """Where and why the loss is not a number at `z`, which lies just downhill of a usable point."""
    no_rows = jax.device_put(np.zeros(target.num_rows))
    is_finite = np.isfinite(target.evaluate(no_rows, z, 0.0)[2])
    names = [target.sites[index].name for index in np.flatnonzero(~is_finite)]
    what = f"The gradient of the loss at {[site.name for site in target.sites]} is NaN or infinite"
    if names:
        rows = first_rows(~np.isfinite(next(target.terms(z[None]))[0]))
        what = f"The loss at {names} is NaN or infinite in {rows}"
    values = ", ".join(
        f"{name} = {np.array2string(value[0], precision=4, threshold=6)}"
        for name, value in target.constrain(z[None], deterministic=False).items()
    )
    return (
        f"{what} at {values}, and the loss is still falling as it gets there. Look for a logarithm "
        "or a root of a negative number, an overflow, a scale that has shrunk to 0, an observation "
        "outside a support that moves, or a distribution that the rule cannot sum or integrate. "
        "Rewrite the loss so that it is finite there, or give the parameters priors whose "
        "supports leave those values out."
    )


def _explain_failure(target: Target, z: np.ndarray) -> NoReturn:
    data: list[Observed] = []

    def inspect(_: None, z: jax.Array) -> dict[str, Any]:
        sites, jacobians = target.call.run_at(target.layout, z)
        data[:] = [Observed(site) for site in sites.values() if is_data(site)]
        by_row = [
            (s.value, *map(s.by_row, [s.mask & ~jnp.asarray(s.valid), s.terms, s.unmasked]))
            for s in data
        ]
        return {"all": (by_row, prior_terms(sites, jacobians))}

    by_row, priors = trace(inspect, None, z).entry("all", z)
    for site, (obs, invalid, terms, unmasked) in zip(data, by_row, strict=True):
        if invalid.any():
            refuse_observations(site.name, obs, invalid > 0, site.domain)
        if not np.isfinite(terms).all():
            raise ValueError(
                f"Site '{site.name}' gives NaN or infinity in {first_rows(~np.isfinite(terms))}, "
                "wherever the parameters start. Look for NaN or infinity in the covariates of "
                "those rows, and drop the rows or fill the gaps. If the data are sound, rescale "
                "large covariates, or start nearer with init_strategy=init_to_value(values=...)."
            )
        if np.isnan(unmasked).any():
            raise ValueError(
                f"Site '{site.name}' gives NaN in {first_rows(np.isnan(unmasked))}. A mask hides "
                "the value but not its gradient: replace NaN in the covariates of masked rows "
                "by any number, for example with np.nan_to_num."
            )
    for name, density in priors.items():
        if not np.isfinite(density):
            raise ValueError(
                f"The prior at site '{name}' has log density {density} wherever the parameters "
                "start. Check its arguments for NaN and for values out of range."
            )
    gradient = target.evaluate(np.ones(target.num_rows), z, 1.0)[1]
    raise ValueError(
        f"The gradient with respect to {target.sites_of(~np.isfinite(gradient))} is NaN or "
        f"infinite, though the losses at {[site.name for site in target.sites]} are finite. Look "
        "for a square root or a norm at 0, or for a jnp.where whose unused branch is NaN."
    )
