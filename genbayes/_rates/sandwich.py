"""A posterior whose covariance is the sandwich covariance of the estimate."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import MATRIX_DIMS, godambe, require_full_rank
from genbayes._estimation.identification import Identification, identification_of
from genbayes._estimation.pilot import evenly_spaced, pilot
from genbayes._estimation.problem import Problem
from genbayes._model.target import FREE_ADJUSTMENT_SIZE, CurvatureAdjustment
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._sampling.search.whitening import inverse_of, on_spectrum, secant_curvature

_SEVERAL_MODES = (
    "The posterior has several modes that hold mass, and Sandwich describes only the best. "
    "If they differ by more than a relabelling, use eta=gb.InformationMatching(), or constrain "
    "the parameters so that one remains."
)


@dataclass(frozen=True)
class Sandwich(Selector):
    """Correct the width of each parameter separately, so that intervals cover.

    The total loss L(θ) becomes η₀ L(θ̂ + A(θ − θ̂)) in unconstrained coordinates, where θ̂ minimises
    L, η₀ = d / tr(H⁻¹J) and A = (J⁻¹H / η₀)^½. Its curvature is then the Godambe information
    H J⁻¹ H (after Chandler and Bate 2007). The prior is untouched, and `fit.eta` is η₀.

    In a hierarchy, H and J are averaged over pilot draws, and A acts only on the parameters that
    at least 30 rows, or a quarter of them, identify without the prior. The others get η₀ alone.

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.Sandwich()
    Sandwich()
    """

    _width_advice = (
        "Sandwich could not mend this; eta=gb.Coverage() does not assume a normal shape."
    )
    _is_one_rate = False

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        identification = identification_of(problem)
        if not identification.is_regular:
            return _for_hierarchy(problem, identification, rng)
        information = godambe(problem, identification, rng)
        require_full_rank(problem, information.whitened)
        eta, root = information.eta, information.cov_root
        inner = on_spectrum(lambda values: (eta * values) ** -0.5, information.whitened)
        inverse = inverse_of(root)
        matrix = root @ inner @ inverse
        evidence = information.evidence(problem.target.names)
        evidence["widening"] = evidence["std_error"] * np.sqrt(eta) / np.linalg.norm(root, axis=1)
        evidence["adjustment"] = (MATRIX_DIMS, matrix)
        notices = (_SEVERAL_MODES,) * identification.has_rival_modes
        adjustment = CurvatureAdjustment(information.z, matrix)
        # The product saves a compilation, but loses twice the digits that covariates share.
        if not np.allclose(inverse @ (matrix @ root), inner, atol=1e-6):
            adjustment = CurvatureAdjustment(information.z, inner, basis=(root, inverse))
        return Choice(eta, evidence, notices, adjustment)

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


def _for_hierarchy(problem: Problem, known: Identification, rng: np.random.Generator) -> Choice:
    """The pilot's rate, and a curvature adjustment of the parameters that are well measured.

    The adjustment is centred on the pilot's mean, and takes their covariance from Σ to Σ + Σ(η₀²J −
    η₀H)Σ.
    """
    target, design, found = problem.target, problem.design, pilot(problem, rng)
    eta, evidence = found.eta, found.evidence(target.names)
    block, notices = known.is_well_measured, []
    if not known.is_unidentified.any():
        names = [name for name, measured in zip(target.names, block, strict=True) if not measured]
        notices.append(
            f"Too few rows inform {', '.join(names[:3])}{', ...' * (len(names) > 3)} to measure "
            "their spread, so Sandwich has given them only the shared rate. Their intervals are "
            "right if those rows are as noisy as the rest; otherwise pool the rare levels."
        )
    if not block.any():
        evidence["widening"] = ("parameter", np.ones(target.size))
        return Choice(eta, evidence, tuple(notices), near=found.draws.warm_start)

    draws = problem.engine.sample(
        problem.at(eta), rng, num_samples=500, num_chains=4, near=found.draws.warm_start
    )
    covariance = np.atleast_2d(np.cov(draws.flat.T))
    root = np.linalg.cholesky(covariance[np.ix_(block, block)])
    # In this basis the block's Σ is the identity.
    basis = np.linalg.solve(root, covariance[block]).T
    loss = target.objective(problem.at(eta), prior=0)
    points = evenly_spaced(draws)
    sensitivity = np.mean([secant_curvature(loss, z, basis) for z in points], axis=0)
    simulate = problem.simulated_gradients(points[0], basis, rng)
    spreads = [design.variability(target.row_gradients(z) @ basis, simulate) for z in points]
    variability = eta**2 * np.mean(spreads, axis=0)
    require_full_rank(problem, variability)
    # The prior's share, I − η₀H, is a small difference of noisy terms, and is never negative.
    least = np.linalg.eigvalsh(variability)[0]
    wanted = np.eye(len(root)) + variability - sensitivity
    inner = on_spectrum(lambda values: np.maximum(values, least) ** -0.5, wanted)

    on_block = root @ inner @ np.linalg.inv(root)
    adjustment = CurvatureAdjustment(draws.flat.mean(0), on_block, np.eye(target.size)[block])
    matrix = adjustment.linear(np.eye(target.size)).T
    if target.size <= max(FREE_ADJUSTMENT_SIZE, 2 * block.sum()):
        adjustment = CurvatureAdjustment(adjustment.centre, matrix)
    widened = np.linalg.solve(matrix, np.linalg.solve(matrix, covariance).T)
    evidence["widening"] = ("parameter", np.sqrt(np.diag(widened) / np.diag(covariance)))
    evidence["adjustment"] = (MATRIX_DIMS, matrix)
    evidence = evidence.assign_coords(other_parameter=target.names)
    return Choice(eta, evidence, tuple(notices), adjustment, draws.warm_start)
