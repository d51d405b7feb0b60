"""Proof that a point is a minimum, and how finely floating point can place one.

Distances are measured in the columns of `cov_root`, a square root of a covariance, so nothing here
depends on units or offsets.
"""

import numpy as np

from genbayes._model.weighting.objective import Objective
from genbayes._sampling.search.whitening import inverse_of

# A minimum is proved to within this many standard deviations. Descents end far closer.
_RADIUS = 0.05
# Rounding that moves a point by more standard deviations than this would show in the results.
MAX_ROUNDING = 0.1
# Enough steps of one radius to finish a descent that rounding has stopped, and no more.
_MAX_MOVES = 40
CENTRE_OR_RESCALE = (
    "Centre the response and the covariates by subtracting a typical value from each, and rescale "
    "them to a spread near 1."
)
# This keeps a divisor or a probability off 0, and is too small to change any other sum.
TINY = 1e-300
# A minimum may sit on one kink for each coordinate, and a proof must cross them all.
_TRIES, _TRIES_PER_COORDINATE = 200, 50


@np.errstate(all="ignore")
def rounding(z: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    """By how many standard deviations the last bit of each coordinate moves the point."""
    try:
        moved = np.linalg.norm(inverse_of(cov_root), axis=0) * np.spacing(abs(z))
    except np.linalg.LinAlgError:
        return np.full(len(z), np.inf)
    return np.where(np.isnan(moved), np.inf, moved)


@np.errstate(all="ignore")
def proved_minimum(objective: Objective, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray | None:
    """`z`, or a point close by, if it is provably a minimum, and otherwise None.

    The proof is an average of gradients, all taken within a small radius, that nearly vanishes.
    It holds at a kink, where no single gradient does. It reads no values of the objective, which
    rounding spoils long before it spoils the gradients. `cov_root` must whiten the curvature.
    """
    radius = max(_RADIUS, 2 * rounding(z, cov_root).max())
    average, moves = objective(z)[1] @ cov_root, 0
    for _ in range(_TRIES + _TRIES_PER_COORDINATE * len(z)):
        length = np.linalg.norm(average)
        if length < radius:
            return z
        if moves == _MAX_MOVES or not np.isfinite(length):
            break
        downhill = z - cov_root @ average * (radius / length)
        gradient = objective(downhill)[1] @ cov_root
        if gradient @ average > length**2 / 2:
            z, average, moves = downhill, gradient, moves + 1
        else:
            gap = average - gradient
            average = average - gap * min(1, average @ gap / (gap @ gap))
    return None
