"""The values that each coordinate of a discrete observation can take."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, as_floats, column, is_traced, namespace
from genbayes._scoring.distributions import name_of
from genbayes._scoring.quadrature import LONGEST_RANGE
from genbayes._scoring.supports import Spins, bounds, element
from genbayes._scoring.unnormalized import Unnormalized


class Grid(NamedTuple):
    """Coordinate j takes the values lowerⱼ + step · k, for k from 0 to topⱼ, and is at k = rankⱼ.

    The arrays are shaped like `q.coordinates(x)`. For counts, `top` is infinite.
    """

    q: Unnormalized
    x: Array
    lower: Array
    step: int
    top: Array
    rank: Array

    @classmethod
    def at(cls, q: Unnormalized, x: Array) -> "Grid":
        lower, upper = (
            q.coordinates(namespace(bound).broadcast_to(as_floats(bound), x.shape))
            for bound in bounds(q.support)
        )
        step = 2 if isinstance(element(q.support), Spins) else 1
        return cls(q, x, lower, step, (upper - lower) / step, (q.coordinates(x) - lower) / step)

    def log_ratios(self, ranks: Array) -> Array:
        """log q(y) − log q(x), where y has one coordinate moved to `ranks[k, ..., j]`."""
        values = (self.lower[None] + self.step * ranks).astype(int)
        return self.q.log_ratios(self.x, values)

    def neighbours(self) -> tuple[Array, Array]:
        """The log ratios one step down and one step up, and whether each of those steps exists.

        A step that would leave the support stays put, so that no gradient is NaN.
        """
        xp = namespace(self.rank, self.top)
        exists = xp.stack([self.rank > 0, self.rank < self.top])
        ranks = xp.where(exists, xp.stack([self.rank - 1, self.rank + 1]), self.rank[None])
        return self.log_ratios(ranks), exists

    def line(self) -> Array:
        """The log ratios to every value of each coordinate, on a first axis; −∞ past its top."""
        ranks = self._all_ranks()
        log_ratios = self.log_ratios(np.minimum(ranks, self.top[None]))
        exists = ranks <= self.top[None]
        return log_ratios if exists.all() else jnp.where(exists, log_ratios, -np.inf)

    def is_current(self) -> Array:
        """Which entry of `line()` is the observation itself."""
        return self._all_ranks() == self.rank[None]

    def _all_ranks(self) -> np.ndarray:
        """The positions from 0 to the last that any coordinate has, on a first axis."""
        if is_traced(self.top):
            raise ValueError(
                f"This rule lists every value of a coordinate, but the range of "
                f"{name_of(self.q)} is traced. Pass its limits as NumPy arrays, or use "
                f"rules.Count()."
            )
        if (most := np.max(self.top, initial=0) + 1) > LONGEST_RANGE:
            raise ValueError(
                f"This rule lists every value of a coordinate, and {most:,.0f} is over the limit "
                f"of {LONGEST_RANGE:,}. Use rules.Count(), which reads only two neighbours."
            )
        return column(np.arange(int(most)), self.top.ndim)
