"""Reweight the table of a quadrature, and read quantiles, draws and moments from it."""

from abc import abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import ROUNDING_STEPS, Array, nan_unless
from genbayes._scoring.modes import Link
from genbayes._scoring.quadrature import Quadrature, quadrature
from genbayes._scoring.supports import bounds, contains

# The most probability at a count where a sum is cut off. It is below the tolerance for a whole sum,
# as many more counts lie beyond.
_MOST_AT_CUT = 1e-7
# The most probability at one node of an integral. More means that a peak is too narrow to resolve.
_MOST_AT_NODE = 0.2


def quantiles(table: Quadrature, levels: Array) -> Array:
    """Quantiles at `levels`, which broadcast with the batch: exact on atoms, else interpolated."""
    if table.is_discrete:
        return atom_quantiles(table.nodes, jnp.exp(table.log_weights), levels)
    # Nodes without weight are out of order, so each is replaced by the one before it.
    used = table.log_weights != -jnp.inf
    first = jnp.where(used, table.nodes, jnp.inf).min(0)
    nodes = jax.lax.cummax(jnp.where(used, table.nodes, first))
    below = jax.lax.cummax(table.tail_masses()[0])
    interpolate = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")
    return interpolate(levels, jnp.moveaxis(below, 0, -1), jnp.moveaxis(nodes, 0, -1))


def atom_quantiles(atoms: Array, weights: Array, levels: Array) -> Array:
    """The first of the sorted atoms at which the total weight reaches each level."""

    def first(level: Array, total: Array, atoms: Array) -> Array:
        # Rounding must not decide a tie, such as for the median of a fair coin.
        target = level * total[-1] * (1 - ROUNDING_STEPS * jnp.finfo(total.dtype).eps)
        return jnp.where(jnp.isnan(target), jnp.nan, atoms[jnp.searchsorted(total, target)])

    columns = (jnp.moveaxis(array, 0, -1) for array in (jnp.cumsum(weights, axis=0), atoms))
    return jnp.vectorize(first, signature="(),(n),(n)->()")(levels, *columns)


def reweighted(
    table: Quadrature, log_factor: Array, support: Constraint
) -> tuple[Quadrature, Array]:
    """Return the table for a density times exp(`log_factor`), and the log of that product's total.

    Both are NaN where the nodes stop short of the product's mass, or are too few to resolve it.
    """
    used = table.log_weights != -jnp.inf
    log_weights = table.log_weights + jnp.where(used, log_factor, 0.0)
    log_total = logsumexp(log_weights, axis=0)
    table = Quadrature(table.nodes, log_weights - log_total)
    weights = jnp.exp(table.log_weights)
    if support.is_discrete:
        lower, upper = bounds(support)
        cut = weights[0] * (table.nodes[0] > lower) + weights[-1] * (table.nodes[-1] < upper)
        sound = cut < _MOST_AT_CUT
    else:
        sound = (table.mean(1.0) > 0) & (weights.max(0) < _MOST_AT_NODE)
    log_weights = nan_unless(sound, table.log_weights)
    return Quadrature(table.nodes, log_weights), nan_unless(sound, log_total)


def focused_quadrature(q: dist.Distribution, point: Array, width: Array) -> Quadrature:
    """Return a table for the continuous `q`, with extra nodes round a kink at `point`.

    They lie within a few `width`s of it, measured after the `Link` of q.
    """
    return quadrature(q, split=point, detail=_LinkedNormal(q.support, point, width))


class _LinkedNormal(dist.Distribution):
    """A density that is normal after the `Link` of a support. It only attracts nodes."""

    def __init__(self, support: Constraint, point: Array, width: Array) -> None:
        self._support, self.link = support, Link.of(support)
        self.loc, self.scale = self.link.from_support(point), width
        super().__init__(np.broadcast_shapes(point.shape, width.shape), validate_args=False)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        t = self.link.from_support(value)
        return jax.scipy.stats.norm.logpdf(t, self.loc, self.scale) - self.link.to_support(t)[1]


class Tabulated(dist.Distribution):
    """A distribution of one number whose draws and moments come from a quadrature."""

    @abstractmethod
    def _table(self) -> Quadrature:
        """Return the table. It has all the axes of (nodes, *batch_shape), and broadcasts to it."""

    def _on_support(self, log_prob: Callable[[Array], Array], value: Array) -> Array:
        """Return `log_prob(value)`, or −∞ outside the support, where it may be undefined."""
        inside = contains(self.support, value) | jnp.isnan(value)
        safe = jnp.where(inside, value, self.support.feasible_like(value))
        return jnp.where(inside, log_prob(safe), -jnp.inf)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            draws = quantiles(self._table(), 1 - jax.random.uniform(key, self.shape(sample_shape)))
        if not self.support.is_discrete:
            return draws
        # An integer cannot be NaN, so a failed draw is put outside the support instead.
        return jnp.where(jnp.isnan(draws), jnp.iinfo(jnp.int32).min, draws).astype(int)

    @property
    def mean(self) -> jax.Array:
        table = self._table()
        return jnp.broadcast_to(table.mean(table.nodes), self.batch_shape)

    @property
    def variance(self) -> jax.Array:
        table = self._table()
        deviations = table.nodes - table.mean(table.nodes)[None]
        return jnp.broadcast_to(table.mean(deviations**2), self.batch_shape)
