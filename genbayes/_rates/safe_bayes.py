"""Safe-Bayes: the rate whose posteriors predict the data best, one row after another."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xarray as xr

from genbayes._rates.information_matching import matched
from genbayes._rates.problem import Choice, Problem, Selector, check_count, check_option
from genbayes._rates.reach import introductions_first
from genbayes._rates.sequential import Pass, checked_sequence
from genbayes._sampling.keys import new_seed

MAX_GRID = 200
MAX_SHUFFLES = 100


def _checked_grid(grid: Iterable[float]) -> tuple[float, ...]:
    rates = np.array(list(islice(grid, MAX_GRID + 1)) if np.iterable(grid) else grid, float)
    is_list = rates.ndim == 1 and 0 < len(rates) <= MAX_GRID
    if not (is_list and np.all((rates > 0) & (rates < np.inf))):
        raise ValueError(
            f"grid must list from 1 to {MAX_GRID} positive, finite rates, such as [1, 0.5, 0.25], "
            f"not {np.array2string(rates, threshold=8)}."
        )
    return tuple(dict.fromkeys(rates.tolist()))


def best_rate(grid: np.ndarray, totals: np.ndarray, errors: np.ndarray) -> float:
    """The rate of the least total, unless that is least only by a much larger Monte Carlo error."""
    least = np.argmin(np.where(np.isfinite(totals), totals, np.inf))
    is_level = totals - totals[least] < 2 * np.hypot(errors, errors[least])
    is_surer = is_level & (grid >= 4 * grid[least]) & (errors < errors[least] / 3)
    if not is_surer.any():
        return grid[least]
    return best_rate(grid[is_surer], totals[is_surer], errors[is_surer])


@dataclass(frozen=True)
class SafeBayes(Selector):
    """Choose the rate that predicts best, when the model may be wrong.

    For each eta of a grid, add up the untempered loss of each row under the eta-posterior of the
    rows before it, and take the eta with the least total (Grünwald and van Ommen 2017). This aims
    at prediction, and promises nothing about the coverage of intervals. `fit.selection` holds
    each total as `loss`, with its Monte Carlo error as `mcse`.

    Parameters
    ----------
    grid
        The rates to try. The default is η₀ · 2⁻ᵏ for k = 0, …, 7, where η₀ is 1 for a likelihood,
        and `InformationMatching`'s rate for a loss or score.
    variant
        "randomized" takes the posterior mean of each row's loss. "in-model" takes the loss at the
        posterior mean of the parameters, so it depends on how they are defined.
    start
        How many rows (or clusters, or items) are not scored, because the first ones measure only
        the prior. For d parameters and n rows it defaults to min(2d, n // 4), or to max(2d, d + 10)
        for a score, whose posterior can be improper on fewer.
    shuffles
        How many random orders of the rows to average over. 0 keeps their order, as `Serial` and
        `scan` rows always do.

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.SafeBayes(grid=[1, 0.5, 0.25]).grid
    (1.0, 0.5, 0.25)
    """

    grid: Iterable[float] | None = None
    variant: str = "randomized"
    start: int | None = None
    shuffles: int = 1

    def __post_init__(self) -> None:
        check_option("variant", self.variant, ("randomized", "in-model"))
        check_count("shuffles", self.shuffles, 0, MAX_SHUFFLES)
        if self.start is not None:
            check_count("start", self.start, 0)
        if self.grid is not None:
            object.__setattr__(self, "grid", _checked_grid(self.grid))

    def _start(self, problem: Problem) -> int:
        size, units = problem.target.size, problem.design.num_units
        if self.start is not None:
            return self.start
        if any(site.kind == "score" for site in problem.target.sites):
            return -(-max(2 * size, size + 10) * units // problem.design.num_rows)
        return min(2 * size, units // 4)

    def _grid(self, problem: Problem, rng: np.random.Generator) -> np.ndarray:
        if self.grid is not None:
            return np.array(self.grid)
        top = 1.0 if problem.target.is_likelihood else matched(problem, rng, roughly=True).eta
        return top * 0.5 ** np.arange(8)

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        design = problem.design
        shuffles = 0 if design.keeps_order else self.shuffles
        orders = [design.steps(rng if shuffles else None) for _ in range(max(shuffles, 1))]
        if design.num_units < 2:
            raise ValueError(
                "SafeBayes predicts each row from the others, but the data are one row, as under "
                "to_event or one multivariate distribution. Give them a plate of rows, or fix eta."
            )
        if shuffles:
            orders = [introductions_first(problem, order) for order in orders]
        sequence = checked_sequence(
            problem, orders[0], self.variant, self._start(problem), "SafeBayes"
        )
        grid = self._grid(problem, rng)
        passes = [Pass(eta, order, new_seed(rng)) for eta in grid for order in orders]
        costs = problem.sampler.workers.map(sequence.run, passes, label="Safe-Bayes")
        totals = np.reshape([cost.pointwise.sum() for cost in costs], (len(grid), -1)).mean(1)
        variances = np.reshape([cost.variance for cost in costs], (len(grid), -1)).sum(1)
        if not np.isfinite(totals).any():
            raise ValueError(
                "At every rate, some row has an infinite loss under the posterior of the rows "
                "before it, as when the support depends on a parameter. Raise start=, or fix eta."
            )
        errors = np.sqrt(variances) / len(orders)
        eta = best_rate(grid, totals, errors)
        evidence = xr.Dataset(
            {"loss": ("eta", totals), "mcse": ("eta", errors)},
            coords={"eta": grid},
            attrs={"variant": self.variant, "start": sequence.start, "shuffles": shuffles},
        )
        at_bottom = (
            f"Safe-Bayes chose eta = {eta:.3g}, at the bottom of its grid, so a smaller rate may "
            f"predict better. Extend it: gb.SafeBayes(grid={eta:.3g} * 0.5 ** np.arange(8))."
        )
        return Choice(eta, evidence, (at_bottom,) if eta == grid.min() < grid.max() else ())
