"""Sums over counts that are spread too widely to visit one by one.

The range is cut into panels of five evenly spaced counts. The spacing is 1 at first, where a sum
is exact, and grows along the range if it has to; there a panel sums the polynomial through its
five terms. That suits a summand that is smooth wherever the distribution is wide.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpy.polynomial import polynomial

from genbayes._scoring.arrays import Array, as_floats, column, nan_unless
from genbayes._scoring.quadrature import WINDOW, is_complete, moment, window_start
from genbayes._scoring.supports import bounds
from genbayes._scoring.unnormalized import Unnormalized

# Five is the most evenly spaced nodes whose weights are all positive.
_OFFSETS = np.arange(-2.0, 3)
# A panel ends half a stride beyond its outer nodes.
_EDGE = _OFFSETS[-1] + 0.5
_PANELS = -(-WINDOW // len(_OFFSETS))
# The range reaches this many sds from the mean, and above it this many times variance / mean as
# well, which is the length of a negative binomial's tail. Beyond that lies about 1e-9 of the mass.
_SDS = 7
_TAIL_LENGTHS = 15
# Counts past this are not all floats, and past the last growth rate panels would be too coarse.
_LONGEST = 2.0**52
_GROWTH_RATES = np.linspace(0, 0.2, 201)
_TOTAL_STRIDES = np.exp(np.outer(_GROWTH_RATES, range(_PANELS))).sum(1)
_LOG_LENGTHS = np.log(len(_OFFSETS)) + np.log(_TOTAL_STRIDES)


class Panels(NamedTuple):
    """Evenly spaced counts in groups of five, with their log probabilities.

    These have the shape (panels, 5, *batch). `strides`, the spacing, is one number for each panel.
    """

    nodes: jax.Array
    strides: jax.Array
    log_probabilities: jax.Array

    def weights(self, until: Array = _EDGE) -> jax.Array:
        """The weights that sum each panel up to `until`, in strides from its middle node.

        By Euler and Maclaurin, a sum of f is the integral of f − f″/24 + 7f⁗/5760 between the
        half-integers at its ends.
        """
        lagrange = np.linalg.inv(polynomial.polyvander(_OFFSETS, len(_OFFSETS) - 1))
        total = jnp.zeros(())
        for order, factor in [(0, 1), (2, -1 / 24), (4, 7 / 5760)]:
            integral = polynomial.polyint(polynomial.polyder(lagrange, order), lbnd=-_EDGE)
            value: Array = 0.0
            for coefficients in integral[::-1]:
                value = value * until + column(coefficients, self.nodes.ndim - 2)
            total += factor * value * self.strides ** (1 - order)
        return total


def panels_of(q: Unnormalized, rank: int = 0) -> Panels:
    """Return panels that cover `q`, with at least `rank` batch axes, or NaN if they miss mass."""
    lower, upper = map(as_floats, bounds(q.support))
    mean, variance = (jax.lax.stop_gradient(moment(q, name)) for name in ("mean", "variance"))
    reach = _SDS * jnp.sqrt(variance)
    start = jnp.fmax(lower, jnp.floor(mean - reach))
    length = jnp.minimum(upper, mean + reach + _TAIL_LENGTHS * variance / abs(mean)) - start
    # Where single steps will do, the spare ones go to both sides.
    is_wide = (length > WINDOW) & (length < _LONGEST)
    spare = jnp.floor((WINDOW - length) / 2)
    start = jnp.where(length <= WINDOW, jnp.fmax(lower, start - spare), start)
    start = jnp.where(jnp.isnan(length), window_start(q, WINDOW), start)
    rate = jnp.interp(jnp.log(jnp.where(is_wide, length, 1)), _LOG_LENGTHS, _GROWTH_RATES)

    shape = np.broadcast_shapes(q.batch_shape, (1,) * rank)
    growth = jnp.exp(column(np.arange(_PANELS), len(shape)) * jnp.broadcast_to(rate, shape))
    # An odd stride puts every node on a count.
    strides = 2 * jnp.floor(growth / 2) + 1
    middles = start - 0.5 + len(_OFFSETS) * (jnp.cumsum(strides, axis=0) - strides / 2)
    nodes = middles[:, None] + strides[:, None] * column(_OFFSETS, len(shape))
    counts = jnp.minimum(nodes, upper).reshape(-1, *shape).astype(int)
    logs = jnp.where(nodes <= upper, q.log_density(counts).reshape(nodes.shape), -jnp.inf)
    panels = Panels(nodes, strides[:, None], logs)
    log_total = logsumexp(logs + jnp.log(panels.weights()), axis=(0, 1))
    logs = nan_unless(is_complete(log_total, is_discrete=True), logs - log_total)
    return panels._replace(log_probabilities=logs)


def log_power_sum(q: Unnormalized, power: float) -> jax.Array:
    """log Σ q^power."""
    panels = panels_of(q)
    return logsumexp(power * panels.log_probabilities + jnp.log(panels.weights()), axis=(0, 1))


def ranked_probability_score(q: Unnormalized, x: Array) -> jax.Array:
    """E|X − x| − ½E|X − X′|. The sum for the first is cut at x, where it has a kink."""
    panels = panels_of(q, jnp.ndim(x))
    nodes, strides, p = panels.nodes, panels.strides, jnp.exp(panels.log_probabilities)
    masses = p * panels.weights()

    def sum_to(until: Array, values: Array) -> Array:
        return jnp.sum(panels.weights(until) * values, axis=1, keepdims=True)

    # The probability below each node, with half of the node's own.
    totals = masses.sum(1, keepdims=True)
    within = [sum_to(k - 0.5 / strides, p) + sum_to(k + 0.5 / strides, p) for k in _OFFSETS]
    below = jnp.cumsum(totals, axis=0) - totals + jnp.concatenate(within, axis=1) / 2
    mean = jnp.sum(masses * nodes, axis=(0, 1))
    half_spread = jnp.sum(masses * (nodes - mean) * (2 * below - 1), axis=(0, 1))
    cut = jnp.clip((x + 0.5 - nodes[:, 2:3]) / strides, -_EDGE, _EDGE)
    return mean - x + 2 * sum_to(cut, p * (x - nodes)).sum((0, 1)) - half_spread
