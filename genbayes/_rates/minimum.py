"""The minimum of the total loss, and its curvature there, whether it is smooth or kinked."""

from functools import partial
from typing import NamedTuple

import numpy as np

from genbayes._model.target import Objective
from genbayes._rates.problem import Problem
from genbayes._rates.refusals import refuse_degenerate, refuse_ties
from genbayes._sampling.modes import Mode, minimise
from genbayes._sampling.whitening import laplace_scale, on_spectrum, secant_curvature, symmetric

# In standard errors. A narrower cloud crosses too few kinks; a wider one blurs the curvature.
_CLOUD_WIDTH = 1.25


class Minimum(NamedTuple):
    """At the rate `eta`, the loss rises by about half a nat along each column of `scale`.

    Where many rows are tied on one kink, `scale` instead reaches past them to the next values.
    """

    eta: float
    z: np.ndarray
    scale: np.ndarray
    is_tied: bool = False


def _kinks_crossed(problem: Problem, z: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each step, how many rows' losses bend between z − step and z + step."""
    counts, size = problem.design.counts, len(steps)
    points = np.vstack([z, np.stack([z + steps, z - steps], 1).reshape(2 * size, -1)])
    rows = (terms for batch in problem.target.terms(points) for terms in batch)
    middle, crossed = next(rows), []
    for after, before in zip(rows, rows, strict=True):
        change = counts @ np.nan_to_num(abs(after - middle) + abs(before - middle)) / counts.sum()
        crossed.append(counts @ (abs(after + before - 2 * middle) > 0.01 * change))
    return np.array(crossed)


def _past_ties(problem: Problem, z: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """A scale that crosses as many other kinks as there are rows tied at `z`, if this one does not.

    With a rounded response, the tied rows alone would make the loss look infinitely curved.
    """
    tied = _kinks_crossed(problem, z, 1e-6 * scale.T)
    # Any minimum of a kinked loss has as many rows on a kink as there are parameters.
    tied = np.where(tied > 2 * len(z) + 1, tied, 0)
    if not tied.any() or np.any(
        _kinks_crossed(problem, z, 1e-4 * scale.T) > 2 * tied + 2 * len(z) + 1
    ):
        return None
    wide = scale
    for _ in range(120):
        is_short = _kinks_crossed(problem, z, wide.T) < 2 * tied
        if not is_short.any():
            return None if wide is scale else wide
        wide = wide * np.where(is_short, np.sqrt(2), 1)
    refuse_ties(problem, tied.max() / problem.design.num_rows)


@np.errstate(all="ignore")
def find_minimum(problem: Problem, start: Mode) -> Minimum:
    """The local minimum below `start`, whatever the units of the loss and of the parameters."""
    target, size = problem.target, problem.target.size
    descend = partial(minimise, tolerance=1e-15, max_steps=300 + 60 * size)
    eta, z = 1.0, start.z
    scale = np.eye(size) / 10 if start.scale is None else start.scale
    for _ in range(12):
        loss = target.objective(problem.at(eta), prior=0)
        z, value = descend(loss, z, scale)
        scale, is_curved = laplace_scale(loss, z, scale)
        z, lower = descend(loss, z, scale)
        ratio = size / np.sum(problem.design.counts @ (eta * target.row_gradients(z) @ scale) ** 2)
        if not np.isfinite(ratio) or np.any(np.linalg.norm(scale, axis=1) < 1e-13 * abs(z)):
            break
        if is_curved and value - lower < 1e-3 and ratio > 0.5:
            is_smooth = smooth_curvature(loss, z, scale) is not None
            if not is_smooth and (wide := _past_ties(problem, z, scale)) is not None:
                return Minimum(eta, z, wide / 2, is_tied=True)
            if ratio < 2:
                return Minimum(eta, z, scale)
        eta, scale = eta * ratio, scale / np.sqrt(ratio)
    refuse_degenerate(problem, np.ones(size, bool))


def smooth_curvature(loss: Objective, z: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """Lᵀ H L, unless it depends on the step that measures it, as at a kink."""
    fine, coarse = (secant_curvature(loss, z, step * scale) / step**2 for step in (1e-3, 1e-2))
    is_smooth = abs(fine - coarse).max() < 0.05 and np.linalg.eigvalsh(fine)[0] > 1e-3
    return fine if is_smooth else None


def _regressed_curvature(loss: Objective, z: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Lᵀ H L for a kinked loss: the regression of its gradient on a normal cloud round `z`."""
    # The cloud is a quadrature rule, and the same on every call.
    cloud = np.random.default_rng(0).normal(size=(24 + 8 * len(z), len(z)))
    cloud = _CLOUD_WIDTH * cloud @ on_spectrum(lambda v: v**-0.5, cloud.T @ cloud / len(cloud))
    change = np.array([loss(z + step)[1] - loss(z - step)[1] for step in cloud @ scale.T])
    return symmetric(np.linalg.lstsq(cloud, change @ scale / 2)[0])


def curvature_at(problem: Problem, minimum: Minimum, spread: np.ndarray) -> np.ndarray:
    """Lᵀ (eta · H) L, where L is the minimum's scale and `spread` is Lᵀ J L."""
    eta, z, scale, is_tied = minimum
    loss = problem.target.objective(problem.at(eta), prior=0)
    if (curvature := smooth_curvature(loss, z, scale)) is not None:
        return curvature
    # A kinked loss is measured at the width that the calibrated posterior will have.
    curvature = np.eye(len(z))
    for _ in range(1 if is_tied else 3):
        whitening = on_spectrum(lambda v: v**-0.5, curvature)
        width = 1 if is_tied else eta * np.sqrt(np.trace(whitening @ spread @ whitening) / len(z))
        inner = _regressed_curvature(loss, z, width * scale @ whitening) / width**2
        if not (np.isfinite(inner).all() and np.linalg.eigvalsh(inner)[0] > 0):
            refuse_degenerate(problem, np.ones(len(z), bool))
        root = np.linalg.inv(whitening)
        curvature = root @ inner @ root
    return curvature
