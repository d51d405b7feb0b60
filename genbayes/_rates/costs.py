"""The costs of a pass through the data, their Monte Carlo errors, and which are only noise.

While a vague prior still rules a prediction, its expected loss is vast and its estimate is noise.
That is so for the first rows under a log link, and for the first row of a level, however late it
comes. One such step can outweigh all the others together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genbayes._model.target import Target

MISSED_MODE = (
    "As the rows arrived, the posterior's mass moved to another mode, and the draws did not follow "
    "it at once. So {} too high, by about the Monte Carlo error that is given. Choose priors that "
    "leave only one mode, or shuffle any rows that are sorted."
)


class _Deviations(NamedTuple):
    """Jackknife deviations of steps that share draws, scaled so that squares sum to a variance.

    A step that is precise to a nat is always scored, so only the sum of those is held.
    """

    precise: np.ndarray
    rough: np.ndarray
    is_rough: np.ndarray


class Costs(NamedTuple):
    """Each step's cost, its Monte Carlo error, and whether its estimate rests on a few draws.

    If the draws stayed in one mode while another was better, `missed` is about what that cost.
    """

    pointwise: np.ndarray
    errors: np.ndarray
    rests_on_few: np.ndarray
    segments: list[_Deviations]
    missed: float = 0.0

    @classmethod
    def from_jackknife(cls, estimates: np.ndarray, rests_on_few: np.ndarray, nat: float) -> Costs:
        """Costs from a row of estimates on all the draws, and a row without each batch of them."""
        whole, partial = estimates[0], estimates[1:]
        factor, centre = len(partial) - 1, partial.mean(0)
        deviations = (partial - centre) * np.sqrt(factor / len(partial))
        errors = np.nan_to_num(np.linalg.norm(deviations, axis=0), nan=np.inf, posinf=np.inf)
        # The jackknife's estimate of the bias needs every batch to tell much the same story.
        rests_on_few = rests_on_few | np.isinf(errors)
        pointwise = np.where(rests_on_few, whole, whole + factor * (whole - centre))
        is_rough = errors > nat
        segment = _Deviations(deviations[:, ~is_rough].sum(1), deviations[:, is_rough], is_rough)
        pointwise[np.isnan(pointwise)] = np.inf
        return cls(pointwise, errors, rests_on_few, [segment])

    @classmethod
    def joined(cls, parts: Sequence[Costs]) -> Costs:
        """The costs of successive parts of one pass, end to end."""
        *arrays, segments, missed = zip(*parts, strict=True)
        pointwise, errors, rests_on_few = map(np.concatenate, arrays)
        deviations = [one for some in segments for one in some]
        return cls(pointwise, errors, rests_on_few, deviations, max(missed))

    @np.errstate(all="ignore")
    def variance(self, is_scored: np.ndarray | None = None) -> float:
        """The Monte Carlo variance of the total of the flagged steps, or of them all."""
        is_scored = np.ones(len(self.pointwise), bool) if is_scored is None else is_scored
        ends = np.cumsum([len(segment.is_rough) for segment in self.segments])
        variance = self.missed**2 + sum(
            np.sum((segment.precise + segment.rough[:, flags[segment.is_rough]].sum(1)) ** 2)
            for segment, flags in zip(self.segments, np.split(is_scored, ends[:-1]), strict=True)
        )
        return np.inf if np.isnan(variance) else float(variance)


def one_nat(target: Target, eta: float) -> float:
    """The amount of loss that counts as one unit of log probability.

    An unweighted likelihood is in those units already. Other losses have only `eta` to go by.
    """
    return 1.0 if target.is_likelihood and not target.is_scaled else 1 / eta


@np.errstate(over="ignore")
def is_noise(by_falling_rate: Sequence[Costs], nat: float) -> np.ndarray:
    """Flag the steps whose Monte Carlo error would swamp a total, in passes over one order.

    Such a step has an error above `nat`, and either its estimate rests on a few draws, so that the
    true error is unknown, or its error exceeds that of all the more precise steps together.
    """
    # The highest rate has the narrowest posterior. A tail that shows there is in the others too,
    # whether or not their draws happened to reach it.
    highest = by_falling_rate[0]
    flags = highest.rests_on_few & (highest.errors > nat)
    # A step that some rate measures well is evidence against the rates that predict it wildly.
    errors = np.min([costs.errors for costs in by_falling_rate], axis=0)
    ranked = np.flatnonzero(~flags)[np.argsort(errors[~flags])]
    variances = errors[ranked] ** 2
    swamps = (variances > nat**2) & (variances > np.cumsum(np.r_[0, variances[:-1]]))
    # The more precise half of the steps sets the standard, and so cannot fall short of it.
    swamps[: (len(ranked) + 1) // 2] = False
    flags[ranked[np.logical_or.accumulate(swamps)]] = True
    return flags
