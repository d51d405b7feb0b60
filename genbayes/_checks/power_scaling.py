"""How the estimates move when the prior or the data are raised to a power.

The method is power-scaling (Kallioinen et al. 2024).
"""

import numpy as np
import xarray as xr

from genbayes._checks.record import FEWEST_DRAWS, Posterior, Record
from genbayes._scoring.importance import effective_size, pareto_smooth

# The threshold of priorsense and ArviZ.
SENSITIVE = 0.05
_SLIGHTLY = (0.99, 1.01)
_POWERS = np.exp2(np.linspace(-1, 1, 9))
# Past this Pareto k, importance weights have too heavy a tail for any practical number of draws.
MAX_PARETO_K = 0.7
_LEAST_EFFECTIVE_SHARE = 0.1
# Log weights with a smaller range than this are safe, and their Pareto k means nothing.
_EQUAL_WEIGHTS = 0.1


def _weights(log_density: np.ndarray, power: float) -> tuple[np.ndarray, bool]:
    """The weights that raise one factor of the posterior to `power`, and whether to trust them."""
    log_weights, k = pareto_smooth((power - 1) * (log_density - log_density.mean()))
    weights = np.exp(log_weights)
    is_even = effective_size(weights) > _LEAST_EFFECTIVE_SHARE * len(weights)
    return weights, bool(np.ptp(log_weights) < _EQUAL_WEIGHTS or (k < MAX_PARETO_K and is_even))


def _response(draws: np.ndarray, log_density: np.ndarray) -> dict[str, tuple]:
    """Each parameter's sensitivity to one factor, and its mean and sd at each power of that."""
    from arviz_stats.base import array_stats

    # ArviZ's diagnostic wants (parameter, chain, draw), and ignores the division into chains.
    by_parameter = draws.T[:, None]
    slightly = (_weights(log_density, power)[0] for power in _SLIGHTLY)
    less, more = (np.broadcast_to(weights, by_parameter.shape) for weights in slightly)
    distance = array_stats.power_scale_sense(by_parameter, less, more, *_SLIGHTLY)

    centre = draws.mean(0)
    by_power = (_weights(log_density, power) for power in _POWERS)
    weights = np.array([np.where(is_reliable, w, np.nan) for w, is_reliable in by_power])
    shift = weights @ (draws - centre)
    return {
        "sensitivity": ("parameter", distance),
        "mean": (("power", "parameter"), centre + shift),
        "sd": (("power", "parameter"), np.sqrt(weights @ (draws - centre) ** 2 - shift**2)),
    }


@np.errstate(all="ignore")
def power_scaling(record: Record, posterior: Posterior) -> xr.Dataset:
    """Each parameter's sensitivity to each factor, and its moments with that factor to a power.

    Moments are NaN at a power that importance sampling cannot reach.
    """
    if len(posterior.draws.flat) < FEWEST_DRAWS:
        return xr.Dataset()
    labels, draws = record.entries()
    log_prior = posterior.problem.target.log_prior(posterior.draws.flat)
    # This is −η Σ ℓᵢ, after any adjustment by `Sandwich`, with no second pass over the rows.
    log_data = -posterior.draws.energy - log_prior
    log_prior -= posterior.problem.target.log_jacobian(posterior.draws.flat)
    flat = draws.reshape(-1, len(labels))
    responses = [xr.Dataset(_response(flat, factor)) for factor in (log_prior, log_data)]
    return xr.concat(responses, "factor").assign_coords(
        factor=["prior", "data"], power=_POWERS, parameter=labels
    )
