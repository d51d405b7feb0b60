"""A loss to minimise, and the same with an engine for its posteriors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from genbayes._compiling.coupling import rows_reached
from genbayes._dependence.design import Design
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.target import Target
from genbayes._model.weighting.adjustments import Adjustment
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.engine import Engine
from genbayes._sampling.search.starts import Starts

# This many simulated fields measure a standard error to about 4%.
_SIMULATIONS = 400
# A row's loss that moves by less than this when other rows change has only been rounded.
_UNMOVED = 1e-9


def total_losses(target: Target, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted total loss at each point, with a column for each row of 2-D `weights`."""
    return np.concatenate([terms @ weights.T for terms in target.terms(points)])


@dataclass(frozen=True)
class Minimisation:
    """A target, where to start on it, and how its rows relate. An estimate needs no more."""

    starts: Starts
    design: Design
    simulated: list[np.ndarray] = field(default_factory=list, kw_only=True)

    @property
    def target(self) -> Target:
        return self.starts.target

    def at(self, eta: float, adjustment: Adjustment | None = None) -> Weighting:
        """The posterior of all the rows at this rate."""
        return Weighting(eta * self.design.counts, adjustment)

    def simulated_gradients(
        self, z: np.ndarray, basis: np.ndarray, rng: np.random.Generator
    ) -> Callable[[], np.ndarray]:
        """A function for the total loss's gradient, in `basis`, on fields simulated at `z`.

        Simulation is slow and J varies little over the posterior, so the first one serves a fit.
        """

        def simulate() -> np.ndarray:
            if not self.simulated:
                targets = simulated_targets(self.target, z, _SIMULATIONS, rng)
                self.simulated.extend(t.objective(self.at(1), prior=0)(z)[1] for t in targets)
            return np.array(self.simulated) @ basis

        return simulate

    @cached_property
    def coupled_site(self) -> str | None:
        """A site whose rows read each other more widely than their dependence allows, if any."""
        target, z = self.target, self.starts.points[0]
        if is_custom := any(site.is_custom for site in target.sites):
            for site, moved in zip(target.sites, target.entry("coupling", z), strict=True):
                if moved > _UNMOVED:
                    return site.name
        # A site may have fewer rows than the data that it pools, such as one for each event.
        rows = {site.rows.stop - site.rows.start for site in target.sites}
        lengths = rows | {length for length in target.call.lengths if length > min(rows)}
        for reached in rows_reached(target.traced, lengths, z, is_custom):
            if not self.design.allows(reached := reached & (self.design.counts > 0)):
                return max(target.sites, key=lambda site: reached[site.rows].sum()).name
        return None

    def require_separate_rows(self, purpose: str) -> None:
        """Refuse a loss whose rows cannot be weighted or left out one at a time."""
        if self.coupled_site is not None:
            raise ValueError(
                f"The loss of one row at site '{self.coupled_site}' reads other rows, as through "
                f"a mean of residuals or a sum over a risk set, so {purpose} would be wrong. A "
                "fixed eta is still right. If rows read only their own group, pass "
                "dependence=gb.Clusters(labels); if only their past in a time series, gb.Serial(). "
                "Give a sum over pairs a row for each pair, with gb.Pairs(first, second)."
            )


@dataclass(frozen=True)
class Problem(Minimisation):
    """What a selector is given: the loss, and an engine that samples it under any row weights."""

    engine: Engine
