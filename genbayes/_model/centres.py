"""Where a model centres each observation, which locates the data even if the loss is flat."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, ExpandedDistribution, Independent, constraints

from genbayes._model import energy, latents
from genbayes._model.factors import Factor
from genbayes._model.messages import unwrap
from genbayes._model.observations import broadcasts_to
from genbayes._model.sites import Observed, is_data
from genbayes._model.target import Target
from genbayes._model.tracing import trace

# A guess needs only so many of a site's observations: this number, or ten for each parameter.
_ENOUGH = 2_000

# From z to the residuals, and to the slopes of the centres with shape (residuals, coordinates).
Residuals = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _location(q: Any) -> Any:
    """The `loc` of a distribution that has one in the units of its values, or else its mean."""
    while isinstance(q, ExpandedDistribution | Independent):
        q = q.base_dist
    is_real = getattr(q.support, "base_constraint", q.support) is constraints.real
    if is_real and hasattr(q, "loc"):
        return q.loc
    # The model itself never asks for the mean, so a mean that fails costs only a guess.
    with suppress(Exception):
        return q.mean
    return None


def _pair(site: Observed) -> tuple[Any, Any] | None:
    """A site's observations and their centres, on a scale where the centres move freely."""
    fn = site.site["fn"]
    q = fn.quote if isinstance(fn, Factor) else fn
    q = unwrap(q) if isinstance(q, Distribution) else q
    centre: Any = getattr(fn, "act", None) if q is None else _location(q)
    if not (hasattr(centre, "shape") and broadcasts_to(centre.shape, jnp.shape(site.value))):
        return None
    observed, centre = jnp.asarray(site.value, float), jnp.asarray(centre, float)
    if q is not None and q.support is constraints.nonnegative_integer:
        return jnp.log(observed + 0.5), jnp.log(centre + 0.5)
    if q is not None and any(
        q.support is s for s in (constraints.positive, constraints.nonnegative)
    ):
        return jnp.log(observed), jnp.log(centre)
    return observed, centre


def residuals_of(target: Target) -> Residuals:
    """Each observation less its prediction, or less the centre of its distribution.

    Sites that have neither are left out, and masked observations are NaN.
    """

    def evaluate(_: None, z: jax.Array) -> dict[str, Any]:
        sites = target.call.run(partial(latents.constrain, target.layout, z))[0]
        parts = [jnp.zeros(0)]
        for site in (Observed(site) for site in sites.values() if is_data(site)):
            if (pair := _pair(site)) is None:
                continue
            residuals = pair[0] - pair[1]
            if site.shape == residuals.shape:
                residuals = jnp.where(site.mask, residuals, jnp.nan)
            # The same irregular rows on every call, so that no pattern in their order matters.
            picked = np.random.default_rng(0).permutation(residuals.size)
            parts.append(residuals.ravel()[picked[: max(_ENOUGH, 10 * target.size)]])
        return {"residuals": jnp.concatenate(parts)}

    traced = trace(evaluate, None, np.zeros(target.size))

    def at(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return traced.once("residuals", z), -energy.jacobian(traced, "residuals", z)

    return at
