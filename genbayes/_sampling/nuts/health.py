"""Whether NUTS moves through the posterior's energy levels fast enough to reach its tails."""

import numpy as np

MIN_BFMI = 0.3
# On a shorter chain the estimate is mostly noise.
_FEWEST_DRAWS = 50


def bfmi(energy: np.ndarray) -> np.ndarray:
    """Each chain's Bayesian fraction of missing information, or NaN if the chains are too short."""
    from arviz_stats.base import array_stats

    if energy.shape[1] < _FEWEST_DRAWS:
        return np.full(len(energy), np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        return array_stats.bfmi(energy)


def energy_notices(energy: np.ndarray) -> list[str]:
    fractions = bfmi(energy)
    low = fractions[fractions < MIN_BFMI]
    if len(low) == 0:
        return []
    return [
        f"The energy changes too slowly in {len(low)} of {len(fractions)} chains: BFMI is as low "
        f"as {low.min():.2f}, below {MIN_BFMI}, so the draws may miss the posterior's tails. If "
        "the model is a hierarchy, write it in non-centred form; otherwise give its "
        "heaviest-tailed parameters lighter priors."
    ]
