"""The values that each coordinate of a discrete observation can take."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, as_floats, column, is_traced, namespace
from genbayes._scoring.distributions import name_of
from genbayes._scoring.quadrature import LONGEST_RANGE
from genbayes._scoring.supports import Spins, bounds, entry_support
from genbayes._scoring.unnormalized import Unnormalized


class Grid(NamedTuple):
    """The evenly spaced values of each coordinate, and where an observation lies among them.

    A coordinate takes the values `lower` + `step` · k, for k from 0 to `last`, and is observed at
    k = `position`. The arrays are shaped like `q.coordinates(x)`. For counts, `last` is infinite.
    """

    q: Unnormalized
    x: Array
    lower: Array
    step: int
    last: Array
    position: Array

    @classmethod
    def at(cls, q: Unnormalized, x: Array) -> Grid:
        lower, upper = (
            q.coordinates(namespace(bound).broadcast_to(as_floats(bound), x.shape))
            for bound in bounds(q.support)
        )
        step = 2 if isinstance(entry_support(q.support), Spins) else 1
        return cls(q, x, lower, step, (upper - lower) / step, (q.coordinates(x) - lower) / step)

    def log_ratios(self, positions: Array) -> Array:
        """Return log q(y) − log q(x), where y has coordinate j moved to `positions[k, ..., j]`."""
        values = (self.lower[None] + self.step * positions).astype(int)
        return self.q.log_ratios(self.x, values)

    def neighbours(self) -> tuple[Array, Array]:
        """The log ratios one step down and one step up, and whether each of those steps exists.

        A step that would leave the support stays put, so that no gradient is NaN.
        """
        xp = namespace(self.position, self.last)
        here = self.position
        exists = xp.stack([here > 0, here < self.last])
        positions = xp.where(exists, xp.stack([here - 1, here + 1]), here[None])
        return self.log_ratios(positions), exists

    def all_log_ratios(self) -> Array:
        """Return the log ratio to each value of each coordinate, on a first axis padded with −∞."""
        positions = self._all_positions()
        log_ratios = self.log_ratios(np.minimum(positions, self.last[None]))
        exists = positions <= self.last[None]
        return log_ratios if exists.all() else jnp.where(exists, log_ratios, -np.inf)

    def is_current(self) -> Array:
        """Which entry of `all_log_ratios()` is the observation itself."""
        return self._all_positions() == self.position[None]

    def _all_positions(self) -> np.ndarray:
        """The positions from 0 to the last that any coordinate has, on a first axis."""
        if is_traced(self.last):
            raise ValueError(
                f"This rule lists every value of a coordinate, but the range of "
                f"{name_of(self.q)} is traced. Pass its limits as NumPy arrays, or use "
                f"rules.Count()."
            )
        if (most := np.max(self.last, initial=0) + 1) > LONGEST_RANGE:
            raise ValueError(
                f"This rule lists every value of a coordinate, and {most:,.0f} is over the limit "
                f"of {LONGEST_RANGE:,}. Use rules.Count(), which reads only two neighbours."
            )
        return column(np.arange(int(most)), self.last.ndim)
