"""How much of the posterior lies far from the data, where a bounded loss has gone flat."""

import numpy as np
import xarray as xr
from scipy.special import chdtri, logsumexp

from genbayes._checks.record import Posterior, Record
from genbayes._estimation.problem import total_losses
from genbayes._sampling.search.starts import MAX_MODE_SIZE
from genbayes._scoring.importance import effective_size, relative_weights

# The loss is flat only if many draws from the prior, here 1 in 20, share the weight.
_PRIOR_DRAWS, _FEWEST_EFFECTIVE = 1000, 50
# A normal's draws lie about √d sds from its mode, and almost never this many sds further.
_FAR_SDS = 4
# A smaller share would hardly move the ends of a 95% interval.
_NOTABLE_SHARE = 0.01


def _squared_distance(z: np.ndarray, centre: np.ndarray, cov_root: np.ndarray) -> np.ndarray:
    return np.sum(np.linalg.solve(cov_root, (z - centre).T) ** 2, axis=0)


def _log_volume(cov_root: np.ndarray) -> float:
    return len(cov_root) / 2 * np.log(2 * np.pi) + np.linalg.slogdet(cov_root)[1]


def _log_normaliser(z: np.ndarray, energy: np.ndarray) -> float:
    """log ∫ exp(−energy), from its draws, by reciprocal importance sampling of a central normal."""
    cov_root = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)))
    distance = _squared_distance(z, z.mean(0), cov_root)
    central = distance < chdtri(z.shape[1], 0.5)
    return np.log(len(z) / 2) + _log_volume(cov_root) - logsumexp((energy - distance / 2)[central])


@np.errstate(all="ignore")
def _share(posterior: Posterior) -> float:
    """The share of the mass on the plateau, or 0 if there is none to speak of.

    A chain that starts at the mode seldom finds the plateau, so draws from the prior measure it.
    """
    problem, (weights, adjustment) = posterior.problem, posterior.weighting
    target = problem.target
    if not target.may_flatten or target.has_improper_prior or target.size > MAX_MODE_SIZE:
        return 0.0
    mode = posterior.draws.mode or problem.starts.find_modes(posterior.weighting)[0]
    if mode.cov_root is None:
        return 0.0
    prior = problem.engine.sample(problem.at(0), np.random.default_rng(0), num_samples=_PRIOR_DRAWS)
    z, energy = prior.flat, prior.energy
    far = z[_squared_distance(z, mode.z, mode.cov_root) > (_FAR_SDS + np.sqrt(target.size)) ** 2]
    if len(far) == 0:
        return 0.0
    losses = total_losses(target, far if adjustment is None else adjustment(far), weights)
    losses = np.where(np.isnan(losses), np.inf, losses)
    if effective_size(relative_weights(-losses)) < _FEWEST_EFFECTIVE:
        return 0.0
    log_far = logsumexp(-losses) - np.log(len(z)) + _log_normaliser(z, energy)
    return float(1 / (1 + np.exp(_log_volume(mode.cov_root) - mode.value - log_far)))


def plateau_check(record: Record, posterior: Posterior) -> xr.Dataset:
    return xr.Dataset({"share": _share(posterior)})


def plateau_notices(plateau: xr.Dataset, record: Record) -> list[str]:
    if not (share := float(plateau["share"])) > _NOTABLE_SHARE:
        return []
    return [
        f"The prior swamps the loss: about {share:.0%} of the posterior's mass lies far from the "
        "data, where the loss is flat, and the chains may never have gone there. Narrow the "
        "priors to plausible values, or raise eta."
    ]
