"""Scales that make a posterior look like a standard normal to NUTS.

A scale is a matrix L, or the vector of a diagonal one, with covariance L Lᵀ.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from genbayes._model.target import Objective

_MAX_GROWTH = 10.0


def stretch(scale: Any, u: Any) -> Any:
    """L u, for each vector on the last axis."""
    return u * scale if scale.ndim == 1 else u @ scale.T


def symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


def on_spectrum(function: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """A function of a symmetric matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def secant_curvature(objective: Objective, z: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Lᵀ H L, from the gradients one column of L to either side. It sees across kinks."""
    with np.errstate(invalid="ignore", over="ignore"):
        change = [objective(z + step)[1] - objective(z - step)[1] for step in scale.T]
        return symmetric(np.array(change) @ scale / 2)


def laplace_scale(
    objective: Objective, z: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The scale at which the curvature round `z` is the identity, and whether there is one.

    Measuring at the posterior's own width serves kinked losses, and compiles no Hessian.
    """
    found = None
    for _ in range(8):
        curvature = secant_curvature(objective, z, scale)
        if not np.isfinite(curvature).all():
            scale = scale / _MAX_GROWTH**2
            continue
        values, vectors = np.linalg.eigh(curvature)
        # A flat stretch or an exponential wall misleads a secant, so the steps are bounded.
        scale = scale @ (vectors / np.sqrt(np.clip(abs(values), _MAX_GROWTH**-2, _MAX_GROWTH**4)))
        if values[0] > _MAX_GROWTH**-2:
            found = scale
        if abs(values).min() > 0.6 and abs(values).max() < 1.6:
            break
    return (scale, False) if found is None else (found, True)


def rescale(scale: np.ndarray, u: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """A better scale, from draws and their gradients shaped (chain, draw, coordinate).

    The new covariance is the geometric mean of the draws' covariance and the inverse of the
    gradients'. For a normal posterior that is exact after as few draws as there are coordinates.
    """
    # Each chain is centred on itself, so that chains in different modes do not inflate the scale.
    u, gradient = ((x - x.mean(1, keepdims=True)).reshape(-1, x.shape[-1]) for x in (u, gradient))
    with np.errstate(all="ignore"):
        spread = np.sqrt(u.std(0) / gradient.std(0))
    spread = np.where(np.isfinite(spread) & (spread > 0), np.clip(spread, 1e-4, 1e4), 1)
    if scale.ndim == 1:
        return scale * spread

    count, size = u.shape
    u, gradient = u / spread, gradient * spread
    ridge = 0.01 * size / count * (np.mean(u**2) + np.mean(gradient**2) + 1e-12) * np.eye(size)
    of_draws, of_gradients = (x.T @ x / count + ridge for x in (u, gradient))
    root = on_spectrum(np.sqrt, of_gradients)
    inverse_root = np.linalg.inv(root)
    covariance = inverse_root @ on_spectrum(np.sqrt, root @ of_draws @ root) @ inverse_root

    def denoised_root(values: np.ndarray) -> np.ndarray:
        logs = np.log(values)
        return np.exp(np.sign(logs) * np.maximum(abs(logs) - np.sqrt(size / count), 0) / 2)

    return (scale * spread) @ on_spectrum(denoised_root, covariance)
