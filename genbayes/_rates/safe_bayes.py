"""Safe-Bayes: the rate whose posteriors predict the data best, one row after another."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._rates.costs import MISSED_MODE, Costs, is_noise, one_nat
from genbayes._rates.information_matching import matching_rate
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._rates.sequential import Pass, checked_scorer
from genbayes._sampling.seeds import new_seed
from genbayes._scoring.settings import check_count, check_option

MAX_GRID = 200
MAX_SHUFFLES = 100
# Neighbouring rates often tie, and little hangs on it. Rates this far apart double an interval.
_FAR = 4


def _checked_grid(grid: Iterable[float]) -> tuple[float, ...]:
    rates = np.array(list(islice(grid, MAX_GRID + 1)) if np.iterable(grid) else grid, float)
    is_list = rates.ndim == 1 and 0 < len(rates) <= MAX_GRID
    if not (is_list and np.all((rates > 0) & (rates < np.inf))):
        raise ValueError(
            f"grid must list from 1 to {MAX_GRID} positive, finite rates, such as [1, 0.5, 0.25], "
            f"not {np.array2string(rates, threshold=8)}."
        )
    return tuple(dict.fromkeys(rates.tolist()))


def _totals(costs: list[list[Costs]], is_scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each rate's total, averaged over the orders, and its Monte Carlo error."""
    by_rate = [list(zip(passes, is_scored, strict=True)) for passes in costs]
    totals = [np.mean([one.pointwise[kept].sum() for one, kept in pairs]) for pairs in by_rate]
    variances = [sum(one.variance(kept) for one, kept in pairs) for pairs in by_rate]
    return np.array(totals), np.sqrt(variances) / len(is_scored)


def _doubts(
    best: int, grid: np.ndarray, totals: np.ndarray, errors: np.ndarray, nat: float
) -> list[str]:
    """A notice if the best rate may lie below the grid, or may owe its lead to noise."""
    eta, top = grid[best], np.argmax(grid)
    error = np.hypot(errors[best], errors[top])
    if grid[top] >= _FAR * eta and error > nat and totals[top] - totals[best] < 2 * error:
        return [
            f"Safe-Bayes chose eta = {eta:.3g}, but the Monte Carlo error of its totals, "
            f"{error:.3g}, is too large to tell that from {grid[top]:.3g}. Narrow any vague "
            "priors, or fix eta."
        ]
    if not eta == grid.min() < grid.max():
        return []
    at_bottom = f"Safe-Bayes chose eta = {eta:.3g}, at the bottom of its grid"
    # As the rate falls to 0 the totals level off at the prior's, and no longer grid would end that.
    if np.any((grid >= _FAR * eta) & (totals - totals[best] < nat + 2 * errors[best])):
        return [
            f"{at_bottom}, where the totals have levelled off: the model predicts no better for "
            "learning from the rows. Revise it, beginning with the scale of its noise, or fix eta."
        ]
    return [
        f"{at_bottom}, so a smaller rate may predict better. Extend it: "
        f"gb.SafeBayes(grid={eta:.3g} * 0.5 ** np.arange(8))."
    ]


@dataclass(frozen=True)
class SafeBayes(Selector):
    """Choose the rate that predicts best, when the model may be wrong.

    For each eta of a grid, add up the untempered loss of each row under the eta-posterior of the
    rows before it, and take the eta with the least total (Grünwald and van Ommen 2017). This aims
    at prediction, and promises nothing about the coverage of intervals. `fit.selection` holds
    each total as `loss`, with its Monte Carlo error as `mcse`.

    A row whose loss cannot be estimated, because a vague prior still rules its prediction, is left
    out at every rate. In `fit.selection.attrs`, `start` says where scoring began, and `skipped`
    how many later rows were left out, over all the shuffles.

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
        for a score, whose posterior can be improper on fewer; and then moves on to the first row
        whose loss can be estimated. If you give it, the totals hold every row from there on.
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
        """How many steps go unscored, at the least."""
        size, units = problem.target.size, problem.design.num_units
        if self.start is not None:
            return self.start
        if any(site.kind == "score" for site in problem.target.sites):
            # The rows that make a score's posterior proper, rounded up to whole units.
            return -(-max(2 * size, size + 10) * units // problem.design.num_rows)
        return min(2 * size, units // 4)

    def _grid(self, problem: Problem, rng: np.random.Generator) -> np.ndarray:
        if self.grid is not None:
            return np.array(self.grid)
        top = 1.0 if problem.target.is_likelihood else matching_rate(problem, rng, roughly=True).eta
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
        scorer = checked_scorer(problem, orders[0], self.variant, self._start(problem), "SafeBayes")
        grid = self._grid(problem, rng)
        scorer = replace(scorer, nat=one_nat(problem.target, grid.max()))
        passes = [Pass(eta, order, new_seed(rng)) for eta in grid for order in orders]
        found = problem.engine.workers.map(scorer.run, passes, label="Safe-Bayes")
        costs = [found[index : index + len(orders)] for index in range(0, len(found), len(orders))]

        # In each order of the rows, the same steps are left out at every rate.
        by_order = zip(*(costs[index] for index in np.argsort(-grid)), strict=True)
        is_scored = ~np.array([is_noise(by_rate, scorer.nat) for by_rate in by_order])
        delay = int(is_scored.argmax(1).max())
        is_scored[:, :delay] = False
        totals, errors = _totals(costs, is_scored)
        if not (is_scored.any(1).all() and np.isfinite(totals).any()):
            raise ValueError(
                "SafeBayes cannot compare the rates, because at each one the loss of some "
                f"{design.unit} is infinite or too wild to estimate. That happens when the support "
                "depends on a parameter, or when a vague prior rules every prediction. Narrow the "
                "priors, or fix eta."
            )
        best = int(np.argmin(np.where(np.isfinite(totals), totals, np.inf)))
        eta = grid[best]
        notices = _doubts(best, grid, totals, errors, scorer.nat)
        missed = np.array([np.mean([one.missed for one in passes]) for passes in costs])
        if np.any((missed > 0) & (totals - 2 * missed < totals[best])):
            notices.append(MISSED_MODE.format("totals that may decide eta are"))
        notices += self._noise_notices(is_scored, design.unit)
        if self.start is not None:
            is_scored, delay = np.ones_like(is_scored), 0
            totals, errors = _totals(costs, is_scored)
        start, skipped = scorer.start + delay, int(np.sum(~is_scored[:, delay:]))
        attrs = {"variant": self.variant, "start": start, "skipped": skipped, "shuffles": shuffles}
        variables = {"loss": ("eta", totals), "mcse": ("eta", errors)}
        return Choice(eta, xr.Dataset(variables, {"eta": grid}, attrs), tuple(notices))

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return (
            f"Safe-Bayes predicted each row from the rows before it, at {evidence.sizes['eta']} "
            f"rate{'s' * (evidence.sizes['eta'] > 1)}, and took the rate with the least total "
            "loss. It aims at prediction, and promises nothing about the coverage of intervals."
        )

    @staticmethod
    def _chart(eta: float, evidence: xr.Dataset) -> Chart:
        finite = evidence.where(np.isfinite(evidence["loss"])).sortby("eta").to_dataframe()
        return Chart(
            "Total loss against the learning rate",
            "total loss, above the least",
            "Lower is better. Bars are two Monte Carlo errors: the choice between rates whose bars "
            "overlap is a toss-up.",
            finite["loss"] - finite["loss"].min(),
            finite["mcse"],
        )

    def _noise_notices(self, is_scored: np.ndarray, unit: str) -> list[str]:
        """A notice if the steps that were left out are many, or are in the totals after all."""
        count = int(np.sum(~is_scored, axis=1).max())
        if 2 * count > is_scored.shape[1]:
            return [
                f"Safe-Bayes chose eta on a minority of the {unit}, because the prior rules the "
                f"predictions of the other {count:,}, whose losses are too wild to estimate. "
                "Narrow the priors, or fix eta."
            ]
        if count and self.start is not None:
            return [
                f"The totals of Safe-Bayes from start={self.start} are swamped by the Monte Carlo "
                f"error of {count:,} of the {unit}, whose predictions the prior still rules, so "
                "eta was chosen without them. Leave out start=, and the totals will skip them too."
            ]
        return []
