"""H and J averaged over a pilot posterior, for hierarchies, which have no minimum to go by."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._estimation.refusals import WAY_OUT, NoEstimate
from genbayes._sampling.engine import Draws
from genbayes._sampling.search.starts import LostInRounding

_POINTS = 50
# A first rate that is too high for the loss's units to be sampled is cut by this factor.
_RETREAT = 1e-8


@dataclass(frozen=True)
class Pilot:
    """Draws at nearly the rate `eta`, which makes Jⱼⱼ / Hⱼⱼ equal 1 / eta on average."""

    eta: float
    draws: Draws
    ratios: np.ndarray

    def evidence(self, names: list[str]) -> xr.Dataset:
        return xr.Dataset({"variability_ratio": ("parameter", self.ratios)}, {"parameter": names})


def evenly_spaced(draws: Draws, count: int = _POINTS) -> np.ndarray:
    return draws.flat[np.linspace(0, len(draws.flat) - 1, count).astype(int)]


def _ratios(problem: Problem, draws: Draws, rng: np.random.Generator) -> np.ndarray:
    """Jⱼⱼ / Hⱼⱼ, or NaN for a coordinate that no row's loss bends in."""
    target, design, cov_root = problem.target, problem.design, draws.cov_root
    # Each coordinate's width with the others held fixed, which is wide enough to see past kinks.
    widths = cov_root if cov_root.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(cov_root), axis=0)
    steps = np.diag(widths)
    sensitivity, variability = np.zeros((2, target.size))
    for z in evenly_spaced(draws, _POINTS if target.size < 100 else _POINTS // 2):
        points = np.vstack([z, z + steps, z - steps])
        totals = np.concatenate([terms @ design.counts for terms in target.terms(points)])
        sensitivity += (totals[1:] - totals[0]).reshape(2, -1).sum(0) / widths**2
        simulate = problem.simulated_gradients(z, np.eye(target.size), rng)
        variability += design.variances(target.row_gradients(z), simulate)
    usable = (variability > 0) & (sensitivity > 0) & np.isfinite(sensitivity)
    return np.divide(variability, sensitivity, out=np.full(target.size, np.nan), where=usable)


def _iterate(problem: Problem, eta: float, rng: np.random.Generator) -> Pilot:
    near, has_sampled = None, False
    for _ in range(30):
        try:
            draws = problem.engine.sample(
                problem.at(eta), rng, num_samples=200, num_warmup=200, num_chains=2, near=near
            )
        except LostInRounding:
            if has_sampled:
                break
            eta *= _RETREAT
            continue
        has_sampled = True
        ratios = _ratios(problem, draws, rng)
        if np.isnan(ratios).all():
            break
        change = 1 / np.nanmean(ratios) / eta
        if eta and abs(np.log(change)) < 0.1:
            return Pilot(eta * change, draws, ratios)
        eta, near = 1 / np.nanmean(ratios), draws.warm_start if 0.1 < change < 10 else None
    _refuse()


def _refuse() -> NoReturn:
    raise NoEstimate(
        "No learning rate matches the loss's curvature to its variability: the model can fit its "
        f"rows exactly, as with perfect separation or more parameters than rows. {WAY_OUT}"
    )


def _residual_share(problem: Problem, draws: Draws) -> float:
    """How much of J is not the pilot's own spread. Near 0, any high rate confirms itself."""
    counts, gradients = problem.design.counts, problem.target.row_gradients
    at_centre = counts @ gradients(draws.flat.mean(0)) ** 2
    overall = np.mean([counts @ gradients(z) ** 2 for z in evenly_spaced(draws, 10)], axis=0)
    return float(np.mean(at_centre[overall > 0] / overall[overall > 0]))


@np.errstate(divide="ignore")
def pilot(problem: Problem, rng: np.random.Generator, *, roughly: bool = False) -> Pilot:
    """With `roughly`, a rate that the data fix only to its order of magnitude is not refused."""
    found = _iterate(problem, 1.0, rng)
    if problem.target.is_likelihood or _residual_share(problem, found.draws) > 0.5:
        return found
    # For a loss, 1 has no meaning, so where the start matters we climb from the prior instead.
    if not problem.target.has_improper_prior:
        found = _iterate(problem, 0.0, rng)
    if not roughly and _residual_share(problem, found.draws) < 1 / 3:
        _refuse()
    return found
