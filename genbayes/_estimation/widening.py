"""From a noisy estimate of the sampling variance to the variance that a posterior should have."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtr, ndtri, stdtrit

from genbayes._estimation.freedom import most_uneven_axes
from genbayes._estimation.godambe import Godambe
from genbayes._estimation.jackknife import NO_VARIABILITY, Level
from genbayes._estimation.leverage import Frame
from genbayes._model.target import some_of
from genbayes._sampling.search.whitening import on_spectrum, secant_curvature

# A prior with this much precision, beside the loss's 1, ties a direction to the others.
_TIED = 0.02
# Tied axes are pooled if they are twice as many as the rows in each one's group, up to this size.
_MOST_POOLED_ROWS = 30
# The chance that any axis which is like the others is taken to differ from them.
_FALSE_ALARMS = 0.05
# In standard errors: the step over which the prior's curvature is measured.
_PRIOR_STEP = 0.01
# Beside a bound, the long tail of a t with fewer df than this would only push the estimate away.
_LEAST_DF_AT_BOUND = 4

_DOUBTS = {
    "kink": (
        "The estimate of {names} rests on one kink of the loss, as for a quantile with hardly any "
        "rows beyond it, so its sampling spread is unknown, and may be far wider than is shown. "
        "Use a quantile nearer the middle, or a smooth loss such as gb.losses.Expectile."
    ),
    "unit": (
        "One {unit} alone informs {names}, so the data cannot tell it from the luck of that "
        "{unit}, and its interval may be far too narrow. Define the parameter so that several "
        "inform it, or give every {unit} a random effect of the same kind, with a prior."
    ),
    "alike": (
        "The rows that inform {names} all agree exactly, so they show no sampling spread, and its "
        "width is borrowed from the other parameters. Merge that level with another."
    ),
}
_COARSE = (
    "Many rows are tied at the estimate, and the next value is further off than its standard "
    "error, so it moves in jumps that no interval describes well. Add uniform noise of one step's "
    "width to the response, or use a smooth loss or a discrete likelihood."
)


class Widened(NamedTuple):
    """The `variance` along orthonormal `axes` of a frame.

    An axis `is_measured` unless it has only the shared rate, and `is_within` if the rows within
    one cluster measure it.
    """

    axes: np.ndarray
    variance: np.ndarray
    is_measured: np.ndarray
    is_within: np.ndarray


def full_rank(variance: np.ndarray) -> np.ndarray:
    """The variance, made positive where there are fewer units than directions to measure."""

    def raised(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, values[values > NO_VARIABILITY].min())

    sds = np.outer(*[np.sqrt(np.diag(variance))] * 2)
    correlation = on_spectrum(raised, variance / sds)
    return correlation * sds / np.outer(*[np.sqrt(np.diag(correlation))] * 2)


def _parted_by_prior(frame: Frame, level: Level) -> tuple[Level, np.ndarray]:
    """The level on axes that the prior either ties together or leaves free, and which are tied."""
    prior = frame.problem.target.objective(frame.problem.at(0))
    curvature = secant_curvature(prior, frame.z, _PRIOR_STEP * frame.basis @ level.axes)
    values, turn = np.linalg.eigh(np.nan_to_num(curvature, posinf=0, neginf=0))
    is_tied = values > _TIED * _PRIOR_STEP**2
    if level.leverages is None or is_tied.sum() < 3:
        return level, np.zeros(len(values), bool)
    if is_tied.all():
        return level, is_tied
    shares, to_shares, sizes, *_ = level.leverages
    for part in (is_tied, ~is_tied):
        turn[:, part] @= most_uneven_axes(shares.along(to_shares @ turn[:, part]), sizes)
    return level.turned(turn), is_tied


def _widened_level(frame: Frame, level: Level, probability: float) -> Widened:
    """One level's variance, widened axis by axis, or else pooled.

    Where a prior ties many axes together, as in a hierarchy, noise in one's variance would mislead
    the others. So small groups get their mean variance, unless they plainly differ from it.
    """
    is_tied = np.zeros(len(level.variance), bool)
    # Between clusters, covariates differ too much in their noise to be pooled without need.
    if level.design.within is None or not frame.is_at_minimum:
        level, is_tied = _parted_by_prior(frame, level)
    bias, df = level.bias_and_df(np.eye(len(is_tied)))
    variance = level.variance / np.sqrt(np.outer(bias, bias))
    is_pooled = is_tied & (level.group_sizes - 1 < min(is_tied.sum() / 2, _MOST_POOLED_ROWS))
    # Round a pilot, the frame's own rate is the shared one.
    shared = np.diag(variance)[is_pooled].mean() if frame.is_at_minimum and is_pooled.any() else 1.0
    below = chdtr(df, df * np.diag(variance) / shared)
    is_pooled &= 2 * np.minimum(below, 1 - below) > _FALSE_ALARMS / len(df)

    tail = (1 + probability) / 2
    df = df if frame.scale is None else np.maximum(df, _LEAST_DF_AT_BOUND)
    factors = np.where(is_pooled, 0, stdtrit(df, tail) / ndtri(tail))
    variance = full_rank(variance * np.outer(factors, factors) + np.diag(shared * is_pooled))
    is_within = np.full(len(df), level.design is not frame.problem.design)
    return Widened(level.axes, variance, ~is_pooled, is_within)


def widened(information: Godambe, probability: float) -> Widened:
    """The variance whose normal intervals of this probability are the jackknife's t intervals."""
    frame, rest = information.frame, information.found.unmeasured
    shared = information.shared if frame.is_at_minimum else 1.0
    no = np.zeros(rest.shape[1], bool)
    parts = [_widened_level(frame, level, probability) for level in information.found.levels]
    axes, variances, *flags = zip(*parts, (rest, shared * np.eye(len(no)), no, no), strict=True)
    return Widened(np.hstack(axes), block_diag(*variances), *map(np.concatenate, flags))


def doubts(information: Godambe) -> tuple[str, ...]:
    """Notices for the parameters whose standard error may be far too small."""
    frame, notices = information.frame, []
    for reason, axes in information.found.doubts.items():
        # In a hierarchy, a group whose rows agree is nothing strange.
        if axes.size and (frame.is_at_minimum or reason != "alike"):
            names = some_of(information.names_along(axes)) or "a combination of the parameters"
            unit = frame.problem.design.unit.removesuffix("s")
            notices.append(_DOUBTS[reason].format(names=names, unit=unit))
    return (*notices, *[_COARSE] * frame.is_coarse, *frame.problem.design.doubts(frame.gradients))
