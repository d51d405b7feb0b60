"""Rough fits of a model's centres to its observations, which outliers cannot capture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from genbayes._model.centres import Residuals
from genbayes._sampling.search.modes import descend
from genbayes._sampling.search.whitening import coordinate_widths

# Each step solves the linearised problem, so a linear model needs one and a log link a few.
_STEPS = 12
_HALVINGS = 20
_REWEIGHTINGS = 15
# With 30% outliers and 8 coefficients, all these subsets hold an outlier once in 7,000 times.
_SUBSETS = 150
# Past this many coefficients, hardly any subset is free of outliers.
_MAX_SUBSET = 30
# A curve is also fitted from these values of each coordinate, which is often a logarithm.
_CURVE_STARTS = np.linspace(-7, 7, 8)
# The ridge, as a share of the weakest column, only chooses among steps that fit equally well.
_RIDGE = 1e-4

# From residuals and the slopes of the centres to a step in z.
Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _least_squares(residuals: np.ndarray, slopes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The best step. Where several fit alike, it is the shortest in units of the `widths`."""
    norms, step = np.linalg.norm(slopes, axis=0), np.zeros(len(widths))
    if (used := norms > 0).any():
        reach = (norms * widths)[used]
        matrix = np.vstack([slopes[:, used] / norms[used], np.diag(_RIDGE * reach.min() / reach)])
        step[used] = np.linalg.lstsq(matrix, np.pad(residuals, (0, used.sum())))[0] / norms[used]
    return step


def _least_absolute(residuals: np.ndarray, slopes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Reweighted least squares, in which rows beyond the median residual all pull alike."""
    step, weights = np.zeros(len(widths)), np.ones(len(residuals))
    for _ in range(_REWEIGHTINGS):
        left = residuals - slopes @ step
        step = step + _least_squares(weights * left, weights[:, None] * slopes, widths)
        left = abs(residuals - slopes @ step)
        if not (typical := np.median(left)) > 0:
            break
        weights = np.sqrt(typical / np.maximum(left, typical))
    return step


def _least_trimmed(
    residuals: np.ndarray, slopes: np.ndarray, widths: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The best fit to half of the rows, from exact fits to small subsets.

    Unlike absolute errors, this resists outliers whose covariates are extreme too.
    """
    size, half = int(slopes.any(0).sum()), len(residuals) // 2 + 1
    steps = [np.zeros(len(widths))]
    for _ in range(_SUBSETS):
        rows = rng.integers(len(residuals), size=size)
        steps.append(_least_squares(residuals[rows], slopes[rows], widths))
    step = min(steps, key=lambda step: np.median(abs(residuals - slopes @ step)))
    for _ in range(_REWEIGHTINGS):
        left = residuals - slopes @ step
        rows = np.argsort(abs(left))[:half]
        step = step + _least_squares(left[rows], slopes[rows], widths)
    return step


def _gauss_newton(
    residuals_at: Residuals, z: np.ndarray, solve: Solver, misfit: Callable[[np.ndarray], float]
) -> np.ndarray:
    """The point reached by the steps of `solve`, each halved until it lowers the `misfit`."""
    residuals, slopes = residuals_at(z)
    for _ in range(_STEPS):
        rows = np.isfinite(residuals) & np.isfinite(np.sum(slopes**2, axis=1))
        if not slopes[rows].any():
            break
        step, before = solve(residuals[rows], slopes[rows]), misfit(abs(residuals[rows]))
        for length in 0.5 ** np.arange(_HALVINGS):
            residuals, slopes = residuals_at(z + length * step)
            if (after := misfit(abs(residuals[rows]))) < before:
                break
        else:
            break
        z = z + length * step
        # A gain smaller than the misfit's own sampling error is not worth another step.
        if after > before * (1 - 1 / np.sqrt(rows.sum())):
            break
    return z


def _best_of_descents(residuals_at: Residuals, fit: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Whichever has the least mean absolute residual: `fit`, or a descent from one of `starts`.

    A linearised step can throw a curve flat, as with a rate of decay, and it never comes back.
    """
    residuals = residuals_at(fit)[0]
    rows = np.isfinite(residuals)

    def misfit(z: np.ndarray, unit: float = np.mean(abs(residuals[rows]))) -> tuple[float, Any]:
        residuals, slopes = (x[rows] / unit for x in residuals_at(z))
        return np.nan_to_num(abs(residuals).sum(), nan=np.inf), -np.sign(residuals) @ slopes

    ends = (descend(misfit, z, np.diag(coordinate_widths(misfit, z)))[0] for z in starts)
    return min([fit, *ends], key=lambda z: misfit(z)[0])


def robust_fits(
    residuals_at: Residuals, z: np.ndarray, widths: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """Fits from `z` by absolute and by trimmed errors, and the coordinates that the centres read.

    `widths` are the prior's, which share a step among coordinates that could each take it.
    """
    slopes = np.nan_to_num(residuals_at(z)[1])
    is_read = np.count_nonzero(slopes, axis=0) > 0
    if not is_read.any():
        return [], is_read
    fits = [_gauss_newton(residuals_at, z, partial(_least_absolute, widths=widths), np.mean)]
    if is_read.sum() <= _MAX_SUBSET:
        if not np.allclose(np.nan_to_num(residuals_at(z / 2)[1]), slopes, atol=0):
            spread = rng.permuted(np.tile(_CURVE_STARTS, (len(z), 1)), axis=1).T
            fits = [_best_of_descents(residuals_at, fits[0], np.where(is_read, spread, z))]
        trimmed = partial(_least_trimmed, widths=widths, rng=rng)
        fits.append(_gauss_newton(residuals_at, fits[0], trimmed, np.median))
    return fits, is_read
