"""The loss of each fold under the posterior that has not seen it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from genbayes._model.dependence import Folds
from genbayes._model.target import Tempering
from genbayes._rates.reach import check_refits, has_private_latents
from genbayes._results.record import Handle
from genbayes._sampling.keys import new_seed
from genbayes._sampling.reweighting import pareto_smooth

_BLOCK_ENTRIES = 20_000_000
_ALWAYS_SMOOTHED = 2_000
# Log weights that vary less than this are so even that smoothing them changes nothing.
_EVEN_SPREAD = 0.1
_REFIT_DRAWS = 2_000


class HeldOut(NamedTuple):
    losses: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray


def _batches(handle: Handle, folds: Folds) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Log weights and untempered losses, shaped (draw, fold), a batch of draws at a time."""
    target, z = handle.problem.target, handle.draws.flat
    is_same = handle.tempering.warp is None and not target.is_scaled
    terms = target.terms(handle.influence_points(z))
    pairs = ((t, t) for t in terms) if is_same else zip(terms, target.losses(z), strict=True)
    for dropped, scored in pairs:
        yield handle.eta * (folds.dropped @ dropped.T).T, (folds.scored @ scored.T).T


def _average(log_weights: np.ndarray, losses: np.ndarray, is_likelihood: bool) -> float:
    if is_likelihood:
        return -logsumexp(log_weights - losses)
    return np.exp(log_weights) @ losses


@np.errstate(all="ignore")
def _unsmoothed(handle: Handle, folds: Folds) -> tuple[np.ndarray, np.ndarray]:
    """Plain importance sampling in one pass, and the spread of each fold's log weights."""
    is_likelihood = handle.problem.target.is_likelihood
    sums, first = np.zeros((4, len(folds.repeats))), None
    for log_weights, losses in _batches(handle, folds):
        first = first or (log_weights[0], losses[0])
        shifted, excess = log_weights - first[0], losses - first[1]
        weights = np.exp(shifted)
        values = weights * (np.exp(-excess) if is_likelihood else excess)
        for total, part in zip(sums, (weights, values, shifted, shifted**2), strict=True):
            total += part.sum(0)
    weight, value, mean, square = sums / len(handle.draws.flat)
    excess = -np.log(value / weight) if is_likelihood else value / weight
    return first[1] + excess, np.sqrt(np.maximum(square - mean**2, 0))  # type: ignore[index]


def _refit(
    handle: Handle,
    reference: np.ndarray | None,
    task: tuple[sparse.csr_array, sparse.csr_array, int],
) -> float:
    (dropped, scored, seed), problem, warp = task, handle.problem, handle.tempering.warp
    weights = handle.eta * np.maximum(problem.design.counts - dropped.toarray()[0], 0)
    near = handle.draws.ensemble._replace(mode=None)
    sample = partial(
        problem.sampler.sample, rng=np.random.default_rng(seed), num_samples=_REFIT_DRAWS, near=near
    )
    if warp is not None:
        # The warp's centre was fitted to the fold too, and moves as the plain posterior does.
        warp = warp._replace(
            centre=warp.centre + sample(Tempering(weights)).flat.mean(0) - reference
        )
    z = sample(Tempering(weights, warp)).flat
    losses = np.concatenate([(scored @ rows.T)[0] for rows in problem.target.losses(z)])
    return _average(np.full(len(z), -np.log(len(z))), losses, problem.target.is_likelihood)


def held_out_losses(handle: Handle, folds: Folds, rng: np.random.Generator) -> HeldOut:
    """Pareto-smoothed importance sampling, with a refit for each fold where it fails."""
    problem, z = handle.problem, handle.draws.flat
    is_private = has_private_latents(problem, folds.dropped, z[0]) & (folds.repeats == 1)
    check_refits(problem, is_private.sum(), "loo")
    losses, spread = _unsmoothed(handle, folds)
    pareto_k = np.zeros(len(losses))
    even = _EVEN_SPREAD if len(losses) > _ALWAYS_SMOOTHED else 1e-12
    uneven = np.flatnonzero(~(spread < even) | ~np.isfinite(losses))
    size = max(_BLOCK_ENTRIES // len(z), 1)
    for block in (uneven[start : start + size] for start in range(0, len(uneven), size)):
        part = Folds(*(field[block] for field in folds))
        columns = (
            np.concatenate(batches).T for batches in zip(*_batches(handle, part), strict=True)
        )
        for fold, log_weights, values in zip(block, *columns, strict=True):
            smoothed, pareto_k[fold] = pareto_smooth(log_weights)
            losses[fold] = _average(smoothed, values, problem.target.is_likelihood)

    refitted = is_private | (pareto_k > min(0.7, 1 - 1 / np.log10(len(z))))
    check_refits(problem, refitted.sum(), "loo")
    reference = None
    if refitted.any() and handle.tempering.warp is not None:
        plain = problem.sampler.sample(problem.at(handle.eta), rng, num_samples=1000, num_chains=4)
        reference = plain.flat.mean(0)
    tasks = [
        (folds.dropped[[i]], folds.scored[[i]], new_seed(rng)) for i in np.flatnonzero(refitted)
    ]
    refit = partial(_refit, handle, reference)
    losses[refitted] = problem.sampler.workers.map(refit, tasks, label="Refits" if tasks else None)
    return HeldOut(losses, pareto_k, refitted)
