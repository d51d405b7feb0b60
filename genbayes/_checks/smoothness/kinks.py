"""The search for a place where log q or its slope jumps."""

import numpy as np

from genbayes._checks.smoothness.columns import Columns, Probe

# The search for a kink starts at this many rows. Its first steps, in interquartile ranges, run from
# fine enough to show a slight kink to coarse enough to reach one that the fit has left far away.
_SEARCHES, _FIRST_STEPS = 200, (0.005, 20)
# Each grid spans four steps of the last. After 12 zooms all are at the finest step, above rounding.
_GRID, _ZOOM, _ZOOMS, _FINEST = np.arange(-8.0, 9)[:, None, None], 4, 13, 2e-6
# A fourth difference is rounding unless it passes this, and is 100 times the others on its grid.
_ROUNDING, _STANDS_OUT = 1e-11, 100
# Large terms that cancel round more coarsely. That shows at this step, which spans the stairs of
# their rounding, and in this quantile, which even many kinks do not reach.
_NOISE_STEP, _NOISE_LEVEL = 3e-4, 0.85
# On a grid 256 times coarser, a kink's change of slope is within a factor of 4 of what it was,
# whereas a mere jump in curvature, as in Huber's density, makes one 256 times larger.
_COARSER, _PERSISTS = 256, 3
# One search could end on an accident of rounding.
_FEWEST_FINDS = 3
# A rule ignores a kink where its weight is under this share of the usual one.
_NO_WEIGHT = 1e-4


def find_kinks(data: Columns, probe: Probe, spread: np.ndarray) -> np.ndarray:
    """For each column, a place where log q or its slope jumps and q is not negligible, or NaN.

    From each of some rows, a grid zooms in on the largest fourth difference of log q. Where log q
    is smooth, that soon falls to rounding.
    """
    used = np.flatnonzero(data.weights.any(1))
    rows = used[np.linspace(0, len(used) - 1, min(len(used), _SEARCHES)).astype(int)]
    shifts = np.zeros(data.x.shape)

    def at(points: np.ndarray) -> list[np.ndarray]:
        shifts[rows] = points
        return [values[rows] for values in probe(shifts)]

    def bends(centre: np.ndarray, step: np.ndarray) -> np.ndarray:
        fourth = np.diff([at(points)[0] for points in centre + step * _GRID], 4, axis=0)
        fourth[~np.isfinite(fourth)] = np.nan
        return abs(fourth - np.median(np.nan_to_num(fourth), axis=0))

    step = np.geomspace(*_FIRST_STEPS, len(rows))[:, None] * spread
    centre, is_found = np.zeros(step.shape), data.weights[rows] > 0
    noise = np.nan_to_num(bends(centre, _NOISE_STEP * spread))
    rounding = np.maximum(_ROUNDING, _STANDS_OUT * np.quantile(noise, _NOISE_LEVEL, axis=(0, 1)))
    for _ in range(_ZOOMS):
        fine = np.nan_to_num(bends(centre, step))
        is_found &= fine.max(0) > rounding
        if is_found.sum(0).max() < _FEWEST_FINDS:
            return np.full(len(spread), np.nan)
        centre += step * _GRID[2:-2].ravel()[fine.argmax(0)]
        last, step = step, np.maximum(step / _ZOOM, _FINEST * spread)
    is_found &= fine.max(0) > _STANDS_OUT * np.median(fine, axis=0)
    is_found &= bends(centre, _COARSER * last).max(0) < _PERSISTS * _COARSER * fine.max(0)
    ratio, rule_weight = at(centre)
    is_found &= ratio > -np.log(len(used))
    is_found &= rule_weight > _NO_WEIGHT * np.nanmedian(at(0 * centre)[1], axis=0)
    places = np.take_along_axis(data.x[rows] + centre, is_found.argmax(0)[None], 0)[0]
    return np.where(is_found.sum(0) >= _FEWEST_FINDS, places, np.nan)
