"""The minimum of the total loss, and its curvature there, whether it is smooth or kinked."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from genbayes._compiling.blocks import MANY_ROWS
from genbayes._estimation import refusals
from genbayes._estimation.problem import Minimisation
from genbayes._model.refusals import describe_undefined
from genbayes._model.weighting.objective import Objective
from genbayes._sampling.search import whitening
from genbayes._sampling.search.convergence import MAX_ROUNDING, proved_minimum, rounding
from genbayes._sampling.search.modes import Mode, descend, minimise, undefined_below

# In standard errors. A narrower cloud crosses too few kinks; a wider one blurs the curvature.
_CLOUD_WIDTH = 1.25
# Each round descends, measures the curvature, and corrects the rate by several digits if need be.
_MAX_ROUNDS = 16
# In nats at the calibrated rate. A rival must gain this much, or the prior's choice stands.
_DECISIVE_GAIN = 5
# Where most rows are fitted exactly, a typical gap is taken to be this share of the mean one.
_LEAST_TYPICAL = 1e-3
# Ties are counted over the first step, or as much more as rounding demands. Past the second, a
# smooth loss would bend enough to be counted too.
_TIE_STEPS = (1e-6, 0.03)
_ULPS_PER_STEP = 30
# Newton's method doubles its digits at each step, so this many finish a smooth descent.
_NEWTON_STEPS = 3
# In standard errors: the usual step of a difference of gradients, and the longest that is local.
_FINE_STEP = 1e-3
_LONGEST_STEP = 0.3
# A row has a kink if it bends by this share of the mean row's change. A smooth one bends less.
_KINK_SHARE = 0.01
# Each widening is by √2, so this many span more digits than a float has.
_MAX_WIDENINGS = 120
# In nats. A descent that gains less than this has ended.
_SMALL_GAIN = 1e-3
# A smooth loss has whitened curvatures that agree this closely at two steps, and exceed this.
_SAME_CURVATURE, _LEAST_CURVATURE = 0.05, 1e-3


class Minimum(NamedTuple):
    """At the rate `eta`, the loss rises by about half a nat along each column of `cov_root`.

    Where many rows are tied on one kink, `cov_root` instead reaches past them to the next values.
    If the loss is smooth, `curvature` is Lᵀ (eta · H) L for that `cov_root` L.
    """

    eta: float
    z: np.ndarray
    cov_root: np.ndarray
    is_tied: bool = False
    curvature: np.ndarray | None = None


def fine_step(z: np.ndarray, cov_root: np.ndarray) -> float:
    """A short step, in columns of `cov_root`, that rounding changes by little."""
    return float(np.clip(rounding(z, cov_root).max() / _FINE_STEP, _FINE_STEP, _LONGEST_STEP))


def _kinks_crossed(
    problem: Minimisation, z: np.ndarray, noise: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """For each step, how many rows' losses bend, beyond their `noise`, within it of `z`."""
    counts, crossed = problem.design.counts, []
    for ahead, behind in problem.target.changes(z, steps):
        change = counts @ np.nan_to_num(abs(ahead) + abs(behind)) / counts.sum()
        crossed.append(counts @ (abs(ahead + behind) > _KINK_SHARE * change + noise))
    return np.array(crossed)


def _past_ties(problem: Minimisation, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray | None:
    """A wider `cov_root` if many rows are tied on a kink at `z`, and otherwise None.

    With a rounded response, the tied rows alone would make the loss look infinitely curved. So the
    result is wide enough to cross as many other kinks as there are tied rows.
    """
    # A second difference holds four rounded losses.
    noise = 4 * abs(problem.target.row_gradients(z)) @ np.spacing(abs(z))
    step = max(_TIE_STEPS[0], _ULPS_PER_STEP * rounding(z, cov_root).max())
    if step > _TIE_STEPS[1]:
        return None
    crossed = partial(_kinks_crossed, problem, z, noise)

    def tied_along(root: np.ndarray) -> np.ndarray:
        # Any minimum of a kinked loss has as many rows on a kink as there are parameters.
        return np.where((tied := crossed(step * root.T)) > 2 * len(z) + 1, tied, 0)

    if not tied_along(cov_root).any():
        return None
    # Along a scale every row bends, and would seem to cross a kink. So the coordinates that meet no
    # ties are confined to as few columns as possible.
    widths = 1 / np.linalg.norm(whitening.inverse_of(cov_root), axis=0)
    is_smooth = tied_along(np.diag(widths)) == 0
    cov_root = cov_root @ np.linalg.qr(cov_root[is_smooth].T, mode="complete")[0]
    tied = tied_along(cov_root)
    if np.any(crossed(100 * step * cov_root.T) > 2 * tied + 2 * len(z) + 1):
        return None
    wide = cov_root
    for _ in range(_MAX_WIDENINGS):
        is_short = crossed(wide.T) < 2 * tied
        if not is_short.any():
            return None if wide is cov_root else wide
        wide = wide * np.where(is_short, np.sqrt(2), 1)
    refusals.refuse_ties(tied.max() / problem.design.num_rows)


def _polished(
    loss: Objective, z: np.ndarray, cov_root: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """The point of least slope in a few Newton steps, which go on where rounding hides the fall."""
    points, slopes = [z], [loss(z)[1] @ cov_root]
    for _ in range(_NEWTON_STEPS):
        points.append(points[-1] - cov_root @ np.linalg.solve(curvature, slopes[-1]))
        slopes.append(loss(points[-1])[1] @ cov_root)
    return points[np.nanargmin(np.linalg.norm(slopes, axis=1))]


def _loss_at(problem: Minimisation, eta: float) -> Objective:
    return problem.target.objective(problem.at(eta), prior=0)


def rate_of_typical_row(problem: Minimisation, z: np.ndarray) -> float:
    """The rate at which typical rows differ by one nat, or 1 if no rows differ.

    Neither a constant in the loss nor the vast losses of a few outliers move it.
    """
    losses = next(problem.target.terms(z[None]))[0][problem.design.counts > 0]
    gaps = abs(losses - np.median(losses))
    rate = 1 / max(np.median(gaps), _LEAST_TYPICAL * np.mean(gaps))
    return rate if 0 < rate < np.inf else 1.0


def _rough_minimum(problem: Minimisation, z: np.ndarray) -> np.ndarray:
    """The end of a first descent, at a rate that makes the mean row cost one nat."""
    eta = problem.design.num_rows / abs(_loss_at(problem, 1)(z)[0])
    loss = _loss_at(problem, eta if 0 < eta < np.inf else 1.0)
    return _descend_fully(loss, z, np.diag(whitening.coordinate_widths(loss, z)))[0]


def _descend_fully(
    loss: Objective, z: np.ndarray, cov_root: np.ndarray, noise: float = 0.0
) -> tuple[np.ndarray, float]:
    """Descend to the last digit, with enough steps for BFGS to learn a kink in each coordinate."""
    return minimise(loss, z, cov_root, tolerance=1e-15, max_steps=300 + 60 * len(z), noise=noise)


def _refuse(problem: Minimisation, z: np.ndarray, is_blurred: np.ndarray) -> NoReturn:
    """Say why the descent that ended at `z` found no minimum."""
    loss = _loss_at(problem, 1)
    if (beyond := undefined_below(loss, z)) is not None:
        reason = describe_undefined(problem.target, beyond)
        raise refusals.NoEstimate(
            f"The search for a minimum was stopped. {reason} Such priors may leave the minimum on "
            "their bound, with no standard error, so use them in gb.fit with a fixed eta."
        )
    # Rounding also ends a descent towards infinity, but then the loss is no higher further on.
    if is_blurred.any() and not loss(2 * z)[0] <= loss(z)[0]:
        # A rate can also rise without end because the minimum rests on the kink of a single row.
        widths = whitening.coordinate_widths(_loss_at(problem, rate_of_typical_row(problem, z)), z)
        if rounding(z, np.diag(widths)).max() < _TIE_STEPS[0]:
            refusals.refuse_no_replicate()
        refusals.refuse_rounding(problem, is_blurred)
    refusals.refuse_degenerate(problem, np.ones(len(z), bool))


@np.errstate(all="ignore")
def _minimum_below(problem: Minimisation, z: np.ndarray, cov_root: Any = None) -> Minimum:
    """The local minimum below `z`, whatever the units of the loss and of the parameters.

    A `cov_root` says that `z` is close to it already, and gives the width there at the rate 1.
    """
    target, size, counts = problem.target, problem.target.size, problem.design.counts
    eta, is_curved = 1.0, cov_root is not None
    if not is_curved:
        z = _rough_minimum(problem, z)
        eta = rate_of_typical_row(problem, z)
    for _ in range(_MAX_ROUNDS):
        loss = _loss_at(problem, eta)
        if not is_curved:
            cov_root = np.diag(whitening.coordinate_widths(loss, z))
        z, value = _descend_fully(loss, z, cov_root)
        cov_root, is_curved = whitening.laplace_root(loss, z, cov_root)
        noise = min(rounding(z, cov_root).sum(), MAX_ROUNDING)
        z, lower = _descend_fully(loss, z, cov_root, noise=noise)
        u = target.row_gradients(z) @ (eta * cov_root)
        ratio = size / (counts @ np.vecdot(u, u))
        # `ratio` is the calibrated rate over `eta`, and the search ends within a factor of 2 of it.
        blur = rounding(z, cov_root)
        is_steady = is_curved and value - lower < _SMALL_GAIN + noise
        if not 0 < ratio < np.inf or (is_steady and blur.max() * np.sqrt(ratio) > MAX_ROUNDING):
            break
        if is_steady and ratio > 0.5 and (proved := proved_minimum(loss, z, cov_root)) is not None:
            z, curvature = proved, smooth_curvature(loss, proved, cov_root)
            if curvature is not None:
                z = _polished(loss, z, cov_root, curvature)
            elif (finer := rate_of_typical_row(problem, z)) > 2 * eta and ratio > 2:
                # From far enough away, every row seems to be tied on one kink.
                ratio = finer / eta
            elif (wide := _past_ties(problem, z, cov_root)) is not None:
                return Minimum(eta, z, wide / 2, is_tied=True)
            if ratio < 2:
                return Minimum(eta, z, cov_root, curvature=curvature)
        eta, cov_root = eta * ratio, cov_root / np.sqrt(ratio)
    _refuse(problem, z, is_steady & (blur * np.sqrt(ratio) > MAX_ROUNDING))


@np.errstate(all="ignore")
def find_minimum(problem: Minimisation, modes: list[Mode]) -> Minimum:
    """The lowest minimum of the loss below the posterior's modes and the sampler's guesses.

    Among minima that the data cannot tell apart, it is the one below the best mode.
    """
    others = [mode.z for mode in modes[1:] if mode.cov_root is not None]
    rivals = [*(z for z in others if modes[0].distance(z) > 1), *problem.starts.guesses]
    if modes[0].cov_root is None:
        # That descent may have run out on to a plateau, from which no slope leads back.
        rivals.append(problem.starts.points[0])
    if problem.target.num_rows >= MANY_ROWS and not rivals:
        # Beside so many rows the prior counts for little, so its mode has done most of the work.
        with suppress(refusals.NoEstimate):
            return _minimum_below(problem, modes[0].z, modes[0].cov_root)
    best, refusal = None, None
    for z in [modes[0].z, *rivals]:
        if best is not None:
            loss = _loss_at(problem, best.eta)
            to_beat = loss(best.z)[0] - _DECISIVE_GAIN
            if not descend(loss, z, best.cov_root)[1] < to_beat:
                continue
        try:
            found = _minimum_below(problem, z)
        except refusals.NoEstimate as error:
            refusal = refusal or error
            continue
        if best is None or loss(found.z)[0] < to_beat:
            best = found
    if best is None:
        assert refusal is not None
        raise refusal
    return best


@np.errstate(all="ignore")
def least_rise(loss: Objective, z: np.ndarray, step: np.ndarray) -> float:
    """The lesser rise of the loss, a step to either side of `z`. Under separation it is about 0."""
    return np.min([loss(z + step)[0], loss(z - step)[0]]) - loss(z)[0]


def smooth_curvature(loss: Objective, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray | None:
    """Lᵀ H L, or None if that depends on the step that measures it, as it does at a kink."""
    steps = fine_step(z, cov_root) * np.array([1, 10])
    fine, coarse = (whitening.secant_curvature(loss, z, h * cov_root) / h**2 for h in steps)
    agree = abs(fine - coarse).max() < _SAME_CURVATURE
    return fine if agree and np.linalg.eigvalsh(fine)[0] > _LEAST_CURVATURE else None


def _regressed_curvature(loss: Objective, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    """Lᵀ H L for a kinked loss: the regression of its gradient on a normal cloud round `z`."""
    # The cloud is a quadrature rule, the same on every call, with 8 points for each coefficient.
    cloud = np.random.default_rng(0).normal(size=(24 + 8 * len(z), len(z)))
    covariance = cloud.T @ cloud / len(cloud)
    cloud = _CLOUD_WIDTH * cloud @ whitening.on_spectrum(lambda v: v**-0.5, covariance)
    change = np.subtract(*whitening.either_side(loss, z, cloud @ cov_root.T))
    return whitening.symmetric(np.linalg.lstsq(cloud, change @ cov_root / 2)[0])


def curvature_at(
    problem: Minimisation, minimum: Minimum, spread: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Lᵀ (eta · H) L for the minimum's `cov_root` L, and whether the loss is smooth there.

    `spread` is Lᵀ (eta² · J) L.
    """
    eta, z, cov_root, is_tied, curvature = minimum
    loss = _loss_at(problem, eta)
    if curvature is not None:
        return curvature, True
    # A kinked loss is measured at the width that the calibrated posterior will have.
    curvature = np.eye(len(z))
    for _ in range(1 if is_tied else 3):
        inverse_root = whitening.on_spectrum(lambda v: v**-0.5, curvature)
        variance = np.trace(inverse_root @ spread @ inverse_root) / len(z)
        width = 1 if is_tied else np.sqrt(variance)
        inner = _regressed_curvature(loss, z, width * cov_root @ inverse_root) / width**2
        if not (np.isfinite(inner).all() and np.linalg.eigvalsh(inner)[0] > 0):
            refusals.refuse_degenerate(problem, np.ones(len(z), bool))
        root = np.linalg.inv(inverse_root)
        curvature = root @ inner @ root
    return curvature, False
