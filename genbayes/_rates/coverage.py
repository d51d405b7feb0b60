"""One rate, tuned until intervals cover the estimate under the bootstrap."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import godambe
from genbayes._estimation.identification import identification_of
from genbayes._estimation.problem import Problem
from genbayes._rates.bootstrap import Bootstrap
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._scoring.settings import check_count, check_level

MAX_WEIGHTS = 100_000_000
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
        bootstrap = Bootstrap(problem, information, self.replicates, rng)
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
            {
                "level": self.level,
                "replicates": self.replicates,
                "shift_error": bootstrap.shift_error,
            },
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
