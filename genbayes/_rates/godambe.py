"""The minimum-score estimate, with the sensitivity H and the variability J of its gradient."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import xarray as xr

from genbayes._model.dependence import Design
from genbayes._model.target import Objective
from genbayes._rates.problem import Problem
from genbayes._sampling.modes import Mode, minimise
from genbayes._sampling.sampler import MAX_MODE_SIZE
from genbayes._sampling.whitening import laplace_scale, on_spectrum, secant_curvature, symmetric

MAX_PARAMETERS = 2_000
MAX_GRADIENTS = 200_000_000
_FEW_ROWS = 30
# In standard errors. A narrower cloud crosses too few kinks; a wider one blurs the curvature.
_CLOUD_WIDTH = 1.5
_NO_VARIABILITY = 1e-9
_WAY_OUT = "The prior still gives a posterior: fix eta, or choose it with gb.SafeBayes(grid=[...])."


class NoEstimate(ValueError):
    """The loss has no isolated minimum with a sampling distribution."""


@dataclass(frozen=True)
class Structure:
    """Which coordinates the data identify one by one, without help from the prior."""

    start: Mode
    is_entangled: np.ndarray
    is_sparse: np.ndarray

    @property
    def is_regular(self) -> bool:
        return not (self.is_entangled | self.is_sparse).any()


@dataclass(frozen=True)
class Godambe:
    """`root` is a matrix L with L Lᵀ = H⁻¹, and `whitened` is Lᵀ J L, which has no units."""

    z: np.ndarray
    root: np.ndarray
    whitened: np.ndarray
    gradients: np.ndarray

    @property
    def eta(self) -> float:
        """d / tr(H⁻¹J), the rate at which the posterior has the right width on average."""
        return len(self.z) / float(np.trace(self.whitened))

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ self.whitened @ self.root.T

    def evidence(self, names: list[str]) -> xr.Dataset:
        inverse, square = np.linalg.inv(self.root), ("parameter", "other_parameter")
        variables = {
            "estimate": ("parameter", self.z),
            "std_error": ("parameter", np.sqrt(np.diag(self.covariance))),
            "sensitivity": (square, inverse.T @ inverse),
            "variability": (square, inverse.T @ self.whitened @ inverse),
        }
        return xr.Dataset(variables, coords=dict.fromkeys(square, names))


def _entangled(u: np.ndarray) -> np.ndarray:
    """The columns that lie in the span of the others."""
    norms = np.linalg.norm(u, axis=0)
    triangle = np.linalg.qr(u / np.where(norms > 0, norms, 1), mode="r")
    _, singular, directions = np.linalg.svd(triangle)
    null = directions[np.sum(singular > 1e-10) :]
    return np.linalg.norm(null, axis=0) > 1e-6


def structure_of(problem: Problem) -> Structure:
    target, counts = problem.target, problem.design.counts
    if target.size > MAX_PARAMETERS or target.size * target.num_rows > MAX_GRADIENTS:
        raise ValueError(
            f"Calibration holds a gradient for each of {target.num_rows:,} rows and "
            f"{target.size:,} parameters, past the limits of {MAX_PARAMETERS:,} parameters and "
            f"{MAX_GRADIENTS:,} entries. {_WAY_OUT}"
        )
    problem.require_separate_rows("calibration")
    if problem.design.num_units < 2:
        refuse_few_units(problem, target.size)
    start = Mode(problem.sampler.starts[0], np.inf, None)
    if target.size <= MAX_MODE_SIZE:
        start = problem.sampler.find_modes(problem.at(1))[0]
    # A gradient can vanish by chance or by underflow at one point, but hardly at both.
    touches, entangled = [], []
    for z in (problem.sampler.starts[0], start.z):
        u = np.nan_to_num(target.row_gradients(z), posinf=1, neginf=-1)[counts > 0]
        touches.append(counts[counts > 0] @ (u != 0))
        entangled.append(_entangled(u / np.maximum(abs(u).max(1, keepdims=True), 1e-300)))
    is_sparse = np.maximum(*touches) < min(_FEW_ROWS, problem.design.num_rows / 4)
    return Structure(start, min(entangled, key=np.sum), is_sparse)


def _refuse_degenerate(problem: Problem, coordinates: np.ndarray) -> NoReturn:
    raise NoEstimate(
        f"The loss has no finite minimum with a standard error in "
        f"{problem.target.sites_of(coordinates)}: the estimate is on a boundary or at infinity, "
        "as under perfect separation, a zero variance or a loss unbounded below, or it fits its "
        f"rows exactly. {_WAY_OUT}"
    )


def _minimum(problem: Problem, start: Mode) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """A rate at which the loss is about one nat wide per standard error, with z, L and u there."""
    target, size = problem.target, problem.target.size
    eta, z = 1.0, start.z
    scale = np.eye(size) / 10 if start.scale is None else start.scale
    for _ in range(12):
        loss = target.objective(problem.at(eta), prior=0)
        z, value = minimise(loss, z, scale, tolerance=1e-15, max_steps=300 + 60 * size)
        scale, is_curved = laplace_scale(loss, z, scale)
        u = target.row_gradients(z)
        ratio = size / np.sum(problem.design.counts @ (eta * u @ scale) ** 2)
        if not np.isfinite(ratio) or np.any(np.linalg.norm(scale, axis=1) < 1e-13 * abs(z)):
            break
        if is_curved and 0.5 < ratio < 2:
            z, lower = minimise(loss, z, scale, tolerance=1e-15, max_steps=300 + 60 * size)
            if value - lower < 1e-3:
                return eta, z, scale, target.row_gradients(z)
        eta, scale = eta * ratio, scale / np.sqrt(ratio)
    _refuse_degenerate(problem, np.ones(size, bool))


def _smooth_curvature(loss: Objective, z: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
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


def godambe(problem: Problem, structure: Structure, rng: np.random.Generator) -> Godambe:
    """The local minimum of the loss below the posterior's mode, and its H and J."""
    target, design, size = problem.target, problem.design, problem.target.size
    if structure.is_entangled.any():
        raise NoEstimate(
            f"Without the prior, the data do not identify {target.sites_of(structure.is_entangled)}"
            ", so H is singular: they are hyperparameters, collinear with others, or more than "
            "the rows. Remove what is redundant, or use gb.fit(..., eta=gb.Sandwich()), which "
            "keeps the prior."
        )
    with np.errstate(all="ignore"):
        eta, z, scale, u = _minimum(problem, structure.start)
    loss = target.objective(problem.at(eta), prior=0)
    # In the basis `scale`, eta times the loss has a curvature near the identity.
    simulate = problem.simulated_gradients(z, scale, rng)
    _require_variability(
        problem, eta**2 * Design(design.counts).variability(u @ scale, simulate), scale
    )
    spread = design.correction(size) * design.variability(u @ scale, simulate)

    curvature = _smooth_curvature(loss, z, scale)
    if curvature is None:
        # A kinked loss is measured at the width that the calibrated posterior will have.
        curvature = np.eye(size)
        for _ in range(3):
            whitening = on_spectrum(lambda v: v**-0.5, curvature)
            width = eta * np.sqrt(np.trace(whitening @ spread @ whitening) / size)
            inner = _regressed_curvature(loss, z, width * scale @ whitening) / width**2
            if not (np.isfinite(inner).all() and np.linalg.eigvalsh(inner)[0] > 0):
                _refuse_degenerate(problem, np.ones(size, bool))
            root = np.linalg.inv(whitening)
            curvature = root @ inner @ root
    whitening = np.sqrt(eta) * on_spectrum(lambda v: v**-0.5, curvature)
    return Godambe(z, scale @ whitening, symmetric(whitening @ spread @ whitening), u)


def _require_variability(problem: Problem, whitened: np.ndarray, scale: np.ndarray) -> None:
    values, vectors = np.linalg.eigh(whitened)
    if values[0] < _NO_VARIABILITY:
        share = abs(scale @ vectors[:, 0]) / np.linalg.norm(scale, axis=1)
        _refuse_degenerate(problem, share > share.max() / 2)


def refuse_few_units(problem: Problem, size: int) -> NoReturn:
    design = problem.design
    way_out = (
        "Use fewer parameters, or one rate for all: gb.fit(..., eta=gb.InformationMatching())."
    )
    raise ValueError(
        f"J is singular: {design.num_units:,} independent {design.unit} cannot measure the "
        f"sampling spread of {size} parameters. That needs more {design.unit} than parameters, "
        f"and no parameter that belongs to one alone. "
        f"{way_out if design.num_units > 1 else _WAY_OUT}"
    )


def require_full_rank(problem: Problem, whitened: np.ndarray) -> None:
    """Refuse a J that claims no sampling error at all in some direction."""
    values = np.linalg.eigvalsh(whitened)
    if values[0] < _NO_VARIABILITY * values[-1] or problem.design.num_units <= len(values):
        refuse_few_units(problem, len(values))
