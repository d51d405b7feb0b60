"""A posterior's energy and its gradient, as a search for a mode or a minimum calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genbayes._compiling import totals
from genbayes._compiling.blocks import Blocked
from genbayes._compiling.program import Traced
from genbayes._compiling.quadratic import Quadratic
from genbayes._model.weighting.adjustments import Adjustment

# A quadratic form is expanded anew when its terms are this much larger than their sum.
_MAX_CANCELLATION = 100
# Reading this many numbers of the data, point by point, takes as long as a compilation.
_WORTH_BATCHING = 1e8

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
# Some code for the total loss, and the row weights in the form that it takes.
Total = tuple[Traced, Any]


class Weighting(NamedTuple):
    """One posterior of a target: prior(z) · exp(−weights · terms(adjustment(z)) − penalty)."""

    weights: np.ndarray
    adjustment: Adjustment | None = None


@dataclass
class TracedObjective:
    """An `Objective` on the `whole` traced model, or on the `total_near` its first point."""

    whole: Traced
    num_sites: int
    total_near: Callable[[np.ndarray], Total]
    adjustment: Adjustment | None
    prior: float
    is_one_of_many: bool
    total: Total | None = None

    def _evaluated(self, seen: np.ndarray, z: np.ndarray) -> tuple[Any, ...]:
        assert self.total is not None
        # The whole model shares compiled code with `Target.evaluate`, which also weights the sites.
        is_whole = self.total[0] is self.whole and not isinstance(self.total[1], Blocked)
        weights = [self.prior] + [0.0] * self.num_sites * is_whole
        return totals.evaluated(*self.total, seen, z, weights)

    @property
    def _is_form(self) -> bool:
        return self.total is not None and isinstance(self.total[1], Quadratic)

    def __call__(self, z: np.ndarray) -> tuple[Any, np.ndarray]:
        """The value and the gradient at a point, or at rows of them if it `repays_batches`."""
        adjustment = self.adjustment
        seen = z if adjustment is None else adjustment(z)
        found = self.total and self._evaluated(seen, z)
        if not found or (self._is_form and not found[3][0] <= _MAX_CANCELLATION * abs(found[0])):
            self.total = self.total_near(seen)
            found = self._evaluated(seen, z)
        value, slope, pull, _ = found
        if adjustment is None:
            return value, slope + pull
        penalty, push = adjustment.penalty(z)
        return value + penalty, adjustment.pull_back(slope) + pull + push

    def repays_batches(self, points: np.ndarray) -> bool:
        """Whether one read of the data for a batch of these points saves more than it compiles."""
        if self.total is None:
            self(points[0])
        assert self.total is not None
        entries = max((x.size for x in self.total[0].data), default=0)
        repays = self.is_one_of_many or len(points) * entries > _WORTH_BATCHING
        return repays and not self._is_form


def at_each(objective: Objective, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and the gradients of an objective at the rows of `points`."""
    if isinstance(objective, TracedObjective) and objective.repays_batches(points):
        return objective(points)
    values, gradients = zip(*map(objective, points), strict=True)
    return np.array(values), np.array(gradients)
