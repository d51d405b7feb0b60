"""NUTS's own diagnostics: divergences, and how freely it moves between energy levels."""

import numpy as np

from genbayes._sampling.engine import ByChain, Health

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


def health(statistics: dict[str, np.ndarray]) -> Health:
    """Notices of divergences and of a low BFMI, and a table of both for each chain."""
    diverging, fractions, notices = statistics["diverging"], bfmi(statistics["energy"]), []
    if diverging.any():
        notices.append(
            f"{diverging.sum()} of {diverging.size} transitions diverged, so the draws may miss "
            "part of the posterior. If the model is a hierarchy, write it in non-centred form; "
            "otherwise raise target_accept_prob to 0.99 or 0.999."
        )
    if len(low := fractions[fractions < MIN_BFMI]):
        notices.append(
            f"The energy changes too slowly in {len(low)} of {len(fractions)} chains: BFMI is as "
            f"low as {low.min():.2f}, below {MIN_BFMI}, so the draws may miss the posterior's "
            "tails. If the model is a hierarchy, write it in non-centred form; otherwise give its "
            "heaviest-tailed parameters lighter priors."
        )
    standard = (
        "There should be no divergences, and each chain's BFMI, which measures how freely its "
        f"energy changes, should be at least {MIN_BFMI}."
    )
    never = np.zeros(len(diverging), bool)
    by_chain = {
        "divergences": ByChain(diverging.sum(1), "{:.0f}", diverging.sum(1) > 0),
        "BFMI": ByChain(fractions, "{:.2f}", fractions < MIN_BFMI),
        "acceptance rate": ByChain(statistics["acceptance_rate"].mean(1), "{:.2f}", never),
        "steps per draw": ByChain(statistics["n_steps"].mean(1), "{:.1f}", never),
    }
    return Health(
        "NUTS", notices, ["R-hat", "ESS", "divergences", "energy"], standard, by_chain, True
    )
