"""Counts that are more or less dispersed than a Poisson's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, aligned, as_floats
from genbayes._scoring.families.base import Family, rejection_sample
from genbayes._scoring.settings import require_between, require_nonnegative
from genbayes._scoring.shortcuts.elementary import log_factorial

# More rounding error than this in log q would distort the chance of acceptance by over 1%.
_MOST_ROUNDING = 1e-2
# Half of the largest 32-bit integer, so that draws above the mode fit too.
_LARGEST_MODE = 2**30


class ConwayMaxwellPoisson(Family):
    """The Conway–Maxwell–Poisson distribution, rateˣ / (x!)^dispersion (Shmueli et al. 2005).

    A dispersion of 1 gives the Poisson. A smaller one spreads the counts, as far as the geometric
    at 0, and a larger one concentrates them. Arrays of parameters make a regression. Score it
    with `Count`. Draws are exact; they are −1 if the parameters define no distribution, or its
    mode is too large to represent.

    Examples
    --------
    >>> from genbayes import rules
    >>> print(f"{rules.Count()(ConwayMaxwellPoisson(2.0, 0.5), 3):.4f}")
    3.5685
    """

    def __init__(self, rate: Any, dispersion: Any) -> None:
        require_between("ConwayMaxwellPoisson's rate", rate, 0)
        self.rate, self.dispersion = as_floats(rate), as_floats(dispersion)
        require_nonnegative("dispersion", dispersion)
        self._set_support(constraints.nonnegative_integer, ())
        self._set_parameters((self.rate, 0), (self.dispersion, 0))

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        return self._linear(x, log_factorial(x))

    def log_ratios(self, x: Array, values: Array) -> Array:
        values, x = values[..., 0], x[None]
        return self._linear(values - x, log_factorial(values) - log_factorial(x))[..., None]

    def _linear(self, count: Array, log_factorials: Array) -> jax.Array:
        count, rate, dispersion = aligned(count, self.rate, self.dispersion)
        return jnp.log(rate) * count - dispersion * log_factorials

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        """Draw by rejection. As log q is concave, it lies under a flat top with straight tails."""
        log_rate, dispersion = power * jnp.log(parameters[0]), power * parameters[1]

        def log_q(x: Array) -> Array:
            return x * log_rate - dispersion * gammaln(x + 1)

        mode = jnp.where(log_rate > 0, jnp.floor(jnp.exp(log_rate / dispersion)), 0.0)
        decay_length = jnp.where(log_rate < 0, -1 / log_rate, jnp.inf)
        half_width = jnp.ceil(jnp.minimum(jnp.sqrt((mode + 1) / dispersion), decay_length))
        ends = jnp.stack([jnp.maximum(mode - half_width, 0), mode + half_width])
        heights = log_q(ends) - log_q(mode)
        # The log ratio of the first step outwards from each end, which bounds all later ones.
        falls = jnp.stack(
            [
                jnp.where(ends[0] > 0, dispersion * jnp.log(ends[0]) - log_rate, -jnp.inf),
                log_rate - dispersion * jnp.log(ends[1] + 1),
            ]
        )
        top = ends[1] - ends[0] + 1
        log_masses = jnp.append(heights - jnp.log(jnp.expm1(-falls)), jnp.log(top))
        is_exact = jnp.abs(mode * log_rate) * jnp.finfo(mode.dtype).eps < _MOST_ROUNDING
        is_valid = is_exact & (dispersion >= 0) & (mode < _LARGEST_MODE)

        def propose(key: jax.Array) -> tuple[Array, Array]:
            part_key, place_key = jax.random.split(key)
            part, u = jax.random.categorical(part_key, log_masses), jax.random.uniform(place_key)
            steps = 1 + jnp.floor(jnp.log1p(-u) / falls)
            x = jnp.append(ends + steps * np.array([-1, 1]), ends[0] + jnp.floor(u * top))[part]
            envelope = jnp.append(heights + steps * falls, 0.0)[part]
            log_chance = jnp.where(x >= 0, log_q(x) - log_q(mode) - envelope, -jnp.inf)
            return jnp.where(is_valid, x, -1).astype(int), jnp.where(is_valid, log_chance, 0.0)

        return rejection_sample(key, propose, jnp.array(-1, dtype=int))
