"""One rate, tuned until intervals cover the estimate under the bootstrap."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import Godambe, godambe
from genbayes._estimation.identification import identification_of
from genbayes._estimation.problem import Problem, total_losses
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.target import Weighting
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._sampling.engine import Engine
from genbayes._sampling.seeds import new_seed
from genbayes._scoring.importance import effective_size, relative_weights
from genbayes._scoring.settings import check_count, check_level

MAX_WEIGHTS = 100_000_000
# One pool of draws serves most replicates. Any other needs a short chain, which starts warm.
_POOL_DRAWS = 4000
_OWN_DRAWS, _OWN_WARMUP = 600, 60
# Fewer effective draws than this cannot place the ends of a 95% interval.
_MIN_EFFECTIVE = 150
# In doublings of the rate: the search ends within 5%, and gives up 256 times from its start.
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

    _calibrates = True

    def __post_init__(self) -> None:
        check_level(self.level)
        # Two replicates should miss, on average. The small margin absorbs rounding.
        fewest = int(np.ceil(2 / (1 - self.level) - 1e-9))
        check_count("replicates", self.replicates, fewest, 10_000)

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
            outwards = 0.5 if high == np.inf else -0.5
            power = power + outwards if high - low == np.inf else (low + high) / 2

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


def _sample_replicate(
    eta: float, estimate: np.ndarray, near: Any, task: tuple[Engine, np.ndarray, int]
) -> _Sample:
    """Draws from one replicate's own posterior, for when reweighting the pool fails."""
    engine, weights, seed = task
    weighting, rng = Weighting(eta * weights), np.random.default_rng(seed)
    z = engine.refit(weighting, rng, num_samples=_OWN_DRAWS, num_warmup=_OWN_WARMUP, near=near).flat
    loss = total_losses(engine.target, z, weights)
    return _Sample(eta, 1.0 * (z < estimate), loss, loss[:, None])


class _Bootstrap:
    """The posteriors of resampled data, at any rate.

    One pool of draws at half the rate is about as wide as all of them together, so reweighting it
    serves most replicates. Those for which it fails get a chain of their own.
    """

    def __init__(
        self, problem: Problem, information: Godambe, count: int, rng: np.random.Generator
    ) -> None:
        self.problem, self.rng = problem, rng
        self.eta, self.estimate = information.eta, information.frame.z
        if problem.design.is_simulated:
            self.targets = simulated_targets(problem.target, self.estimate, count, rng)
            self.weights = np.broadcast_to(problem.design.counts, (count, problem.target.num_rows))
        else:
            self.targets = [problem.target] * count
            self.weights = 1.0 * problem.design.resample(rng, count, information.frame.gradients)
        self.pools: dict[int, tuple[_Sample, Any]] = {}
        self.own: dict[int, _Sample] = {}

    def _pool(self, power: int) -> tuple[_Sample, Any]:
        """Draws at η₀ · 2^power, with every replicate's loss on them, and their warm start."""
        if power not in self.pools:
            problem, eta = self.problem, self.eta * 2.0**power
            draws = problem.engine.sample(
                problem.at(eta), self.rng, num_samples=_POOL_DRAWS // 4, num_chains=4
            )
            z, counts = draws.flat, problem.design.counts
            if problem.design.is_simulated:
                losses = np.column_stack([total_losses(t, z, counts) for t in self.targets])
            else:
                losses = total_losses(problem.target, z, self.weights)
            drawn, is_below = total_losses(problem.target, z, counts), 1.0 * (z < self.estimate)
            self.pools[power] = _Sample(eta, is_below, drawn, losses), draws.warm_start
        return self.pools[power]

    def mass_below_estimate(self, power: float) -> np.ndarray:
        """Each replicate's posterior distribution functions at the estimate, at η₀ · 2^power."""
        eta, engine = self.eta * 2**power, self.problem.engine
        pool, near = self._pool(int(np.floor(power + 0.5)) - 1)
        below, effective = pool.reweighted(eta)
        failed = np.flatnonzero(effective < _MIN_EFFECTIVE).tolist()

        def is_served(index: int) -> bool:
            # Weights may raise a rate, but lowering it would ask for draws that were never made.
            own = self.own.get(index)
            return bool(own and own.eta <= eta and own.reweighted(eta)[1] >= _MIN_EFFECTIVE)

        missing = [index for index in failed if not is_served(index)]
        tasks = [(engine.on(self.targets[i]), self.weights[i], new_seed(self.rng)) for i in missing]
        lower = eta / (1 + 1 / np.sqrt(self.problem.target.size))
        draw = partial(_sample_replicate, lower, self.estimate, near)
        samples = engine.workers.map(draw, tasks, label="Bootstrap")
        self.own.update(zip(missing, samples, strict=True))
        for index in failed:
            below[index] = self.own[index].reweighted(eta)[0][0]
        return below
