"""A posterior whose covariance is the sandwich covariance of the estimate."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import MATRIX_DIMS, NOTABLE_SHARE, Godambe
from genbayes._estimation.identification import RIVAL_SDS, identification_of
from genbayes._estimation.linearised import Linearised, linearised, near_bounds
from genbayes._estimation.pilot import Pilot, minimum_or_pilot, pilot
from genbayes._estimation.problem import Problem
from genbayes._estimation.widening import Widened, doubts, widened
from genbayes._model.target import some_of
from genbayes._model.weighting.adjustments import (
    FREE_ADJUSTMENT_SIZE,
    BoundedAdjustment,
    CurvatureAdjustment,
)
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._sampling.search.modes import find_mode
from genbayes._sampling.search.starts import MAX_MODE_SIZE
from genbayes._sampling.search.whitening import inverse_of, on_spectrum
from genbayes._scoring.settings import check_level

# In standard errors. If the truth is on a bound, one estimate in 160 lies further past it.
_FAR_PAST = 2.5
# So many draws all miss a mode with a twentieth of the mass only once in 27 times.
_REVIEWED_DRAWS = 64
_SOURCES = np.array(["its own", "rows within clusters", "the shared rate"])
_SEVERAL_MODES = (
    "The posterior has several modes that hold mass, and Sandwich describes only the best. "
    "If they differ by more than a relabelling, use eta=gb.InformationMatching(), or constrain "
    "the parameters so that one remains."
)


@dataclass(frozen=True, repr=False)
class Sandwich(Selector):
    """Correct the width of each parameter separately, so that intervals cover.

    The total loss L(θ) becomes η₀ L(θ̂ + A(θ − θ̂)) in unconstrained coordinates, where θ̂ minimises
    L and `fit.eta` is η₀ = d / tr(H⁻¹J). The matrix A gives it the curvature H J⁻¹ H (after
    Chandler and Bate 2007), with J from the jackknife, and widens each direction that few rows or
    clusters inform as a t interval would. The prior is untouched.

    A direction that the rows cannot measure, such as a small group's effect in a hierarchy, gets
    η₀ alone. The printed fit names such parameters. Where L has no useful minimum, a pilot
    posterior gives θ̂ and η₀; and near a bound, a quadratic is added to L in place of the map A.

    Parameters
    ----------
    level
        In small samples, central intervals of this probability are the ones made to cover.

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.Sandwich(), gb.Sandwich(level=0.9)
    (Sandwich(), Sandwich(level=0.9))
    """

    level: float = 0.95

    _calibrates = _may_be_wide = True
    _is_one_rate = False

    def __post_init__(self) -> None:
        check_level(self.level)

    def __repr__(self) -> str:
        return "Sandwich()" if self == Sandwich() else f"Sandwich(level={self.level})"

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        known = identification_of(problem)
        found = minimum_or_pilot(problem, known, rng)
        if isinstance(found, Godambe):
            frame, wide = found.frame, widened(found, self.level)
            if not near_bounds(problem, frame.z, _sds(frame.basis @ wide.axes, wide)).any():
                notices = doubts(found) + (_SEVERAL_MODES,) * known.has_rival_modes
                return _at_minimum(found, wide, notices)
            found = pilot(problem, known, rng, roughly=True)
        return _round_pilot(problem, found, self.level, rng)

    def _review(self, problem: Problem, choice: Choice, z: np.ndarray) -> list[str]:
        # Chains can find a mode of a rough loss that the search has stepped over.
        is_known = _SEVERAL_MODES in choice.notices or "estimate" not in choice.evidence
        if is_known or not problem.target.may_flatten or problem.target.size > MAX_MODE_SIZE:
            return []
        energy = problem.target.objective(problem.at(choice.eta, choice.adjustment))
        best = find_mode(energy, choice.evidence["estimate"].values)
        if best.cov_root is None:
            return []
        starts = z[:: -(-len(z) // _REVIEWED_DRAWS)]
        ends = (find_mode(energy, start) for start in starts if best.distance(start) > RIVAL_SDS)
        has_rival = any(m.cov_root is not None and best.distance(m.z) > RIVAL_SDS for m in ends)
        return [_SEVERAL_MODES] * has_rival

    @staticmethod
    def _remarks(evidence: xr.Dataset) -> list[str]:
        if "width_from" not in evidence:
            return []
        source = evidence["width_from"].to_series()
        within, shared = (list(source.index[source == kind]) for kind in _SOURCES[1:])
        remarks = {
            "One cluster each informs {}, so the rows within it set the width.": within,
            "Only the shared rate sets the width of {}.": shared,
        }
        return [remark.format(some_of(names)) for remark, names in remarks.items() if names]

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return (
            "Sandwich chose η to match the sampling spread of the estimate on average, and then "
            "stretched the loss round its minimum to match it in each direction. The prior is "
            "untouched."
        )

    @staticmethod
    def _chart(eta: float, evidence: xr.Dataset) -> Chart:
        return Chart(
            "The widening of each parameter",
            "adjusted sd ÷ sd at η alone",
            "How much the stretch widened each parameter, the most extreme first. Far from 1, no "
            "single rate would have served.",
            evidence["widening"].to_series(),
            reference=1,
        )


def _sds(basis: np.ndarray, wide: Widened) -> np.ndarray:
    """Each parameter's sd under the widened variance, whose axes are the columns of `basis`."""
    return np.sqrt(np.sum(basis * (basis @ wide.variance), axis=1))


def _sources(basis: np.ndarray, wide: Widened, variances: np.ndarray) -> tuple[str, np.ndarray]:
    """What sets each parameter's width, given its variance at the frame's rate."""
    shares = (basis**2 @ np.c_[wide.is_measured & ~wide.is_within, wide.is_measured]).T / variances
    return "parameter", _SOURCES[np.sum(shares < 1 - NOTABLE_SHARE, axis=0)]


def _affine(
    centre: np.ndarray, inner: np.ndarray, basis: np.ndarray, coordinates: np.ndarray
) -> tuple[CurvatureAdjustment, np.ndarray]:
    """The map that acts as `inner` along the columns of `basis`, and its matrix."""
    factored = CurvatureAdjustment(centre, inner, (basis, coordinates))
    matrix = factored.linear(np.eye(len(centre))).T
    # The product saves a compilation, but loses twice the digits that covariates share.
    is_exact = np.allclose(coordinates @ (matrix @ basis), inner, atol=1e-6)
    is_cheap = len(centre) <= max(FREE_ADJUSTMENT_SIZE, 2 * len(inner))
    return CurvatureAdjustment(centre, matrix) if is_exact and is_cheap else factored, matrix


def _at_minimum(information: Godambe, wide: Widened, notices: tuple[str, ...]) -> Choice:
    frame, evidence = information.frame, information.evidence()
    # At a higher rate the loss is read nearer its minimum, where it is more nearly quadratic.
    eta = information.eta * frame.problem.design.caution
    basis, ratio = frame.basis @ wide.axes, eta / frame.eta
    inner = on_spectrum(lambda values: (ratio * values) ** -0.5, wide.variance)
    adjustment, matrix = _affine(frame.z, inner, basis, inverse_of(basis))
    variances = np.sum(basis**2, axis=1)
    evidence["widening"] = "parameter", _sds(basis, wide) / np.sqrt(variances / ratio)
    evidence["width_from"] = _sources(basis, wide, variances)
    evidence["adjustment"] = MATRIX_DIMS, matrix
    return Choice(eta, evidence, notices, adjustment)


def _beside_bounds(line: Linearised, wide: Widened, plain: Choice) -> Choice:
    """A rate that suits the widest direction, and a quadratic that narrows the others."""
    frame, evidence = line.information.frame, plain.evidence
    basis, coordinates = frame.basis @ wide.axes, wide.axes.T @ line.coordinates
    widest, variances = np.linalg.eigvalsh(wide.variance)[-1], np.sum(basis**2, axis=1)
    estimate, errors = frame.basis @ line.step, _sds(basis, wide)
    assert frame.scale is not None
    # An estimate far past a bound is a long extrapolation, as for a category that is never seen.
    if np.any(frame.scale.beyond(estimate) > _FAR_PAST * errors):
        return replace(plain, eta=plain.eta / max(widest, 1))
    inner = on_spectrum(lambda values: (widest / values) ** 0.5, wide.variance)
    root = on_spectrum(lambda values: abs(1 / values - 1 / widest) ** 0.5, wide.variance)
    evidence["widening"] = "parameter", errors / np.sqrt(variances * widest)
    evidence["width_from"] = _sources(basis, wide, variances)
    matrix = basis @ inner @ coordinates
    bounded = BoundedAdjustment(frame.scale, estimate, root @ coordinates, matrix)
    return replace(plain, eta=plain.eta / widest, adjustment=bounded)


def _round_pilot(problem: Problem, found: Pilot, level: float, rng: np.random.Generator) -> Choice:
    """The pilot's rate, and an adjustment of the directions that the rows measure well."""
    names, eta, draws = problem.target.names, found.eta, found.draws.flat
    evidence = found.evidence(names).assign_coords(other_parameter=names)
    evidence["widening"] = "parameter", np.ones(len(names))
    evidence["width_from"] = "parameter", np.full(len(names), _SOURCES[-1])
    if (line := linearised(problem, found, rng)) is None:
        return Choice(eta, evidence, near=found.draws.warm_start)
    frame, notices = line.information.frame, doubts(line.information)
    wide = widened(line.information, level)
    basis, coordinates = frame.basis @ wide.axes, wide.axes.T @ line.coordinates

    if frame.scale is not None:
        return _beside_bounds(
            line, wide, Choice(eta, evidence, notices, near=found.draws.warm_start)
        )

    evidence["width_from"] = _sources(basis, wide, draws.var(0))
    if not (own := wide.is_measured).any():
        return Choice(eta, evidence, notices, near=found.draws.warm_start)
    inner = on_spectrum(lambda values: values**-0.5, wide.variance[np.ix_(own, own)])
    centre = frame.z + basis[:, own] @ (line.step @ wide.axes)[own]
    adjustment, matrix = _affine(centre, inner, basis[:, own], coordinates[own])
    undone = CurvatureAdjustment(centre, np.linalg.inv(inner), (basis[:, own], coordinates[own]))
    evidence["widening"] = "parameter", undone(draws).std(0) / draws.std(0)
    evidence["adjustment"] = MATRIX_DIMS, matrix
    return Choice(eta, evidence, notices, adjustment, found.draws.warm_start)
