"""What every way of choosing eta is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr

from genbayes._compiling.coupling import rows_reached
from genbayes._dependence import Design
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.target import CurvatureAdjustment, Target, Weighting
from genbayes._sampling.nuts.chains import Chains
from genbayes._sampling.nuts.engine import Sampler

_SIMULATIONS = 400


@dataclass(frozen=True)
class Problem:
    """A target, how its rows relate, and the sampler that is compiled for it."""

    sampler: Sampler
    design: Design
    simulated: list[np.ndarray] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return self.sampler.target

    def at(self, eta: float, adjustment: CurvatureAdjustment | None = None) -> Weighting:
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
        target, z = self.target, self.sampler.starts[0]
        if is_custom := any(site.is_custom for site in target.sites):
            for site, moved in zip(target.sites, target.once("coupling", z), strict=True):
                if moved > 1e-9:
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
class Choice:
    """A learning rate, the evidence for it, and chains near its posterior if any are at hand."""

    eta: float
    evidence: xr.Dataset = field(default_factory=xr.Dataset)
    notices: tuple[str, ...] = ()
    adjustment: CurvatureAdjustment | None = None
    near: Chains | None = None


class Selector(ABC):
    """A way of choosing eta. The protocol is private."""

    @abstractmethod
    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice: ...


def check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_count(name: str, value: object, least: int, most: float = np.inf) -> None:
    if type(value) is bool or not (isinstance(value, int | np.integer) and least <= value <= most):
        bounds = f"at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}, not {value!r}.")
