"""Local minima of an objective that may be kinked, and the normal approximations round them."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from genbayes._model.weighting.objective import Objective, at_each
from genbayes._sampling.search.convergence import MAX_ROUNDING, proved_minimum, rounding
from genbayes._sampling.search.whitening import coordinate_widths, inverse_of, laplace_root

# Deeper than any true minimum, even of a score whose data are in units of 1e-30.
_BOTTOMLESS = -1e100
# A funnel falls linearly in the log of its width, and so underflows long before this depth.
RUNAWAY = -1e9
# While an energy is huge, its shape is measured over this share of it, well clear of rounding.
_COARSE_SHARE = 1e-6
# A descent that gains fewer nats than this has ended.
_SMALL_GAIN = 0.1
# Rounds of measuring and descending. Each coarse one gains several digits of the energy.
_FINE_ROUNDS = 5
_COARSE_ROUNDS = 15
# A descent that NaN has stopped ends within these shares of its coordinates from the NaN.
_WALL_DISTANCES = np.geomspace(1e-12, 1e-2, 11)
# The textbook Wolfe conditions: a step must gain the first share of what its slope promises, and
# end on less than the second share of that slope.
_ENOUGH_GAIN, _ENOUGH_FLATTENING = 1e-4, 0.9
# This many halvings use up the 53 bits of a step's length.
_LINE_TRIES = 60
# A value that changes by less than this share of itself has changed only by rounding.
_LAST_DIGIT = 1e-15
# Pairs of points that probe a mode's surroundings. A funnel misfits so badly that few are needed.
_PROBES = 12
# A spike is sought within the first number of sds of a mode. It lies the third number of nats below
# the points that are the second number of sds to either side.
_SPIKE_REACH, _SPIKE_WIDTH, _SPIKE_DEPTH = 8, 0.25, 0.5


class Mode(NamedTuple):
    """Where a descent ended. `cov_root` is None unless that is a true, curved minimum."""

    z: np.ndarray
    value: float
    cov_root: np.ndarray | None

    @property
    def log_mass(self) -> float:
        """The log of the mass round this mode, by the normal approximation and up to a constant."""
        if self.cov_root is None:
            return -np.inf
        return np.linalg.slogdet(self.cov_root)[1] - self.value

    @property
    def ran_away(self) -> bool:
        return self.cov_root is None and self.value < RUNAWAY

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether the posterior is too narrow, or its energy too large, for floats to follow."""
        if self.cov_root is None:
            return False
        coarsest = max(rounding(self.z, self.cov_root).max(), np.spacing(abs(self.value)))
        return bool(coarsest > MAX_ROUNDING)

    def distance(self, z: np.ndarray) -> float:
        """How many standard deviations away a point is."""
        if self.cov_root is None:
            return np.inf
        return float(np.linalg.norm(inverse_of(self.cov_root) @ (z - self.z)))

    def is_reached_at(self, z: np.ndarray, value: float) -> bool:
        """Whether a descent that ended at `z` with this value has only found this mode again.

        A mode on a plateau is as wide as the prior, and a far lower one can lie within its sd.
        """
        return self.distance(z) < 1 and value > self.value - 1


@np.errstate(all="ignore")
def minimise(
    objective: Objective,
    z: np.ndarray,
    cov_root: np.ndarray,
    *,
    tolerance: float,
    max_steps: int,
    noise: float = 0.0,
) -> tuple[np.ndarray, float]:
    """The point and value that BFGS reaches from `z`, with `cov_root` as its guess at the width.

    SciPy's versions need a point of small slope on each line, and stall at the first kink.
    This one asks only that the slope rise (the weak Wolfe condition), and converges on kinks.
    It moves only along the columns of `cov_root`, and keeps its curvature in their coordinates,
    because L Lᵀ would lose twice the digits that collinear covariates share. A step may raise
    the value by its rounding `noise`, which would otherwise hold the descent on the first kink.
    """
    value, gradient = objective(z)
    inverse = np.eye(cov_root.shape[1])
    for iteration in range(max_steps):
        whitened = -inverse @ (gradient @ cov_root)
        direction = cov_root @ whitened
        slope = gradient @ direction
        if not slope < -tolerance or value < _BOTTOMLESS:
            break
        # Until there is a curvature to go by, step no further than the width.
        length = min(1, 1 / np.sqrt(-slope)) if iteration < len(z) else 1
        low, high = 0.0, np.inf
        for _ in range(_LINE_TRIES):
            new_value, new_gradient = objective(z + length * direction)
            new_slope = new_gradient @ direction
            ceiling = value + noise + _ENOUGH_GAIN * length * slope
            if not (new_value <= ceiling and np.isfinite(new_slope)):
                high = length
            elif new_slope < _ENOUGH_FLATTENING * slope and new_value > _BOTTOMLESS:
                low = length
            else:
                break
            length = (low + high) / 2 if low and high < np.inf else length * (4 if low else 0.25)
        else:
            if low:
                z = z + low * direction
                value = objective(z)[0]
            break
        step, change = length * whitened, (new_gradient - gradient) @ cov_root
        stalled = abs(value - new_value) <= _LAST_DIGIT * abs(value)
        z, value, gradient = z + length * direction, new_value, new_gradient
        if stalled:
            break
        moved, curvature = inverse @ change, step @ change
        update = np.outer(step, (1 + change @ moved / curvature) / 2 * step - moved) / curvature
        inverse = inverse + update + update.T
    return z, value


def descend(
    objective: Objective, z: np.ndarray, cov_root: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """Minimise an energy well enough to start a chain, which is sooner given a `cov_root`."""
    guess, tolerance = (np.eye(len(z)), 1e-4) if cov_root is None else (cov_root, 1e-2)
    return minimise(objective, z, guess, tolerance=tolerance, max_steps=100 + 3 * len(z))


@np.errstate(all="ignore")
def is_bottomless(objective: Objective, z: np.ndarray) -> bool:
    """Whether the objective plunges without end below `z`. This needs no matrix."""
    bottom = optimize.minimize(objective, z, jac=True, method="L-BFGS-B", options={"maxfun": 300})
    # From a start of over a million nats, the fall must be that much deeper to count.
    return bottom.fun < RUNAWAY * max(1, abs(objective(z)[0]) / 1e6)


@np.errstate(all="ignore")
def undefined_below(objective: Objective, z: np.ndarray) -> np.ndarray | None:
    """A point just downhill of `z` where the objective is NaN or infinite, if there is one."""
    value, gradient = objective(z)
    if not value > _BOTTOMLESS:
        return None
    sizes = np.maximum(abs(z), 1)
    downhill = -gradient * sizes**2 / np.linalg.norm(gradient * sizes)
    for point in z + np.outer(_WALL_DISTANCES, downhill) if np.isfinite(downhill).all() else ():
        lower, slope = objective(point)
        if not (np.isfinite(lower) and np.isfinite(slope).all()):
            return point
        if slope @ downhill >= 0:
            break
    return None


def _in_units(objective: Objective, unit: float) -> Objective:
    def divided(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(z)
        return value / unit, gradient / unit

    return divided


def _approach(objective: Objective, z: np.ndarray) -> Mode:
    """Descend until the energy is of a size at which one nat can be seen, or falls no further."""
    z, value = descend(objective, z, None)
    for _ in range(_COARSE_ROUNDS):
        if not (1 < (unit := _COARSE_SHARE * abs(value)) < np.inf and value > _BOTTOMLESS):
            break
        coarse = _in_units(objective, unit)
        cov_root, is_curved = laplace_root(coarse, z, np.diag(coordinate_widths(coarse, z)))
        z, before = descend(coarse, z, cov_root)[0], value
        value = objective(z)[0]
        if not before - value > _SMALL_GAIN * unit:
            return Mode(z, value, cov_root / np.sqrt(unit) if is_curved else None)
    return Mode(z, value, None)


@np.errstate(all="ignore")
def find_mode(objective: Objective, z: np.ndarray) -> Mode:
    """The local minimum below `z`, and the width there, in whatever units and offsets."""
    z, value, cov_root = rough = _approach(objective, z)
    if rough.is_lost_in_rounding or not value > _BOTTOMLESS:
        return rough
    if cov_root is None:
        cov_root = np.diag(coordinate_widths(objective, z))
    return _settled(objective, z, value, cov_root)


@np.errstate(all="ignore")
def find_mode_near(objective: Objective, near: Mode) -> Mode:
    """The local minimum below the true mode of a similar objective."""
    assert near.cov_root is not None
    # The curvature is known, so Newton's steps need no search along them while they gain.
    z, (value, gradient) = near.z, objective(near.z)
    for _ in range(_FINE_ROUNDS):
        step = -near.cov_root @ (whitened := gradient @ near.cov_root)
        if not (whitened @ whitened > _SMALL_GAIN**2 and (new := objective(z + step))[0] < value):
            break
        z, (value, gradient) = z + step, new
    return _settled(objective, *descend(objective, z, near.cov_root), near.cov_root)


def _settled(objective: Objective, z: np.ndarray, value: float, cov_root: np.ndarray) -> Mode:
    """Measure the width and descend by turns, until the point is proved to be a minimum."""
    for _ in range(_FINE_ROUNDS):
        cov_root, is_curved = laplace_root(objective, z, cov_root)
        if rounding(z, cov_root).max() > MAX_ROUNDING:
            break
        # A descent in the wrong units stops early, so go on now that the widths are known.
        before = value
        z, value = descend(objective, z, cov_root)
        if not before - value > _SMALL_GAIN:
            if not is_curved:
                break
            if (proved := proved_minimum(objective, z, cov_root)) is not None:
                return Mode(proved, objective(proved)[0], cov_root)
    return Mode(z, value, None)


@np.errstate(all="ignore")
def spike_beside(objective: Objective, mode: Mode) -> list[Mode]:
    """The mode in a narrow spike where one coordinate is 0, if there is one near a true `mode`.

    A spike-and-slab prior makes these, and descents from elsewhere step over them.
    """
    assert mode.cov_root is not None
    sd = np.linalg.norm(mode.cov_root, axis=1)
    if not len(near := np.flatnonzero(abs(mode.z) < _SPIKE_REACH * sd)):
        return []
    # Along each line one coordinate moves by its sd, and the others follow it.
    lines = mode.cov_root[near] @ mode.cov_root.T / sd[near, None]
    points = mode.z - (mode.z / sd)[near, None] * lines
    sides = [points + side * _SPIKE_WIDTH * lines for side in (0, -1, 1)]
    at_zero, *beside = np.split(at_each(objective, np.vstack(sides))[0], 3)
    is_spike = np.minimum(*beside) - at_zero > _SPIKE_DEPTH
    if not is_spike.any():
        return []
    start = points[is_spike][np.argmin(at_zero[is_spike])]
    spike = _settled(
        objective, start, objective(start)[0], np.diag(coordinate_widths(objective, start))
    )
    return [spike] if spike.cov_root is not None and spike.distance(mode.z) > 1 else []


@np.errstate(all="ignore")
def is_typical(objective: Objective, mode: Mode, rng: np.random.Generator) -> bool:
    """Whether the mass lies round the mode. In a funnel, the mode is far down the neck."""
    if mode.cov_root is None:
        return False
    u = rng.normal(size=(_PROBES, len(mode.z)))
    u = np.concatenate([u, -u])
    values, gradients = at_each(objective, mode.z + u @ mode.cov_root.T)
    misfit = np.mean(abs(values - mode.value - np.sum(u**2, axis=1) / 2))
    # The mean gradient over the cloud says how many standard deviations away the mass is.
    pull = np.linalg.norm(np.mean(gradients, axis=0) @ mode.cov_root)
    # Both are 0 for a normal. These limits pass a skewed posterior, and a funnel is far past them.
    return bool(misfit < 2 + len(mode.z) / 2 and pull < 1.5)
