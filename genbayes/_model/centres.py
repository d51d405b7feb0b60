"""Where a model centres each observation, which locates the data even if the loss is flat."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, ExpandedDistribution, Independent, constraints

from genbayes._compiling import totals
from genbayes._compiling.differences import differences
from genbayes._compiling.tracing import trace
from genbayes._decisions.extended import ExtendedLikelihood
from genbayes._model.factors import Factor
from genbayes._model.messages import unwrap
from genbayes._model.observations import broadcasts_to
from genbayes._model.sites import Observed
from genbayes._model.target import Target

# A first guess gains little from more of a site's observations than the larger of these numbers.
_ENOUGH = 2_000
_ENOUGH_PER_PARAMETER = 10
# The usual continuity correction, which gives a count of 0 a logarithm.
_HALF_COUNT = 0.5

# From z to the residuals, and to the slopes of the centres with shape (residuals, coordinates).
Residuals = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _location(q: Any) -> Any:
    """The `loc` of a distribution that has one in the units of its values, or else its mean."""
    while isinstance(q, ExpandedDistribution | Independent):
        q = q.base_dist
    if isinstance(q, ExtendedLikelihood):
        # Its own mean is an integral for each row, and lies near that of its base.
        return _location(q.base)
    is_real = getattr(q.support, "base_constraint", q.support) is constraints.real
    if is_real and hasattr(q, "loc"):
        return q.loc
    # The model itself never asks for the mean, so a mean that fails costs only a guess.
    with suppress(Exception):
        return q.mean
    return None


def _observed_and_centre(site: Observed) -> tuple[Any, Any] | None:
    """A site's observations and their centres, or None if it has no centres.

    Counts and positive values are returned as logarithms, in which a centre is nearer to linear.
    """
    q = site.fn.predictive if isinstance(site.fn, Factor) else site.fn
    q = unwrap(q) if isinstance(q, Distribution) else q
    centre: Any = getattr(site.fn, "prediction", None) if q is None else _location(q)
    if not (hasattr(centre, "shape") and broadcasts_to(centre.shape, jnp.shape(site.value))):
        return None
    observed, centre = jnp.asarray(site.value, float), jnp.asarray(centre, float)
    support = None if q is None else q.support
    if support is constraints.nonnegative_integer:
        return jnp.log(observed + _HALF_COUNT), jnp.log(centre + _HALF_COUNT)
    if support is constraints.positive or support is constraints.nonnegative:
        return jnp.log(observed), jnp.log(centre)
    return observed, centre


def _rows_to_use(weights: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows in no order, each as often as its weight deserves."""
    # The same irregular rows on every call, so that no pattern in their order matters.
    rng = np.random.default_rng(0)
    if np.ptp(weights) == 0:
        return rng.permutation(len(weights))[:count]
    return rng.choice(len(weights), count, p=weights / weights.sum())


def residuals_of(target: Target, counts: np.ndarray) -> Residuals:
    """A function from z to the residuals, and to the gradients of their centres.

    A residual is an observation less its prediction, or less the centre of its distribution. If no
    site has either, they are read from the code of the losses. Masked observations give NaN.
    """
    enough = max(_ENOUGH, _ENOUGH_PER_PARAMETER * target.size)
    weights = counts * target.entry("weights", np.zeros(target.size))

    def evaluate(_: None, z: jax.Array) -> dict[str, Any]:
        sites = target.call.run_at(target.layout, z)[0]
        found = []
        for site, rows in ((Observed(sites[data.name]), data.rows) for data in target.sites):
            if (pair := _observed_and_centre(site)) is not None:
                residuals = jnp.atleast_1d(pair[0] - pair[1])
                if site.axis is not None and site.shape == residuals.shape:
                    residuals = jnp.moveaxis(jnp.where(site.mask, residuals, jnp.nan), site.axis, 0)
                found.append((residuals, weights[rows]))
        parts = [jnp.zeros(0)]
        for residuals, by_row in found or [(x, weights) for x in differences(target.traced, z)]:
            by_row = by_row if len(by_row) == len(residuals) else np.ones(len(residuals))
            parts.append(residuals[_rows_to_use(by_row, enough)].ravel()[:enough])
        return {"residuals": jnp.concatenate(parts)}

    traced = trace(evaluate, None, np.zeros(target.size))

    def at(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return traced.entry("residuals", z), -totals.jacobian(traced, "residuals", z)

    return at
