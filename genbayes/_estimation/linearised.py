"""The sampling spread round a pilot posterior, where the loss's own minimum is of no use.

That is so if the prior identifies some parameters, as in a hierarchy, and if the minimum lies at
infinity or near a bound. One Newton step from the pilot's centre then stands for the estimate.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, orth

from genbayes._estimation.godambe import Godambe, uncorrected
from genbayes._estimation.identification import flat_directions
from genbayes._estimation.jackknife import jackknife
from genbayes._estimation.leverage import Frame, row_hessians
from genbayes._estimation.minimum import least_rise, smooth_curvature
from genbayes._estimation.pilot import Pilot, evenly_spaced
from genbayes._estimation.problem import Minimisation
from genbayes._model.weighting.adjustments import NaturalScale
from genbayes._model.weighting.objective import Objective
from genbayes._sampling.search.whitening import laplace_root, on_spectrum, secant_curvature

# A bound is near within this many standard errors, past which a normal has no mass to speak of.
_NEAR = 4
# This far along a logarithm or a logit, a parameter is on its bound to 13 digits.
_AT_BOUND = 30
# Projections that differ by less than this differ only by rounding.
_SAME = 1e-6
# Two standard errors from its minimum a quadratic rises by 2 nats. Under this many, it is flat.
_FLAT_RISE = 0.2
# The gradients are compared at up to this many draws, and at fewer past this many entries in all.
_DRAWS, _ENTRIES = 10, 10_000_000


class Linearised(NamedTuple):
    """`coordinates` turns a step in z into one in the frame, where the estimate lies at `step`."""

    information: Godambe
    coordinates: np.ndarray
    step: np.ndarray


@np.errstate(all="ignore")
def near_bounds(problem: Minimisation, z: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The number of bounds of each coordinate that the loss lets reach a near one, or else 0.

    A scale's loss grows without end towards 0, so its logarithm is the better coordinate.
    """
    loss = problem.target.objective(problem.at(1), prior=0)
    sizes = [(x.num_bounds, x.span.stop - x.start) for x in problem.target.latents]
    bounds = np.repeat(*np.transpose(sizes))
    bounds[_NEAR * errors < 1] = 0
    for j in np.flatnonzero(bounds):
        step = _AT_BOUND * (np.arange(len(z)) == j) * (1 if bounds[j] == 2 and z[j] > 0 else -1)
        here, far, further = (loss(z + times * step)[0] for times in (-1 / _AT_BOUND, 1, 2))
        bounds[j] *= abs(further - far) < _SAME * abs(far - here)
    return bounds


def _centre(energy: Objective, found: Pilot) -> np.ndarray:
    """The mean of the draws, or a typical one if the mean lies in a gap between them."""
    mean, energies = found.draws.flat.mean(0), found.draws.energy
    typical = np.argsort(energies)[len(energies) // 2]
    return mean if energy(mean)[0] <= energies.max() else found.draws.flat[typical]


def _nuisance(problem: Minimisation, draws: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Orthonormal columns, in units of `sd`, that span every direction which is flat somewhere.

    Where those turn from draw to draw, as for a scale times standardised effects, no affine map
    can follow them, so all the coordinates that they move are included.
    """
    spans = []
    for z in draws[[0, -1]]:
        flat, scales = flat_directions(problem, z)
        if not len(flat):
            return flat.T
        spans.append(np.linalg.qr((flat / scales / sd).T)[0])
    turns = np.linalg.norm(spans[0] @ spans[0].T - spans[1] @ spans[1].T, axis=1) > _SAME
    return orth(np.c_[spans[0], np.eye(len(sd))[:, turns]], _SAME)


def _directions(
    energy: Objective, z: np.ndarray, draws: np.ndarray, nuisance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The linear functions of z that the rows identify, and a step for each, about one sd long.

    The steps carry the nuisance along as the posterior does, so that a group's effect makes up for
    a change of slope.
    """
    sd, count = draws.std(0), nuisance.shape[1]
    across = null_space(nuisance.T)
    coordinates = across.T / sd
    steps = sd[:, None] * across * (draws @ coordinates.T).std(0)
    if count:
        flat = sd[:, None] * nuisance
        curvature = np.nan_to_num(secant_curvature(energy, z, np.c_[flat, steps] / 2)) * 4
        inverse = on_spectrum(
            lambda v: 1 / np.maximum(abs(v), 1 / count), curvature[:count, :count]
        )
        steps = steps - flat @ inverse @ curvature[:count, count:]
    steps = laplace_root(energy, z, steps)[0]
    return np.linalg.solve(coordinates @ steps, coordinates), steps


def _unshrinking(frame: Frame, coordinates: np.ndarray, found: Pilot) -> float:
    """How much more the gradients vary over draws of the nuisance than at its fitted centre."""
    count = int(np.clip(_ENTRIES / frame.gradients.size, 2, _DRAWS))
    design, offsets = frame.problem.design, evenly_spaced(found.draws, count) - frame.z
    points = frame.z + np.vstack([0 * frame.z, offsets - offsets @ coordinates.T @ frame.basis.T])
    sums = (design.contributions(replace(frame, z=z).gradients) for z in points)
    sizes = [np.sum(repeats @ u**2) for u, repeats in sums]
    return max(float(np.mean(sizes[1:]) / sizes[0]), 1.0)


def linearised(problem: Minimisation, found: Pilot, rng: np.random.Generator) -> Linearised | None:
    """The jackknife of whatever the rows identify without the prior, if anything."""
    draws, posterior = found.draws.flat, problem.at(found.eta)
    energy, loss = (problem.target.objective(posterior, prior=prior) for prior in (1, 0))
    z, sd = _centre(energy, found), draws.std(0)
    nuisance = _nuisance(problem, draws, sd) if sd.all() else np.eye(len(z))
    if nuisance.shape[1] == len(z):
        return None
    coordinates, steps = _directions(energy, z, draws, nuisance)
    # The pilot's one rate may be too high for a parameter, so its errors are taken generously.
    # In a hierarchy the rate must stay as it is, which leaves no room for a quadratic.
    bounds = np.zeros(len(z)) if nuisance.size else near_bounds(problem, z, 2 * sd)
    scale = NaturalScale(z, bounds) if bounds.any() else None
    is_smooth = smooth_curvature(loss, z, steps) is not None
    frame = Frame(problem, found.eta, z, steps, is_smooth, False, scale=scale)

    rows = row_hessians(frame)
    rows = rows if is_smooth else rows.absolute()
    values, vectors = np.linalg.eigh(rows.total())
    basis = vectors[:, values > 0] / np.sqrt(values[values > 0])
    step = -problem.design.counts @ frame.gradients @ basis
    if scale is None:
        axes = zip((steps @ basis).T, step, strict=True)
        kept = [not least_rise(loss, z + far * axis, 2 * axis) < _FLAT_RISE for axis, far in axes]
        basis, step = basis[:, kept], step[kept]
    if not basis.size or (scale is not None and len(step) < len(z)):
        return None
    rows, frame = rows.along(basis), replace(frame, basis=steps @ basis)
    coordinates = np.linalg.pinv(basis) @ coordinates
    u = frame.gradients + rows.times(rows.values, np.broadcast_to(step, frame.gradients.shape))
    u *= np.sqrt(_unshrinking(frame, coordinates, found)) if nuisance.size else 1
    is_simulated = problem.design.is_simulated
    spread = uncorrected(frame, u, "stata", rng) if is_simulated else jackknife(frame, rows, u, 1)
    return Linearised(Godambe(frame, spread), coordinates, step) if spread.levels else None
