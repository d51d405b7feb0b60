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
from genbayes._model.weighting.objective import Weighting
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
# Beside effects for all the clusters, more effects for at most this many are taken for treatments.
_FEW_COMPARED = 2
# Gradients whose squares sum to less than this share of the others' are only rounding.
NO_VARIABILITY = 1e-9


class Leverages(NamedTuple):
    """What the degrees of freedom follow from.

    `shares` are the units' Hessians, made positive, in coordinates where they sum to the identity.
    `to_shares` turns a level's axes into those, and `sizes` are the squares of the units' steps.
    The variance `is_biased` upwards if each unit's gradient varies with its own curvature. That of
    a single row of a kinked loss does not, because the row is either on a kink or off it.
    """

    shares: Hessians
    to_shares: np.ndarray
    sizes: np.ndarray
    power: float
    is_biased: bool


class Level(NamedTuple):
    """The `variance` along some orthonormal `axes`, as the units of one design measure it."""

    design: Design
    axes: np.ndarray
    variance: np.ndarray
    max_df: float
    leverages: Leverages | None = None

    def bias_and_df(self, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variance's expectation over the truth, and its df, for each column on `axes`."""
        if self.leverages is None:
            return np.ones(c.shape[1]), np.full(c.shape[1], self.max_df)
        shares, to_shares, _, power, is_biased = self.leverages
        c = to_shares @ np.where(c.any(0), c, 1)
        bias, df = bias_and_df(shares, power, c / np.linalg.norm(c, axis=0), self.design.stretches)
        return bias if is_biased else np.ones(len(bias)), np.minimum(df, self.max_df)

    @property
    def group_sizes(self) -> np.ndarray:
        """One over the mean leverage of the units that inform each axis: a group's size."""
        if self.leverages is None:
            return np.full(len(self.variance), np.inf)
        shares, c = self.leverages[:2]
        return np.sum(c**2, axis=0) / np.sum(c * (shares.total(shares.values**2) @ c), axis=0)

    def turned(self, turn: np.ndarray) -> Level:
        """The same level along other orthonormal axes, which the columns of `turn` give."""
        leverages = self.leverages and self.leverages._replace(
            to_shares=self.leverages.to_shares @ turn
        )
        variance = turn.T @ self.variance @ turn
        return self._replace(axes=self.axes @ turn, variance=variance, leverages=leverages)


class Jackknife(NamedTuple):
    """The levels that measure a variance, coarsest first, and the axes that none can measure.

    `doubts` holds the axes whose width may be far too small, by the reason: they rest on one
    "kink", compare one "unit" with the others, or have rows that are all "alike".
    """

    levels: list[Level]
    unmeasured: np.ndarray
    doubts: dict[str, np.ndarray]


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
    frame: Frame,
    design: Design,
    axes: np.ndarray,
    units: Hessians,
    whitened: tuple[Hessians, np.ndarray],
    u: np.ndarray,
    power: float,
) -> Level:
    """The variance along axes that no unit informs alone. `u` holds the rows' gradients on them.

    `whitened` is `units.absolute().whitened()`: each unit's share of the curvature, and its basis.
    """
    steps = _steps(units, design.units[0] @ u, power)
    if power == 1 and frame.is_at_minimum:
        for unit in _to_refit(units):
            steps[unit] = _refit(frame, design, unit, axes, steps[unit])
    sizes, (shares, basis) = np.vecdot(steps, steps), whitened
    is_biased = frame.is_smooth or design.within is not None
    leverages = Leverages(shares, np.linalg.pinv(basis), sizes, power, is_biased)
    variance, max_df = design.spread_of_steps(steps, u), design.max_df(u.shape[1])
    return Level(design, axes, variance, max_df, leverages).turned(most_uneven_axes(units, sizes))


def _comparisons(design: Design, owners: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The span of the clusters that alone inform more directions than most do.

    An effect for every cluster is just that cluster's own mean. One more, for a few, compares each
    with the others, and cannot be told from its luck. `vectors` are the directions, by owner.
    """
    ranks = np.zeros(design.num_units)
    for owner in np.unique(owners):
        ranks[owner] = np.linalg.matrix_rank(vectors[owners == owner], tol=_ALONE**0.5)
    has_more = ranks > (usual := np.median(ranks))
    # Many clusters may differ in how many effects of their own are nested in them.
    has_more &= usual == 0 or has_more.sum() <= _FEW_COMPARED
    return orth(vectors[has_more[owners]].T, _ALONE**0.5)


def jackknife(frame: Frame, rows: Hessians, u: np.ndarray, power: float) -> Jackknife:
    """The variance from the design's units, and where one alone informs it, from the rows within.

    `rows` and `u` are the rows' Hessians, and their gradients at the minimum.
    """
    design: Design | None = frame.problem.design
    levels: list[Level] = []
    axes, owned = np.eye(u.shape[1]), []
    kink = unit = alike = axes[:, :0]
    while design is not None and axes.size:
        (members, repeats), units = design.units, rows.grouped(*design.units)
        shares, basis = units.absolute().whitened()
        is_alone = shares.values > 1 - _ALONE
        owners, vectors = shares.owners[is_alone], shares.vectors[is_alone] @ basis.T
        owned.append((design, owners, vectors))
        own = orth(vectors.T)
        if (rest := null_space(own.T)).size:
            if own.size:
                units = units.along(rest)
                shares, basis = units.absolute().whitened()
            level = _level(frame, design, axes @ rest, units, (shares, basis), u @ rest, power)
            varies = np.diag(level.variance) > NO_VARIABILITY
            alike = np.c_[alike, level.axes[:, ~varies]]
            if varies.any():
                levels.append(level.turned(np.eye(len(varies))[:, varies]))
            # Where units overlap, as the items of pairs do, a direction can still vanish with one.
            unit = np.c_[unit, axes @ rest @ units.vectors[abs(units.values - 1) < _ALONE].T]
        # Other units may pull on an axis, though none of their losses bends along it.
        pulls = np.delete(repeats * np.sum((members @ (u @ own)) ** 2, axis=1), owners)
        if pulls.sum() > NO_VARIABILITY:
            kink = np.c_[kink, axes @ own]
        design, axes, u = design.within, axes @ own, u @ own
        rows = rows.along(own) if design and own.size else rows
    if len(owned) > 1:
        # What one row alone informs has the noise of a row, and no luck of a cluster to hide.
        clusters, owners, vectors = owned[0]
        unit = _comparisons(clusters, owners, vectors - vectors @ axes @ axes.T)
    return Jackknife(levels, np.c_[alike, axes], {"kink": kink, "unit": unit, "alike": alike})
