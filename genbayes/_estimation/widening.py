"""From a noisy estimate of the sampling variance to the variance that a posterior should have."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtr, ndtri, stdtrit

from genbayes._estimation.godambe import Godambe
from genbayes._estimation.jackknife import NO_VARIABILITY
from genbayes._model.target import some_of
from genbayes._sampling.search.whitening import on_spectrum

# With this share of an axis's precision or more, the prior counts in full as tying it to others.
_TIED_SHARE = 0.05
# The most degrees of freedom that an axis borrows from the others. One that would borrow twice
# its own gets their variance alone, so in a large hierarchy that is a group of 30 rows or fewer.
_MOST_BORROWED, _LEAST_OWN_WEIGHT = 60, 1 / 3
# The chance that any axis which is like the others is taken to differ from them.
_FALSE_ALARMS = 0.05
# In standard errors: the step over which the prior's curvature is measured.
_PRIOR_STEP = 0.01


class Widened(NamedTuple):
    """The `variance` along orthonormal `axes` of a frame.

    `weights` says how far each axis rests on its own estimate, and not on the shared rate.
    `is_within` flags those that only the rows within one cluster measure.
    """

    axes: np.ndarray
    variance: np.ndarray
    weights: np.ndarray
    is_within: np.ndarray


def full_rank(variance: np.ndarray) -> np.ndarray:
    """The variance, made positive where there are fewer units than directions to measure."""

    def raised(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, values[values > NO_VARIABILITY].min())

    sds = np.outer(*[np.sqrt(np.diag(variance))] * 2)
    correlation = on_spectrum(raised, variance / sds)
    return correlation * sds / np.outer(*[np.sqrt(np.diag(correlation))] * 2)


@np.errstate(all="ignore")
def _prior_shares(information: Godambe, axes: np.ndarray) -> np.ndarray:
    """The prior's share of the posterior's precision along each axis."""
    frame = information.frame
    prior, steps = frame.problem.target.objective(frame.problem.at(0)), frame.basis @ axes
    bends = [(prior(frame.z + s)[1] - prior(frame.z - s)[1]) @ s for s in _PRIOR_STEP * steps.T]
    return 1 - 1 / (1 + np.maximum(np.nan_to_num(bends, nan=np.inf), 0) / (2 * _PRIOR_STEP**2))


def widened(information: Godambe, level: float, shared: float | None = None) -> Widened:
    """The variance whose normal intervals at `level` are as long as the jackknife's t intervals.

    Where a prior ties many axes together, as in a hierarchy, noise in one's variance would mislead
    the others. So each borrows from the `shared` variance, unless it plainly differs (Smyth 2004).
    """
    levels, unmeasured = information.found.levels, information.found.unmeasured
    axes, (bias, df) = np.hstack([one.axes for one in levels]), np.hstack(information.spectra)
    variance = block_diag(*(one.variance for one in levels)) / np.sqrt(np.outer(bias, bias))
    ties = np.minimum(_prior_shares(information, axes) / _TIED_SHARE, 1)
    borrowed = np.minimum(ties * (ties.sum() - ties), _MOST_BORROWED)
    if shared is None:
        shared = information.shared
        if borrowed.max() > 1:
            shared = float(np.average(np.diag(variance), weights=borrowed))
    below = chdtr(df, df * np.diag(variance) / shared)
    borrowed *= np.minimum(2 * np.minimum(below, 1 - below) * len(df) / _FALSE_ALARMS, 1)
    weights = df / (df + borrowed)
    weights[weights < _LEAST_OWN_WEIGHT] = 0
    variance = variance * np.sqrt(np.outer(weights, weights)) + np.diag(shared * (1 - weights))
    tail = (1 + level) / 2
    factors = np.where(weights > 0, stdtrit(df + borrowed, tail) / ndtri(tail), 1)
    variance, rest = full_rank(variance * np.outer(factors, factors)), unmeasured.shape[1]
    design = information.frame.problem.design
    is_within = np.repeat(
        [one.design is not design for one in levels], [len(one.variance) for one in levels]
    )
    return Widened(
        np.c_[axes, unmeasured],
        block_diag(variance, shared * np.eye(rest)),
        np.pad(weights, (0, rest)),
        np.pad(is_within, (0, rest)),
    )


def doubts(information: Godambe) -> tuple[str, ...]:
    """Notices for the parameters whose standard error may be far too small."""
    found, notices = information.found, []
    if found.on_one_kink.size:
        notices.append(
            f"The estimate of {_named(information, found.on_one_kink)} rests on one kink of the "
            "loss, as for a quantile with hardly any rows beyond it, so its sampling spread is "
            "unknown, and may be far wider than is shown. Use a quantile nearer the middle, or a "
            "smooth loss such as gb.losses.Expectile."
        )
    if found.of_one_cluster.size:
        notices.append(
            f"One cluster alone informs {_named(information, found.of_one_cluster)}, so the data "
            "cannot tell it from the luck of that cluster. Its interval allows only for the noise "
            "of the rows within, and may be far too narrow. Give every cluster a random effect "
            "with a prior, or define the parameter so that several clusters inform it."
        )
    if information.frame.is_coarse:
        notices.append(
            "Many rows are tied at the estimate, and the next value is further off than its "
            "standard error, so it moves in jumps that no interval describes well. Add uniform "
            "noise of one step's width to the response, or use a smooth loss or a likelihood."
        )
    return tuple(notices)


def _named(information: Godambe, axes: np.ndarray) -> str:
    return some_of(information.names_along(axes)) or "a combination of the parameters"
