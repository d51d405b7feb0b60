"""H and J averaged over a pilot posterior, for a loss that has no minimum to go by."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import Godambe, godambe
from genbayes._estimation.identification import Identification, absorbs_clusters
from genbayes._estimation.minimum import rate_of_typical_row
from genbayes._estimation.problem import Problem, total_losses
from genbayes._estimation.refusals import WAY_OUT, NoEstimate, NoMinimum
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
# A coordinate with less than this share of the usual variability counts for less, because its rows
# may all agree by chance, as for a category that is never seen.
_LOW_RATIO = 0.25
# A rate is tested by how firmly the rows pull back one that is this many times higher.
_OVERSHOOT = 3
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


def _matched(
    problem: Problem, eta: float, draws: Draws, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """The rate that matches H to J over these draws, and each Jⱼⱼ / Hⱼⱼ that it averages.

    A coordinate counts by the loss's share of its precision, since one that the prior rules says
    little about the rate. One in which no row's loss bends has the ratio NaN.
    """
    target, design, cov_root = problem.target, problem.design, draws.cov_root
    # Each coordinate's width with the others held fixed, which is wide enough to see past kinks.
    widths = cov_root if cov_root.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(cov_root), axis=0)
    steps = np.diag(widths / 2)
    sensitivity, variability = np.zeros((2, target.size))
    for z in (chosen := evenly_spaced(draws, _POINTS if target.size < 100 else _POINTS // 2)):
        points = np.vstack([z, z + steps, z - steps])
        totals = total_losses(target, points, design.counts)
        sensitivity += (totals[1:] - totals[0]).reshape(2, -1).sum(0) / np.diag(steps) ** 2
        simulate = problem.simulated_gradients(z, np.eye(target.size), rng)
        variability += design.variances(target.row_gradients(z), simulate)
    usable = (variability > 0) & (sensitivity > 0) & np.isfinite(sensitivity)
    ratios = np.divide(variability, sensitivity, out=np.full(target.size, np.nan), where=usable)
    shares = (sensitivity * widths**2 / len(chosen))[usable]
    if eta:
        shares = np.minimum(eta * shares * np.minimum(eta * ratios[usable] / _LOW_RATIO, 1), 1)
    return np.sum(shares) / np.sum(shares * ratios[usable]), ratios


def _sample(problem: Problem, eta: float, rng: np.random.Generator, near: Any) -> Draws:
    steps, weighting = 200 if near is None else 100, problem.at(eta)
    return problem.engine.sample(
        weighting, rng, num_samples=200, num_warmup=steps, num_chains=2, near=near
    )


def _iterate(problem: Problem, eta: float, rng: np.random.Generator) -> Pilot:
    """The pilot that is reached by sampling at `eta`, matching the rate, and repeating."""
    near, draws = None, None
    for _ in range(_MAX_ROUNDS):
        try:
            draws = _sample(problem, eta, rng, near)
        except LostInRounding:
            if draws is not None:
                break
            eta *= _RETREAT
            continue
        matched, ratios = _matched(problem, eta, draws, rng)
        if not 0 < matched < np.inf:
            break
        if abs(np.log(change := matched / eta)) < _SETTLED:
            return Pilot(matched, draws, ratios)
        eta, near = matched, draws.warm_start if 0.1 < change < 10 else None
    raise NoEstimate(_NO_RATE)


def _is_firm(problem: Problem, found: Pilot, rng: np.random.Generator) -> bool:
    """Whether enough of J comes from the residuals to fix the rate.

    The rest comes from the pilot's own spread, so with too little any high rate confirms itself.
    The share at the posterior mean usually settles it, and a run at a higher rate always does.
    """
    counts, gradients, draws = problem.design.counts, problem.target.row_gradients, found.draws
    at_centre = counts @ gradients(draws.flat.mean(0)) ** 2
    overall = np.mean([counts @ gradients(z) ** 2 for z in evenly_spaced(draws, 10)], axis=0)
    if np.median(at_centre[overall > 0] / overall[overall > 0]) > _AMPLE_RESIDUAL:
        return True
    higher = _OVERSHOOT * found.eta
    matched = _matched(problem, higher, _sample(problem, higher, rng, draws.warm_start), rng)[0]
    return bool((higher / matched - 1) / (_OVERSHOOT - 1) > _LEAST_RESIDUAL)


@np.errstate(all="ignore")
def pilot(
    problem: Problem, known: Identification, rng: np.random.Generator, *, roughly: bool = False
) -> Pilot:
    """Draws at the rate that matches H to J on average.

    With `roughly`, a rate that the data fix only to its order of magnitude is not refused.
    """
    # A cluster's own effect takes up the sum of its gradients, so any rate would confirm itself.
    if problem.design.within and absorbs_clusters(problem, problem.starts.points[0]):
        problem = replace(problem, design=problem.design.within)
    # For a loss, 1 has no meaning, and too high a rate is slow to sample. Too low a one may lose
    # the mode of a loss that goes flat.
    target = problem.target
    is_plain_loss = target.kind == "loss" and not target.may_flatten
    first = rate_of_typical_row(problem, problem.starts.points[0]) / 2 if is_plain_loss else 1.0
    found = _iterate(problem, first, rng)
    # A likelihood with a latent variable for each row fits them all, and rightly stays near 1.
    if (target.is_likelihood and known.is_unidentified.any()) or _is_firm(problem, found, rng):
        return found
    # Where the start matters, we climb from the prior instead.
    if not target.has_improper_prior:
        found = _iterate(problem, 0.0, rng)
    if not (roughly or _is_firm(problem, found, rng)):
        raise NoEstimate(_NO_RATE)
    return found


def minimum_or_pilot(
    problem: Problem, known: Identification, rng: np.random.Generator, *, roughly: bool = False
) -> Godambe | Pilot:
    """H and J at the loss's own minimum if it has one, and otherwise over pilot draws."""
    if known.is_unidentified.any():
        return pilot(problem, known, rng, roughly=roughly)
    try:
        return godambe(problem, known, rng)
    except NoMinimum as refusal:
        try:
            return pilot(problem, known, rng, roughly=roughly)
        except ValueError:
            raise refusal from None
