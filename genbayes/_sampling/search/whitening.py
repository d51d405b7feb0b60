"""Square roots of covariances, which make a posterior look like a standard normal.

A `cov_root` is a matrix L, or the vector of a diagonal one, for the covariance L Lᵀ.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from genbayes._model.weighting.objective import Objective, at_each

# A direction with less whitened curvature than this is flat so far, and is widened tenfold.
_FLAT = 0.01
# Collinear covariates need one widening for each digit that they share, of the 16 in a float.
_MAX_WIDENINGS = 16
_MAX_CORRECTIONS = 8
# The search for one coordinate's width: its first guess, its longest jump, and when it stops.
_USUAL_WIDTH = 0.1
_MAX_JUMP = 1e6
_CLOSE_ENOUGH = 4
_WIDEST = 1e50
_WIDTH_TRIES = 16
# A sum over many rows can be wrong by this share of itself.
_VALUE_ROUNDING = 1e-12
# Whitened curvatures in this range are near enough to 1 to start a chain or a descent.
_LEAST_WHITE, _MOST_WHITE = 0.6, 1.6
# One window of draws may change a width only by a factor in this range, in case it was stuck.
_RESIZE_LIMITS = (1e-4, 1e4)
# The ridge is this share of a typical variance when there are as many draws as coordinates.
_RIDGE = 0.01


def unwhiten(cov_root: Any, u: Any) -> Any:
    """L u, for a vector or for each row of a matrix."""
    # Given u @ cov_root.T, XLA would transpose the matrix anew at every step of a chain.
    return u * cov_root if cov_root.ndim == 1 else (cov_root @ u.T).T


def far_points(z: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    """`z`, and two points three sds from it in every whitened coordinate."""
    signs = np.stack([0 * z, np.ones(len(z)), np.sign(np.cos(np.arange(len(z)) ** 2))])
    return z + unwhiten(cov_root, 3 * signs)


def symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.mT) / 2


def on_spectrum(function: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """The symmetric matrix with `function` applied to its eigenvalues, as for a square root."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def inverse_of(cov_root: np.ndarray) -> np.ndarray:
    """L⁻¹. The units of the rows are taken out first, because they would mislead the pivoting."""
    units = np.linalg.norm(cov_root, axis=1)
    return np.linalg.inv(cov_root / units[:, None]) / units


def either_side(objective: Objective, z: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """The gradients after each of the `steps` from `z`, and after the opposite steps."""
    return np.split(at_each(objective, z + np.vstack([steps, -steps]))[1], 2)


@np.errstate(invalid="ignore", over="ignore")
def _secants(objective: Objective, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    """Row k is the whitened change in the gradient along column k of `cov_root`."""
    return np.subtract(*either_side(objective, z, cov_root.T)) @ cov_root / 2


@np.errstate(invalid="ignore", over="ignore")
def secant_curvature(objective: Objective, z: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    """Lᵀ H L, from the gradients one column of L to either side. It sees across kinks."""
    return symmetric(_secants(objective, z, cov_root))


@np.errstate(all="ignore")
def _width_along(objective: Objective, z: np.ndarray, value: float, axis: np.ndarray) -> float:
    """The step along `axis` over which the objective bends by about half a nat, or infinity."""
    step, short, long = max(_USUAL_WIDTH, np.spacing(abs(z @ axis))), 0.0, np.inf
    for _ in range(_WIDTH_TRIES):
        (after, ahead), (before, behind) = objective(z + step * axis), objective(z - step * axis)
        # The slopes miss a narrow basin that the step has left, and the values miss nothing but
        # are rounded more coarsely.
        rise = after + before - 2 * value - _VALUE_ROUNDING * abs(value)
        bend = np.max([abs(step * (ahead - behind) @ axis) / 2, rise])
        if 1 / _CLOSE_ENOUGH < bend < _CLOSE_ENOUGH:
            return step
        short, long = (step, long) if bend < 1 else (short, step)
        if long < 2 * short or step > _WIDEST:
            break
        if short and long < np.inf:
            step = np.sqrt(short * long)
        else:
            step *= np.clip(np.nan_to_num(bend**-0.5), 1 / _MAX_JUMP, _MAX_JUMP)
    return short if short and long < np.inf else long


def coordinate_widths(
    objective: Objective, z: np.ndarray, flat: float = _USUAL_WIDTH
) -> np.ndarray:
    """The step in each coordinate alone over which the objective bends by about half a nat.

    This finds the units of the coordinates. One in which the objective never bends gets `flat`.
    """
    value = objective(z)[0]
    widths = np.array([_width_along(objective, z, value, axis) for axis in np.eye(len(z))])
    return np.where(np.isfinite(widths), widths, flat)


def laplace_root(
    objective: Objective, z: np.ndarray, cov_root: np.ndarray
) -> tuple[np.ndarray, bool]:
    """A `cov_root` that makes the curvature round `z` the identity, and whether there is one.

    Measuring at the posterior's own width serves kinked losses, and compiles no Hessian.
    """
    found, corrections = None, 0
    for _ in range(_MAX_CORRECTIONS + _MAX_WIDENINGS):
        secants = _secants(objective, z, cov_root)
        if np.isfinite(secants).all():
            # Unlike an eigenvector, a singular vector finds a flat direction exactly across kinks.
            _, values, vectors = np.linalg.svd(secants)
            # A flat stretch or an exponential wall misleads a secant, so the steps are bounded.
            cov_root = cov_root @ (vectors.T / np.sqrt(np.clip(values, _FLAT, _FLAT**-2)))
            if np.linalg.eigvalsh(symmetric(secants))[0] > _FLAT:
                found = cov_root
            if values[-1] > _LEAST_WHITE and values[0] < _MOST_WHITE:
                break
            corrections += values[-1] > _FLAT or values[0] > 1 / _FLAT
        else:
            cov_root, corrections = cov_root * _FLAT, corrections + 1
        if corrections == _MAX_CORRECTIONS:
            break
    return (cov_root, False) if found is None else (found, True)


def refined_root(cov_root: np.ndarray, u: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """A better `cov_root`, from draws and their gradients shaped (chain, draw, coordinate).

    The new covariance is the geometric mean of the draws' covariance and the inverse of the
    gradients'. For a normal posterior that is exact after as few draws as there are coordinates.
    """
    # Each chain is centred on itself, so that chains in different modes do not inflate the result.
    u, gradient = ((x - x.mean(1, keepdims=True)).reshape(-1, x.shape[-1]) for x in (u, gradient))
    with np.errstate(all="ignore"):
        spread = np.sqrt(u.std(0) / gradient.std(0))
    spread = np.clip(np.where((spread > 0) & (spread < np.inf), spread, 1), *_RESIZE_LIMITS)
    if cov_root.ndim == 1:
        return cov_root * spread

    count, size = u.shape
    u, gradient = u / spread, gradient * spread
    ridge = _RIDGE * size / count * (np.mean(u**2) + np.mean(gradient**2) + 1e-12) * np.eye(size)
    of_draws, of_gradients = (x.T @ x / count + ridge for x in (u, gradient))
    root = on_spectrum(np.sqrt, of_gradients)
    inverse_root = np.linalg.inv(root)
    covariance = inverse_root @ on_spectrum(np.sqrt, root @ of_draws @ root) @ inverse_root

    def denoised_root(values: np.ndarray) -> np.ndarray:
        logs = np.log(values)
        return np.exp(np.sign(logs) * np.maximum(abs(logs) - np.sqrt(size / count), 0) / 2)

    return (cov_root * spread) @ on_spectrum(denoised_root, covariance)
