"""How the estimates move when the prior, or eta, is scaled (Kallioinen et al. 2024)."""

import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record
from genbayes._scoring.importance import effective_size, pareto_smooth

# The threshold of priorsense and ArviZ.
SENSITIVE = 0.05
FEWEST_DRAWS = 100
_SLIGHTLY = (0.99, 1.01)
_POWERS = np.exp2(np.linspace(-1, 1, 9))
_MAX_PARETO_K = 0.7
_LEAST_EFFECTIVE_SHARE = 0.1


def _weights(log_density: np.ndarray, power: float) -> tuple[np.ndarray, bool]:
    """The weights that raise one factor of the posterior to `power`, and whether to trust them."""
    log_weights, k = pareto_smooth((power - 1) * (log_density - log_density.mean()))
    weights = np.exp(log_weights)
    is_even = effective_size(weights) > _LEAST_EFFECTIVE_SHARE * len(weights)
    # Weights that are equal but for rounding have a meaningless k.
    return weights, bool(np.ptp(log_weights) < 0.1 or (k < _MAX_PARETO_K and is_even))


def _response(draws: np.ndarray, log_density: np.ndarray) -> dict[str, tuple]:
    from arviz_stats.base import array_stats

    # ArviZ's diagnostic wants (parameter, chain, draw), and ignores the division into chains.
    by_parameter = draws.T[:, None]
    less, more = (
        np.broadcast_to(_weights(log_density, a)[0], by_parameter.shape) for a in _SLIGHTLY
    )
    distance = array_stats.power_scale_sense(by_parameter, less, more, *_SLIGHTLY)

    centre = draws.mean(0)
    weights, is_reliable = map(
        np.array, zip(*(_weights(log_density, a) for a in _POWERS), strict=True)
    )
    weights[~is_reliable] = np.nan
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
    log_data = record.statistics["lp"].ravel() - log_prior
    log_prior -= posterior.problem.target.log_jacobian(posterior.draws.flat)
    flat = draws.reshape(-1, len(labels))
    responses = [xr.Dataset(_response(flat, factor)) for factor in (log_prior, log_data)]
    return xr.concat(responses, "factor").assign_coords(
        factor=["prior", "data"], power=_POWERS, parameter=labels
    )
