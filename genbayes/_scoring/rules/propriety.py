"""Numerical tests that a user's function generates a proper rule.

They try fixed points, so they can refute a property but not prove it.
"""

from collections.abc import Callable

import jax
import numpy as np

from genbayes._scoring.arrays import ROUNDING_STEPS, Array

NUM_POINTS = 64
# Loose enough for single precision.
_TOLERANCE = 1e-4

# A function of a vector of values of q, and then of a position if the points have positions.
Entropy = Callable[..., Array]


def positive_points(size: int) -> np.ndarray:
    """Two sets of vectors with positive entries, the same on every call."""
    return np.random.default_rng(0).lognormal(size=(2, NUM_POINTS, size))


def evaluate(function: Entropy, point_sets: list[np.ndarray], *positions: np.ndarray) -> np.ndarray:
    """Return the function's values, with a row for each set of points.

    It is compiled on its own, so that it gives numbers even while a model is being traced.
    """
    arguments = np.concatenate(point_sets), *(np.tile(x, len(point_sets)) for x in positions)
    values = np.asarray(jax.jit(jax.vmap(function)).lower(*arguments).compile()(*arguments))
    if values.ndim != 1:
        raise ValueError(f"An entropy must return one number, not the shape {values.shape[1:]}.")
    return values.reshape(len(point_sets), -1)


def require_homogeneous(function: Entropy, points: np.ndarray, *positions: np.ndarray) -> None:
    """Refuse a φ that does not triple when q does."""
    once, thrice = evaluate(function, [points[0], 3 * points[0]], *positions)
    if np.any(np.abs(thrice - 3 * once) > _TOLERANCE * (np.abs(once) + np.abs(once).mean())):
        raise ValueError(
            "phi must be 1-homogeneous, phi(c * q) = c * phi(q), or its rule is not proper and "
            "local. Write it as q times a function of ratios. For -q log q, use rules.Log()."
        )


def require_concave(function: Entropy, points: np.ndarray, *positions: np.ndarray) -> None:
    """Refuse a function that lies below a chord, or that never rises above one."""
    first, second, middle = evaluate(function, [*points, points.mean(0)], *positions)
    gap = middle - (first + second) / 2
    if not np.isfinite(gap).all():
        raise ValueError("The entropy must be finite wherever q is positive, but is not.")
    size = np.abs(first) + np.abs(second)
    rounding = ROUNDING_STEPS * np.finfo(gap.dtype).eps * (size + size.mean())
    if np.any(gap < -rounding) or np.all(gap <= rounding):
        raise ValueError(
            "The entropy must be concave in q, and not linear, or its rule does not reward the "
            "truth. If it is convex, change its sign."
        )
