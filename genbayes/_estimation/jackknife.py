"""The sampling covariance of an estimate, from how far it moves when each unit is left out.

Everything is in a whitened frame, where the total Hessian is the identity.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, orth

from genbayes._dependence.design import Design
from genbayes._estimation.freedom import bias_and_df, most_uneven_axes
from genbayes._estimation.hessians import Hessians
from genbayes._estimation.leverage import Frame
from genbayes._model.target import Weighting
from genbayes._sampling.search.modes import minimise
from genbayes._sampling.search.whitening import inverse_of

# The power of (I − H_g)⁻¹ that each correction applies to a unit's gradient.
POWERS = {"jackknife": 1.0, "unbiased": 0.5, "stata": 0.0, "none": 0.0}
# A unit with all but this share of a direction's curvature informs it alone.
_ALONE = 1e-5
# Past this leverage, one Newton step may be far from the fit without the unit.
_REFIT_LEVERAGE = 0.5
# Where a unit's loss is not convex, a step errs sooner. So many more are refitted past this.
_MORE_REFITS, _NOTABLE_LEVERAGE = 100, 0.1
# In nats, which places a refit to about a thousandth of a standard error.
_REFIT_TOLERANCE = 1e-6
# Gradients whose squares sum to less than this share of the others' are only rounding.
NO_VARIABILITY = 1e-9


class Level(NamedTuple):
    """The `variance` along some orthonormal `axes`, as the units of one design measure it.

    `units` and `to_units` give the Hessians, and the coordinates, from which its degrees of
    freedom follow. Without them, it has `max_df`.
    """

    design: Design
    axes: np.ndarray
    variance: np.ndarray
    max_df: float
    power: float = 0.0
    units: Hessians | None = None
    to_units: np.ndarray | None = None

    def bias_and_df(self, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variance's expectation over the truth, and its df, for each column on `axes`."""
        if self.units is None or self.to_units is None:
            return np.ones(c.shape[1]), np.full(c.shape[1], self.max_df)
        c = self.to_units @ np.where(c.any(0), c, 1)
        bias, df = bias_and_df(self.units, self.power, c / np.linalg.norm(c, axis=0))
        return bias**self.design.removes_bias, np.minimum(df, self.max_df)


class Jackknife(NamedTuple):
    """The levels that measure a variance, coarsest first, and the axes that none can measure.

    The last two hold axes whose width may be far too small: those on which the fit rests on one
    kink, and those that compare one cluster with the others.
    """

    levels: list[Level]
    unmeasured: np.ndarray
    on_one_kink: np.ndarray
    of_one_cluster: np.ndarray


def _refit(
    frame: Frame, design: Design, unit: int, axes: np.ndarray, guess: np.ndarray
) -> np.ndarray:
    """The step to the minimum without this unit, or `guess` if there is no such minimum."""
    weights = np.maximum(design.counts - design.units[0][[unit]].toarray()[0], 0)
    loss = frame.problem.target.objective(Weighting(frame.eta * weights), prior=0)
    root, limit = frame.basis @ axes, 50 + 10 * len(guess)
    start = min(frame.z, frame.z + root @ guess, key=lambda z: loss(z)[0])
    z, value = minimise(loss, start, root, tolerance=_REFIT_TOLERANCE, max_steps=limit)
    # If the other units separate, the descent ends on a slope that still leads down.
    if not loss(2 * z - frame.z)[0] >= value:
        return guess
    return axes.T @ inverse_of(frame.basis) @ (z - frame.z)


def _to_refit(units: Hessians) -> np.ndarray:
    sizes = abs(units.values)
    is_doubtful = np.isin(units.owners, units.owners[units.values < -_ALONE])
    largest = np.argsort(-sizes * is_doubtful)[:_MORE_REFITS]
    more = largest[(sizes * is_doubtful)[largest] > _NOTABLE_LEVERAGE]
    return np.union1d(units.owners[sizes > _REFIT_LEVERAGE], units.owners[more])


def _steps(units: Hessians, u: np.ndarray, power: float) -> np.ndarray:
    """(I − H_g)⁻ᵖ u_g for each unit. For p = 1, that is a Newton step to the fit without it."""
    rest = abs(1 - units.values)
    return u + units.times(np.where(rest > _ALONE, np.maximum(rest, _ALONE) ** -power, 0) - 1, u)


def _level(
    frame: Frame, design: Design, axes: np.ndarray, units: Hessians, u: np.ndarray, power: float
) -> Level:
    """The variance along axes that no unit informs alone. `u` holds the rows' gradients on them."""
    steps = _steps(units, design.units[0] @ u, power)
    if power == 1 and frame.is_at_minimum:
        for unit in _to_refit(units):
            steps[unit] = _refit(frame, design, unit, axes, steps[unit])
    turn = most_uneven_axes(units, np.sum(steps**2, axis=1))
    shares, basis = units.absolute().whitened()
    variance, max_df = turn.T @ design.spread_of_steps(steps, u) @ turn, design.max_df(len(turn))
    return Level(design, axes @ turn, variance, max_df, power, shares, np.linalg.pinv(basis) @ turn)


def _varying(level: Level) -> tuple[Level, np.ndarray]:
    """The level without the axes along which all its units agree exactly, and those axes."""
    assert level.to_units is not None
    kept = np.diag(level.variance) > NO_VARIABILITY
    parts = level.axes[:, kept], level.variance[np.ix_(kept, kept)], level.to_units[:, kept]
    fewer = level._replace(axes=parts[0], variance=parts[1], to_units=parts[2])
    return fewer, level.axes[:, ~kept]


def jackknife(frame: Frame, rows: Hessians, u: np.ndarray, power: float) -> Jackknife:
    """The variance from the design's units, and where one alone informs it, from the rows within.

    `rows` and `u` are the rows' Hessians, and their gradients at the minimum.
    """
    design: Design | None = frame.problem.design
    levels: list[Level] = []
    axes, is_comparison = np.eye(u.shape[1]), False
    unmeasured = on_one_kink = of_one_cluster = axes[:, :0]
    while design is not None and axes.size:
        (members, repeats), units = design.units, rows.grouped(*design.units)
        shares, basis = units.absolute().whitened()
        is_alone = shares.values > 1 - _ALONE
        own, owners = orth(basis @ shares.vectors[is_alone].T), np.unique(shares.owners[is_alone])
        rest = null_space(own.T)
        if rest.size:
            units = units.along(rest) if own.size else units
            level, constant = _varying(_level(frame, design, axes @ rest, units, u @ rest, power))
            levels, unmeasured = (
                levels + [level] * bool(level.axes.size),
                np.c_[unmeasured, constant],
            )
            of_one_cluster = level.axes if is_comparison else of_one_cluster
        # Other units may pull on an axis, though none of their losses bends along it.
        pulls = np.delete(repeats * np.sum((members @ (u @ own)) ** 2, axis=1), owners)
        on_one_kink = (
            np.c_[on_one_kink, axes @ own] if pulls.sum() > NO_VARIABILITY else on_one_kink
        )
        # An effect for every cluster is just that cluster's own mean. An effect for a few compares
        # each with the others, and cannot be told from the luck of that one cluster.
        is_comparison = 2 * len(owners) <= design.num_units
        design, axes, u = design.within, axes @ own, u @ own
        rows = rows.along(own) if design and own.size else rows
    return Jackknife(levels, np.c_[unmeasured, axes], on_one_kink, of_one_cluster)
