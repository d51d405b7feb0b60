"""One rate, tuned until intervals cover the estimate under the bootstrap."""

from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import Godambe, godambe
from genbayes._estimation.identification import identification_of
from genbayes._estimation.problem import Problem
from genbayes._model.inputs.options import check_count
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.target import Target, Weighting
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._sampling.engine import Draws, Engine
from genbayes._sampling.seeds import new_seed
from genbayes._scoring.importance import effective_size, relative_weights

MAX_WEIGHTS = 100_000_000
_POOL_DRAWS = 4000
_OWN_DRAWS = 600
_MIN_EFFECTIVE = 150
_PRECISION = 0.07
_MAX_DOUBLINGS = 8


@dataclass(frozen=True)
class Coverage(Selector):
    """One rate, tuned so that intervals cover as often as they claim under the bootstrap.

    The rows are resampled, and bisection on log eta finds where the `level` intervals of the
    resampled posteriors hold the minimum-score estimate that often, on average over the
    parameters (Syring and Martin 2019). One field or network is simulated instead of resampled.
    `fit.selection` holds the `coverage` at each rate that was tried.

    Parameters
    ----------
    level
        The probability of the central intervals.
    replicates
        The number of resampled data sets.

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.Coverage(level=0.9)
    Coverage(level=0.9, replicates=200)
    """

    level: float = 0.95
    replicates: int = 200

    def __post_init__(self) -> None:
        if not (isinstance(self.level, Real) and 0 < self.level < 1):
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {self.level!r}.")
        check_count(
            "replicates", self.replicates, int(np.ceil(2 / (1 - self.level) - 1e-9)), 10_000
        )

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        if self.replicates * problem.target.num_rows > MAX_WEIGHTS:
            raise ValueError(
                f"{self.replicates} replicates of {problem.target.num_rows:,} rows are past the "
                f"limit of {MAX_WEIGHTS:,} weights. With so many rows, gb.Sandwich() is accurate."
            )
        information = godambe(problem, identification_of(problem), rng)
        bootstrap = _Bootstrap(problem, information, self.replicates, rng)
        tried: dict[float, np.ndarray] = {}
        # Coverage falls as the rate rises. The search is in doublings of the matched rate.
        low, high, power = -np.inf, np.inf, 0.0
        while high - low > _PRECISION:
            if abs(power) > _MAX_DOUBLINGS:
                raise ValueError(
                    f"No rate gives {self.level:.0%} coverage under the bootstrap: a strong prior "
                    "holds the posterior away from the estimate, or on it, or the loss goes flat "
                    "at low rates and a vague prior takes over. Change the prior, or use "
                    "gb.Sandwich(), which calibrates the loss alone."
                )
            below = bootstrap.mass_below_estimate(power)
            tried[power] = np.mean(abs(below - 0.5) <= self.level / 2, axis=0)
            low, high = (power, high) if tried[power].mean() >= self.level else (low, power)
            power = (
                low + 0.5 if high == np.inf else high - 0.5 if low == -np.inf else (low + high) / 2
            )

        powers = sorted(tried)
        by_parameter = np.array([tried[power] for power in powers])
        evidence = xr.Dataset(
            {
                "coverage": ("eta", by_parameter.mean(1)),
                "parameter_coverage": (("eta", "parameter"), by_parameter),
            },
            {"eta": information.eta * np.exp2(powers), "parameter": problem.target.names},
            {"level": self.level, "replicates": self.replicates},
        )
        return Choice(information.eta * 2**low, evidence)

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return (
            f"The data were resampled {evidence.replicates} times, and η was tuned until "
            f"{100 * evidence.level:.4g}% intervals held the estimate that often, on average over "
            "the parameters."
        )

    @staticmethod
    def _chart(eta: float, evidence: xr.Dataset) -> Chart:
        coverage = evidence["coverage"].to_series()
        return Chart(
            "Bootstrap coverage against the learning rate",
            "bootstrap coverage",
            "The coverage at each rate that was tried, with two Monte Carlo errors. The grey line "
            "is the aim.",
            coverage,
            (coverage * (1 - coverage) / evidence.replicates) ** 0.5,
            evidence.level,
        )


class _Sample(NamedTuple):
    """Draws, reduced to what reweighting them to a replicate at another rate needs."""

    eta: float
    is_below: np.ndarray
    drawn_loss: np.ndarray
    replicate_loss: np.ndarray

    def reweighted(self, eta: float) -> tuple[np.ndarray, np.ndarray]:
        """For each replicate, its mass below the estimate, and the effective size behind that."""
        weights = relative_weights(self.eta * self.drawn_loss[:, None] - eta * self.replicate_loss)
        return (weights / weights.sum(0)).T @ self.is_below, effective_size(weights)


def _totals(target: Target, draws: Draws, weights: np.ndarray) -> np.ndarray:
    return np.concatenate([terms @ weights.T for terms in target.terms(draws.flat)])


def _sample_replicate(
    eta: float, estimate: np.ndarray, near: Any, task: tuple[Engine, np.ndarray, int]
) -> _Sample:
    engine, weights, seed = task
    rng = np.random.default_rng(seed)
    draws = engine.refit(
        Weighting(eta * weights), rng, num_samples=_OWN_DRAWS, num_warmup=60, near=near
    )
    loss = _totals(engine.target, draws, weights)
    return _Sample(eta, 1.0 * (draws.flat < estimate), loss, loss[:, None])


class _Bootstrap:
    """The posteriors of resampled data, at any rate.

    One pool of draws at half the rate is about as wide as all of them together, so reweighting it
    serves most replicates. Those for which it fails get a chain of their own.
    """

    def __init__(
        self, problem: Problem, information: Godambe, count: int, rng: np.random.Generator
    ) -> None:
        self.problem, self.information, self.rng = problem, information, rng
        if problem.design.is_simulated:
            self.targets = simulated_targets(problem.target, information.z, count, rng)
            self.weights = np.broadcast_to(problem.design.counts, (count, problem.target.num_rows))
        else:
            self.targets = [problem.target] * count
            self.weights = 1.0 * problem.design.resample(rng, count, information.gradients)
        self.pools: dict[int, tuple[_Sample, Any]] = {}
        self.own: dict[int, _Sample] = {}

    def _pool(self, power: int) -> tuple[_Sample, Any]:
        if power not in self.pools:
            problem, eta = self.problem, self.information.eta * 2.0**power
            draws = problem.engine.sample(
                problem.at(eta), self.rng, num_samples=_POOL_DRAWS // 4, num_chains=4
            )
            if problem.design.is_simulated:
                losses = np.column_stack(
                    [_totals(t, draws, problem.design.counts) for t in self.targets]
                )
            else:
                losses = _totals(problem.target, draws, self.weights)
            drawn = _totals(problem.target, draws, problem.design.counts)
            is_below = 1.0 * (draws.flat < self.information.z)
            self.pools[power] = _Sample(eta, is_below, drawn, losses), draws.warm_start
        return self.pools[power]

    def mass_below_estimate(self, power: float) -> np.ndarray:
        """Each replicate's posterior distribution functions at the estimate, at η₀ · 2^power."""
        eta, engine = self.information.eta * 2**power, self.problem.engine
        pool, near = self._pool(int(np.floor(power + 0.5)) - 1)
        below, effective = pool.reweighted(eta)
        failed = np.flatnonzero(effective < _MIN_EFFECTIVE).tolist()

        def is_served(index: int) -> bool:
            # Weights may raise a rate, but lowering it would ask for draws that were never made.
            sample = self.own.get(index)
            return bool(
                sample and sample.eta <= eta and sample.reweighted(eta)[1] >= _MIN_EFFECTIVE
            )

        missing = [index for index in failed if not is_served(index)]
        tasks = [(engine.on(self.targets[i]), self.weights[i], new_seed(self.rng)) for i in missing]
        lower = eta / (1 + 1 / np.sqrt(self.problem.target.size))
        draw = partial(_sample_replicate, lower, self.information.z, near)
        self.own.update(
            zip(missing, engine.workers.map(draw, tasks, label="Bootstrap"), strict=True)
        )
        for index in failed:
            below[index] = self.own[index].reweighted(eta)[0][0]
        return below
