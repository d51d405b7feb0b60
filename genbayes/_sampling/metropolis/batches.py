"""The energy of a posterior at many points at once, which makes matrix products of its sums."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from genbayes._compiling import totals
from genbayes._compiling.program import Traced
from genbayes._model.target import Target
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.workers import current_channel


@dataclass(frozen=True)
class Energies:
    """Minus the log density of one posterior, whose mass lies round the points in `region`."""

    target: Target
    weighting: Weighting
    region: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return Energies, (self.target, self.weighting, self.region)

    def _seen(self, z: np.ndarray) -> np.ndarray:
        return z if self.weighting.adjustment is None else self.weighting.adjustment(z)

    @cached_property
    def _total(self) -> tuple[Traced, Any]:
        return self.target.fastest_total(self.weighting.weights, self._seen(self.region))

    @property
    def cost(self) -> int:
        """About how many numbers are computed for each point."""
        return totals.cost(*self._total)

    @np.errstate(all="ignore")
    def __call__(self, z: np.ndarray) -> np.ndarray:
        """The energy at each row of `z`. Within a task, it reports its progress as it goes."""
        channel, adjustment, found = current_channel.get(), self.weighting.adjustment, [z[:0, 0]]
        penalties = np.zeros(len(z)) + (adjustment.penalty(z)[0] if adjustment else 0)

        def so_far() -> np.ndarray:
            energies = np.concatenate(found)
            return energies + penalties[: len(energies)]

        for batch in totals.energies(*self._total, self._seen(z), z):
            found.append(batch)
            if channel:
                channel.report(len(batch), so_far)
        return so_far()
