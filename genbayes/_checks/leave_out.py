"""The loss of each fold under the posterior that has not seen it."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from genbayes._checks.power_scaling import MAX_PARETO_K
from genbayes._checks.record import Posterior
from genbayes._dependence.design import Folds
from genbayes._estimation.informing import check_refits, has_private_latents
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.seeds import new_seed
from genbayes._scoring.importance import pareto_smooth

_BLOCK_ENTRIES = 20_000_000
_ALWAYS_SMOOTHED = 2_000
# Smoothing changes nothing in log weights of the first sd, so on large data it is skipped. Those
# of the second differ only by rounding, and have no tail to fit.
_EVEN_SPREAD, _EQUAL_SPREAD = 0.1, 1e-12
_REFIT_DRAWS = 2_000

# The rows that a fold drops and scores, the power of its density, and a seed.
_Fold = tuple[sparse.csr_array, sparse.csr_array, float, int]


def _batches(
    posterior: Posterior, folds: Folds, powers: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The losses of the rows that each fold drops, and of those it scores, by batch of draws.

    Both have the shape (draw, fold). The scored losses are divided by the folds' `powers`.
    """
    target, z = posterior.problem.target, posterior.thinned
    dropped = target.sums(folds.dropped, posterior.influence(z)[0])
    pairs: Iterator[tuple[np.ndarray, np.ndarray]]
    if posterior.weighting.adjustment is None and not (folds.dropped != folds.scored).nnz:
        pairs = ((batch, batch) for batch in dropped)
    else:
        pairs = zip(dropped, target.sums(folds.scored, z), strict=True)
    return pairs if np.all(powers == 1) else ((left, scored / powers) for left, scored in pairs)


def _average(log_weights: np.ndarray, losses: np.ndarray, is_likelihood: bool) -> float:
    """Minus the log of the weighted mean likelihood, or else the weighted mean loss."""
    if is_likelihood:
        return -logsumexp(log_weights - losses)
    return np.exp(log_weights) @ losses


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _accumulate(is_likelihood: bool, eta: float, sums: Any, first: Any, batch: Any) -> Any:
    """Add a batch of draws to the sums, each measured from the first draw so as not to overflow."""

    # XLA sums over a first axis ten times slower than it runs this loop.
    def add(sums: Any, draw: Any) -> tuple[Any, None]:
        shifted, excess = eta * (draw[0] - first[0]), draw[1] - first[1]
        weights = jnp.exp(shifted)
        values = jnp.exp(shifted - excess) if is_likelihood else weights * excess
        return jax.tree.map(jnp.add, sums, [weights, values, shifted, shifted**2]), None

    return jax.lax.scan(add, sums, batch)[0]


@np.errstate(all="ignore")
def _unsmoothed(
    posterior: Posterior, folds: Folds, powers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's loss by plain importance sampling, and the sd of its log weights."""
    is_likelihood = posterior.problem.target.is_likelihood
    batches = _batches(posterior, folds, powers)
    opening = next(batches)
    first = jax.device_put([part[0] for part in opening])
    sums = jax.device_put(list(np.zeros((4, len(folds.repeats)))))
    rate = posterior.influence_rate
    for batch in chain([opening], batches):
        sums = _accumulate(is_likelihood, rate, jax.block_until_ready(sums), first, batch)
    weight, value, mean, square = np.array(sums) / len(posterior.thinned)
    excess = -np.log(value / weight) if is_likelihood else value / weight
    return opening[1][0] + excess, np.sqrt(np.maximum(square - mean**2, 0))


def _refit(posterior: Posterior, reference: np.ndarray | None, task: _Fold) -> float:
    """One fold's loss under new draws. `reference` is the unadjusted posterior mean on all rows."""
    dropped, scored, power, seed = task
    problem, adjustment = posterior.problem, posterior.weighting.adjustment
    weights = posterior.eta * np.maximum(problem.design.counts - dropped.toarray()[0], 0)
    rng, near = np.random.default_rng(seed), posterior.draws.warm_start
    sample = partial(problem.engine.refit, rng=rng, num_samples=_REFIT_DRAWS, near=near)
    if adjustment is not None:
        # The adjustment's centre was fitted to the fold too, and moves as the plain posterior does.
        mean = sample(Weighting(weights)).flat.mean(0)
        adjustment = adjustment.shifted(mean - reference)
    z = sample(Weighting(weights, adjustment)).flat
    losses = np.concatenate(list(problem.target.sums(scored, z)))[:, 0] / power
    return _average(np.full(len(z), -np.log(len(z))), losses, problem.target.is_likelihood)


def held_out_losses(
    posterior: Posterior, folds: Folds, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each fold's loss, the Pareto k of its importance weights, and whether it was refitted.

    The method is Pareto-smoothed importance sampling, with a refit for each fold where that fails.
    """
    problem, z = posterior.problem, posterior.thinned
    is_private = has_private_latents(problem, folds.dropped, z[0]) & (folds.repeats == 1)
    check_refits(problem, is_private.sum(), "loo")
    # A weight multiplies the log predictive density, so it is taken out until that is formed.
    powers = np.ones(len(folds.repeats))
    if problem.target.is_likelihood:
        powers = problem.target.mean_weights(folds.scored, z[0])
    losses, spread = _unsmoothed(posterior, folds, powers)
    pareto_k = np.zeros(len(losses))
    even = _EVEN_SPREAD if len(losses) > _ALWAYS_SMOOTHED else _EQUAL_SPREAD
    uneven = np.flatnonzero(~(spread < even) | ~np.isfinite(losses))
    size = max(_BLOCK_ENTRIES // len(z), 1)
    for block in (uneven[start : start + size] for start in range(0, len(uneven), size)):
        part = Folds(*(field[block] for field in folds))
        pairs = _batches(posterior, part, powers[block])
        columns = (np.concatenate(batches).T for batches in zip(*pairs, strict=True))
        for fold, dropped, values in zip(block, *columns, strict=True):
            smoothed, pareto_k[fold] = pareto_smooth(posterior.influence_rate * dropped)
            losses[fold] = _average(smoothed, values, problem.target.is_likelihood)

    refitted = is_private | (pareto_k > min(MAX_PARETO_K, 1 - 1 / np.log10(len(z))))
    check_refits(problem, refitted.sum(), "loo")
    reference = None
    if refitted.any() and posterior.weighting.adjustment is not None:
        plain = problem.at(posterior.eta)
        reference = problem.engine.sample(plain, rng, num_samples=1000, num_chains=4).flat.mean(0)
    failed = np.flatnonzero(refitted)
    tasks = [(folds.dropped[[i]], folds.scored[[i]], powers[i], new_seed(rng)) for i in failed]
    refit = partial(_refit, posterior, reference)
    losses[refitted] = problem.engine.workers.map(refit, tasks, label="Refits" if tasks else None)
    return powers * losses, pareto_k, refitted
