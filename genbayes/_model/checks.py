"""Points at which a target can be evaluated, or else an error that says which site is at fault."""

from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from genbayes._model import latents
from genbayes._model.building import prior_terms
from genbayes._model.observations import first_rows, refuse_observations
from genbayes._model.sites import Observed, is_data
from genbayes._model.target import Target
from genbayes._model.tracing import trace


def usable_starts(target: Target, candidates: np.ndarray, count: int) -> np.ndarray:
    """The first `count` candidates where the density and its gradient are finite."""
    every_row = jax.device_put(np.ones(target.num_rows))
    starts = []
    for z in candidates:
        value, gradient, _ = target.probe(every_row, z, 1.0)
        if np.isfinite(value) and np.isfinite(gradient).all():
            starts.append(z)
        if len(starts) == count:
            break
    if not starts:
        _explain_failure(target, candidates[0])
    return np.resize(starts, (count, target.size))


def check_gradients(target: Target, points: np.ndarray) -> None:
    """Refuse a site whose loss changes from point to point without ever having a slope."""
    no_rows = jax.device_put(np.zeros(target.num_rows))
    for index, (site, alone) in enumerate(
        zip(target.sites, np.eye(len(target.sites)), strict=True)
    ):
        totals = []
        for z in points:
            _, gradient, by_site = target.probe(no_rows, z, 0.0, alone)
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


def _explain_failure(target: Target, z: np.ndarray) -> NoReturn:
    data: list[Observed] = []

    def inspect(_: None, z: jax.Array) -> dict[str, Any]:
        sites, jacobians = target.call.run(partial(latents.constrain, target.layout, z))
        data[:] = [Observed(site) for site in sites.values() if is_data(site)]
        rows = [
            (s.value, s.by_row(s.mask & ~jax.numpy.asarray(s.valid)), s.by_row(s.terms))
            for s in data
        ]
        hidden = [s.by_row(s.unmasked) for s in data]
        return {"all": (rows, hidden, prior_terms(sites, jacobians))}

    found = trace(inspect, None, z).map("all", z[None])
    rows, hidden, priors = jax.tree.map(lambda x: x[0], found)
    for site, (obs, invalid, terms), unmasked in zip(data, rows, hidden, strict=True):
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
    gradient = target.probe(np.ones(target.num_rows), z, 1.0)[1]
    raise ValueError(
        f"The gradient with respect to {target.sites_of(~np.isfinite(gradient))} is NaN or "
        f"infinite, though the losses at {[site.name for site in target.sites]} are finite. Look "
        "for a square root or a norm at 0, or for a jnp.where whose unused branch is NaN."
    )
