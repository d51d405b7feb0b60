"""The trial that a short cut must pass, on the user's data, before it replaces the plain sum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# The total loss under some row weights at a point, with its gradient.
TotalWithGradient = Callable[[Any, np.ndarray], tuple[Any, ...]]

# Two orders of summation differ by far less than this, and two different sums by far more.
_TOLERANCE = 1e-8
# A single slope may be a small difference of large sums, so it has this much more room.
_SLOPE_ALLOWANCE = 100
# How far from 0 to compare. The last is near enough for covariates of any plausible size.
_DISTANCES = 10.0 ** -np.arange(1, 20, 3)


def uneven(count: int) -> np.ndarray:
    """Numbers between 0.5 and 1.5 with no pattern, so that no mistake cancels."""
    return np.random.default_rng(0).uniform(0.5, 1.5, count)


def unless_it_fails(analysis: Callable[[], Any]) -> Any:
    """The result of an analysis of traced code, or None if it raises an error.

    A failure costs only a short cut, because the plain sum needs no analysis.
    """
    try:
        return analysis()
    except Exception:
        return None


@dataclass(frozen=True)
class Trial:
    """Compares other ways to compute the total loss with `plain`."""

    plain: TotalWithGradient
    size: int
    num_rows: int

    @cached_property
    def point(self) -> np.ndarray:
        """Where to compare: near 0, and nearer still if large covariates overflow there."""
        for distance in _DISTANCES:
            z = distance * uneven(self.size)
            if np.isfinite(np.hstack(self.plain(np.ones(self.num_rows), z)[:2])).all():
                break
        return z

    def passes(self, attempt: Callable[[], tuple[np.ndarray, Any] | None]) -> bool:
        """Whether a short cut applies, and gives the plain sum's value and gradient.

        `attempt` returns row weights and the short cut's total under them at `point`, or None.
        """
        if not (found := unless_it_fails(attempt)):
            return False
        weights, (value, gradient, *_) = found
        exact, slope, *_ = self.plain(weights, self.point)
        value_size = abs(exact) + abs(slope) @ self.point
        slope_size = _SLOPE_ALLOWANCE * abs(slope) + abs(slope).max()
        slopes_agree = np.all(abs(gradient - slope) <= _TOLERANCE * slope_size)
        return bool(slopes_agree and abs(value - exact) <= _TOLERANCE * value_size)
