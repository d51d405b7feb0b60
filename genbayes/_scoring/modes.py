"""Find where a density of one number keeps its mass, after a link has removed its boundary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, as_floats, column, is_traced
from genbayes._scoring.distributions import Normalized, unexpanded
from genbayes._scoring.supports import bounds
from genbayes._scoring.unnormalized import Unnormalized

# Just under ½, so that the square of the farthest point does not overflow.
_SAFE_POWER = 1 / 2.2
# The shrinking radii, in asinh t, of the search for a mode, and then the widths that it may have.
# On the line, data come in any units: modes up to 1e17, and widths from 1e-9 to 5e11. After a log
# or a logit, t is at most a few hundred.
_SEARCH_ON_LINE = 40.0 / 4.0 ** np.arange(16), 2.0 ** np.arange(-30, 40)
_SEARCH_ON_LOGS = 8.0 / 4.0 ** np.arange(10), 2.0 ** np.arange(-16, 7)


@dataclass(frozen=True)
class Link:
    """The map t(x) from a support to the whole line: the identity, a log or a logit.

    A density with a pole or a zero at a boundary has a plain exponential tail in t, which is easy
    to integrate.
    """

    # None where that side is open.
    lower: Array
    upper: Array

    @classmethod
    def of(cls, support: Constraint) -> Link:
        limits = [as_floats(bound) for bound in bounds(support)]
        return cls(*(b if is_traced(b) or np.isfinite(b).any() else None for b in limits))

    @property
    def is_line(self) -> bool:
        return self.lower is None and self.upper is None

    @property
    def is_interval(self) -> bool:
        return self.lower is not None and self.upper is not None

    def to_support(self, t: Array) -> tuple[Array, Array]:
        """Return the inverse link x(t), which increases, and the log of its slope."""
        match self.lower, self.upper:
            case None, None:
                return t, jnp.zeros_like(t)
            case lower, None:
                return lower + jnp.exp(t), t
            case None, upper:
                return upper - jnp.exp(-t), -t
        width = jnp.subtract(self.upper, self.lower)
        log_slope = jnp.log(width) - jax.nn.softplus(t) - jax.nn.softplus(-t)
        return self.lower + width * jax.nn.sigmoid(t), log_slope

    def from_support(self, x: Array) -> Array:
        """Return t(x), or 0 where x is not strictly inside the support."""
        if self.is_line:
            return x
        above = 1.0 if self.lower is None else x - self.lower
        below = 1.0 if self.upper is None else self.upper - x
        inside = (above > 0) & (below > 0)
        return jnp.log(jnp.where(inside, above, 1.0)) - jnp.log(jnp.where(inside, below, 1.0))

    def usable_range(self) -> tuple[Array, Array]:
        """Return the range of t in which floating point can tell x from the boundary."""
        precision = jnp.finfo(jnp.result_type(float))
        if self.is_line:
            return -(precision.max**_SAFE_POWER), precision.max**_SAFE_POWER
        # A third of the exponent's range leaves room for second derivatives in x.
        far = float(np.log(precision.max)) / 3
        unit = jnp.subtract(self.upper, self.lower) if self.is_interval else 1.0

        def toward(bound: Array | None) -> Array:
            if bound is None:
                return far
            spacing = jax.lax.stop_gradient(2 * precision.eps * jnp.abs(bound) / unit)
            return jnp.minimum(far, -jnp.log(spacing))

        return -toward(self.lower), toward(self.upper)


def find_modes(q: Unnormalized, link: Link) -> list[tuple[Array, Array, Array]]:
    """Return the position in t, and the widths to left and right, of each known mode of `q`.

    A mixture has one for each component. Any other density is taken to have one.
    """
    base = unexpanded(q)
    if isinstance(base, dist.MixtureGeneral):
        parts = base.component_distributions
        return [mode for part in parts for mode in find_modes(Normalized(part), link)]
    if isinstance(base, dist.MixtureSameFamily):
        components = Normalized(base.component_distribution)
        found = find_modes(components, Link.of(components.support))
        return [
            tuple(jnp.broadcast_to(value, components.batch_shape)[..., k] for value in mode)
            for mode in found
            for k in range(base.mixture_size)
        ]
    if link.is_line and base is not None and hasattr(base, "loc") and hasattr(base, "scale"):
        # Left differentiable, so that a kink at `loc` stays on a panel's edge as it moves.
        return [(base.loc, base.scale, base.scale)]
    return [_search_for_mode(q, link)]


def _search_for_mode(q: Unnormalized, link: Link) -> tuple[Array, Array, Array]:
    """Return the highest point in t, and how far to each side the log density drops by 1."""
    low, high = (jnp.broadcast_to(end, q.batch_shape) for end in link.usable_range())

    def height(t: Array) -> Array:
        x, log_slope = link.to_support(jnp.clip(t, low, high))
        value = jax.lax.stop_gradient(q.log_density(x) + log_slope)
        return jnp.where(jnp.isfinite(value) & (t >= low) & (t <= high), value, -jnp.inf)

    # Steps are even in asinh t, so that a mode at any order of magnitude is found. Nine
    # trial points are a quarter of the radius apart, and that quarter is the next radius.
    def zoom(centre: Array, radius: Array) -> tuple[Array, None]:
        trial = centre + radius * column(np.linspace(-1, 1, 9), len(q.batch_shape))
        best = jnp.argmax(height(jnp.sinh(trial)), axis=0, keepdims=True)
        return jnp.take_along_axis(trial, best, axis=0)[0], None

    radii, distances = _SEARCH_ON_LINE if link.is_line else _SEARCH_ON_LOGS
    # A copy, because JAX remembers the precision at which it has traced a NumPy array.
    mode = jnp.sinh(jax.lax.scan(zoom, jnp.zeros(q.batch_shape), radii.copy())[0])
    offsets = column(np.concatenate([[0], -distances, distances]), len(q.batch_shape))
    heights = height(mode + offsets)
    near = (heights[1:] > heights[0] - 1).reshape(2, len(distances), *q.batch_shape)
    left, right = distances[0] * 2.0 ** (near.sum(1) - 1)
    return mode, left, right
