"""H and J averaged over a pilot posterior, for hierarchies, which have no minimum to go by."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from genbayes._estimation.identification import absorbs_clusters
from genbayes._estimation.problem import Problem, total_losses
from genbayes._estimation.refusals import WAY_OUT, NoEstimate
from genbayes._sampling.engine import Draws
from genbayes._sampling.search.starts import LostInRounding

# H and J are averaged over this many draws, each of which costs a pass over the rows.
_POINTS = 50
# A first rate that is too high for the loss's units to be sampled is cut by this factor.
_RETREAT = 1e-8
# The rate has settled when it changes by under a tenth, which is about its Monte Carlo error. It
# usually takes a few rounds, so one that takes this many is running away.
_SETTLED, _MAX_ROUNDS = 0.1, 30
# Above the first share of J the rows fix the rate well, and below the second hardly at all.
_AMPLE_RESIDUAL, _LEAST_RESIDUAL = 0.5, 1 / 3
_NO_RATE = (
    "No learning rate matches the loss's curvature to its variability: the model can fit its "
    f"rows exactly, as with perfect separation or more parameters than rows. {WAY_OUT}"
)


class Pilot(NamedTuple):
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
        totals = total_losses(target, points, design.counts)
        sensitivity += (totals[1:] - totals[0]).reshape(2, -1).sum(0) / widths**2
        simulate = problem.simulated_gradients(z, np.eye(target.size), rng)
        variability += design.variances(target.row_gradients(z), simulate)
    usable = (variability > 0) & (sensitivity > 0) & np.isfinite(sensitivity)
    return np.divide(variability, sensitivity, out=np.full(target.size, np.nan), where=usable)


def _iterate(problem: Problem, eta: float, rng: np.random.Generator) -> Pilot:
    """The pilot that is reached by sampling at `eta`, matching the rate, and repeating."""
    near, draws = None, None
    for _ in range(_MAX_ROUNDS):
        try:
            draws = problem.engine.sample(
                problem.at(eta), rng, num_samples=200, num_warmup=200, num_chains=2, near=near
            )
        except LostInRounding:
            if draws is not None:
                break
            eta *= _RETREAT
            continue
        ratios = _ratios(problem, draws, rng)
        if np.isnan(ratios).all():
            break
        change = 1 / np.nanmean(ratios) / eta
        if eta and abs(np.log(change)) < _SETTLED:
            return Pilot(eta * change, draws, ratios)
        eta, near = 1 / np.nanmean(ratios), draws.warm_start if 0.1 < change < 10 else None
    raise NoEstimate(_NO_RATE)


def _residual_share(problem: Problem, draws: Draws) -> float:
    """The share of J that remains at the posterior mean.

    The rest comes from the pilot's own spread, so near 0 any high rate would confirm itself.
    """
    counts, gradients = problem.design.counts, problem.target.row_gradients
    at_centre = counts @ gradients(draws.flat.mean(0)) ** 2
    overall = np.mean([counts @ gradients(z) ** 2 for z in evenly_spaced(draws, 10)], axis=0)
    return float(np.mean(at_centre[overall > 0] / overall[overall > 0]))


@np.errstate(divide="ignore")
def pilot(problem: Problem, rng: np.random.Generator, *, roughly: bool = False) -> Pilot:
    """Draws at the rate that matches H to J on average.

    With `roughly`, a rate that the data fix only to its order of magnitude is not refused.
    """
    # A cluster's own effect takes up the sum of its gradients, so any rate would confirm itself.
    if problem.design.within and absorbs_clusters(problem, problem.starts.points[0]):
        problem = replace(problem, design=problem.design.within)
    found = _iterate(problem, 1.0, rng)
    if problem.target.is_likelihood or _residual_share(problem, found.draws) > _AMPLE_RESIDUAL:
        return found
    # For a loss, 1 has no meaning, so where the start matters we climb from the prior instead.
    if not problem.target.has_improper_prior:
        found = _iterate(problem, 0.0, rng)
    if not roughly and _residual_share(problem, found.draws) < _LEAST_RESIDUAL:
        raise NoEstimate(_NO_RATE)
    return found
