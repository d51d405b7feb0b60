"""A density raised to a power, as if each observation counted for less."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, aligned, as_floats, nan_unless, vmap_leading
from genbayes._scoring.distributions import as_density, unexpanded
from genbayes._scoring.families.base import Family
from genbayes._scoring.families.gaussian import GaussianGraphical
from genbayes._scoring.quadrature import quadrature
from genbayes._scoring.settings import require_between
from genbayes._scoring.supports import is_box, is_grid
from genbayes._scoring.unnormalized import Field, Unnormalized

# The proposal is close to q and nearly always accepted, so this many steps forget the start.
_METROPOLIS_STEPS = 30


class Overdispersed(Unnormalized):
    """`base` to the power 1/φ, where φ is `dispersion` (Parry 2014, equation 15).

    For a normal base this multiplies the variance by φ. With the base fixed and ℓ = q′/q, the
    Hyvärinen estimate on the whole line is φ̂ = −Σℓ²/Σℓ′ (equation 16). It can be simulated if
    the base is one of `families`, a normal vector, or a distribution of one number. Draws are
    NaN, or −1 for counts, where the power has no finite sum or integral.

    Parameters
    ----------
    base
        A NumPyro distribution or an `Unnormalized`.
    dispersion
        A positive number, or one per observation.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> from genbayes import rules
    >>> rules.Hyvarinen()(Overdispersed(dist.Normal(0, 1), 4.0), [0.0, 4.0]).tolist()
    [-0.25, 0.25]
    """

    base: Unnormalized
    dispersion: Array

    def __init__(self, base: Any, dispersion: Any) -> None:
        require_between("Overdispersed's dispersion", dispersion, 0)
        self.base, self.dispersion = as_density(base), as_floats(dispersion)
        if isinstance(self.base, Overdispersed):
            inner, outer = aligned(self.base.dispersion, self.dispersion)
            self.base, self.dispersion = self.base.base, inner * outer
        if (normal := unexpanded(self.base)) is not None and self.base.is_gaussian:
            loc = jnp.broadcast_to(normal.loc, self.base.batch_shape + normal.event_shape)
            self.base = GaussianGraphical(loc, normal.precision_matrix)
        self._set_support(self.base.support, self.base.event_shape)
        self.batch_shape = np.broadcast_shapes(self.base.batch_shape, self.dispersion.shape)
        self.is_gaussian = self.base.is_gaussian
        is_number = self.event_shape == () and (is_box(self.support) or is_grid(self.support))
        self.can_sample = is_number or isinstance(self.base, Family)

    def log_density(self, x: Array) -> jax.Array:
        return jnp.divide(*aligned(self.base.log_density(self.broadcast(x)), self.dispersion))

    def field(self, obs: Any) -> Field | None:
        return None if self.batch_shape else self.base.field(obs)

    def coordinates(self, x: Array) -> Array:
        return self.base.coordinates(x)

    def assemble(self, coordinates: Array) -> Array:
        return self.base.assemble(coordinates)

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        slope, curvature = self.base.derivatives(x)
        return self._per_coordinate(slope), self._per_coordinate(curvature)

    def log_ratios(self, x: Array, values: Array) -> Array:
        return self._per_coordinate(self.base.log_ratios(x, values))

    def _per_coordinate(self, values: Array) -> Array:
        return jnp.divide(*aligned(values, self.dispersion[..., None]))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if isinstance(self.base, Family):
            return self.base.sample_power(key, sample_shape, 1 / self.dispersion)
        if not self.can_sample:
            return super().sample(key, sample_shape)
        shape = tuple(sample_shape) + self.batch_shape
        nodes, log_weights = quadrature(self)
        is_valid = ~jnp.isnan(log_weights).any(0)
        if self.support.is_discrete:
            draws = _take(nodes, _draw_indices(key, log_weights, shape))
            return jnp.where(jnp.broadcast_to(is_valid, shape), draws, -1)
        return nan_unless(is_valid, self._sample_continuous(key, jnp.sort(nodes, axis=0), shape))

    def _sample_continuous(self, key: jax.Array, nodes: Array, shape: tuple[int, ...]) -> Array:
        """Propose from a fine histogram of q, and remove its small error by Metropolis steps."""
        at_nodes, widths = self.log_density(nodes), jnp.diff(nodes, axis=0)
        heights = jnp.logaddexp(at_nodes[:-1], at_nodes[1:])

        def step(state: tuple[Array, Array], key: jax.Array) -> tuple[Any, None]:
            cell_key, place_key, accept_key = jax.random.split(key, 3)
            cell = _draw_indices(cell_key, heights + jnp.log(widths), shape)
            x = _take(nodes, cell) + _take(widths, cell) * jax.random.uniform(place_key, shape)
            log_weight = self.log_density(x) - _take(heights, cell)
            move = log_weight - state[1] > -jax.random.exponential(accept_key, shape)
            return (jnp.where(move, x, state[0]), jnp.where(move, log_weight, state[1])), None

        start = jnp.full(shape, jnp.nan), jnp.full(shape, -jnp.inf)
        return jax.lax.scan(step, start, jax.random.split(key, _METROPOLIS_STEPS))[0][0]


def _draw_indices(key: jax.Array, log_weights: Array, shape: tuple[int, ...]) -> Array:
    """Indices into the first axis, drawn by bisection so that memory does not grow with it."""
    cumulative = jnp.moveaxis(jnp.cumsum(jax.nn.softmax(log_weights, axis=0), axis=0), 0, -1)
    search = vmap_leading(jnp.searchsorted, cumulative.ndim - 1)

    def one(u: Array) -> Array:
        return search(cumulative, (1 - u) * cumulative[..., -1])

    return vmap_leading(one, len(shape) + 1 - cumulative.ndim)(jax.random.uniform(key, shape))


def _take(table: Array, index: Array) -> Array:
    """table[index[..., b], b] for each member b of the batch."""
    flat = index.reshape(-1, *table.shape[1:])
    return jnp.take_along_axis(table, flat, axis=0).reshape(index.shape)
