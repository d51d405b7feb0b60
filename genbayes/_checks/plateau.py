"""How much of the posterior lies far from the data, where a bounded loss has gone flat."""

import numpy as np
from scipy.special import chdtri, logsumexp

from genbayes._checks.record import Posterior
from genbayes._sampling.nuts.engine import MAX_MODE_SIZE
from genbayes._sampling.reweighting import effective_size, relative_weights

_PRIOR_DRAWS = 1000


def _squared_distance(z: np.ndarray, centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    return np.sum(np.linalg.solve(root, (z - centre).T) ** 2, axis=0)


def _log_volume(root: np.ndarray) -> float:
    return len(root) / 2 * np.log(2 * np.pi) + np.linalg.slogdet(root)[1]


def _log_normaliser(z: np.ndarray, energy: np.ndarray) -> float:
    """log ∫ exp(−energy), from its draws, by reciprocal importance sampling of a central normal."""
    root = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)))
    distance = _squared_distance(z, z.mean(0), root)
    central = distance < chdtri(z.shape[1], 0.5)
    return np.log(len(z) / 2) + _log_volume(root) - logsumexp((energy - distance / 2)[central])


@np.errstate(all="ignore")
def plateau_share(posterior: Posterior) -> float:
    """The share of the mass on the plateau, or 0 if there is none to speak of.

    A chain that starts at the mode seldom finds the plateau, so draws from the prior measure it.
    """
    problem, (weights, adjustment) = posterior.problem, posterior.weighting
    target, sampler = problem.target, problem.sampler
    if not target.may_flatten or target.has_improper_prior or target.size > MAX_MODE_SIZE:
        return 0.0
    mode = posterior.draws.ensemble.mode or sampler.find_modes(posterior.weighting)[0]
    if mode.cov_root is None:
        return 0.0
    z, energy = sampler.sample_prior(_PRIOR_DRAWS, np.random.default_rng(0))
    far = z[_squared_distance(z, mode.z, mode.cov_root) > (4 + np.sqrt(target.size)) ** 2]
    if len(far) == 0:
        return 0.0
    losses = np.concatenate(
        [t @ weights for t in target.terms(far if adjustment is None else adjustment(far))]
    )
    losses = np.where(np.isnan(losses), np.inf, losses)
    if effective_size(relative_weights(-losses)) < _PRIOR_DRAWS / 20:
        return 0.0
    log_far = logsumexp(-losses) - np.log(len(z)) + _log_normaliser(z, energy)
    return float(1 / (1 + np.exp(_log_volume(mode.cov_root) - mode.value - log_far)))
