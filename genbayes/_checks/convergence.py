"""The table of estimates, and whether its R-hat and effective sample sizes are good enough."""

import numpy as np
import pandas as pd

from genbayes._checks.record import entries

MAX_R_HAT = 1.01
MIN_ESS = 400
_FEWEST_DRAWS = 8
# An sd below this share of the mean is only rounding, so the entry never moved.
_UNMOVED = 1e-12


def summarise(samples: dict[str, np.ndarray]) -> pd.DataFrame:
    """One row for each entry of each site. Diagnostics are NaN for an entry that never moves."""
    from arviz_stats.base import array_stats

    index, draws = entries(samples)
    flat = draws.reshape(-1, len(index))
    with np.errstate(invalid="ignore"):
        low, median, high = np.quantile(flat, [0.025, 0.5, 0.975], axis=0)
        columns = {"mean": flat.mean(0), "sd": flat.std(0, ddof=len(flat) > 1)}
    table = pd.DataFrame({**columns, "2.5%": low, "50%": median, "97.5%": high}, index=index)
    table[["mcse_mean", "ess_bulk", "ess_tail", "r_hat"]] = np.nan

    moves = table["sd"].to_numpy() > _UNMOVED * abs(table["mean"].to_numpy())
    if draws.shape[1] >= _FEWEST_DRAWS and moves.any():
        moving = np.moveaxis(draws[..., moves], 2, 0)
        # ArviZ wants two chains for R-hat, and the halves of one will do.
        half = draws.shape[1] // 2
        chains = moving if len(draws) > 1 else moving[:, 0, : 2 * half].reshape(-1, 2, half)
        with np.errstate(invalid="ignore", divide="ignore"):
            table.loc[moves, "mcse_mean"] = array_stats.mcse(moving)
            table.loc[moves, "ess_bulk"] = array_stats.ess(moving)
            table.loc[moves, "ess_tail"] = array_stats.ess(moving, method="tail", prob=(0.05, 0.95))
            table.loc[moves, "r_hat"] = array_stats.rhat(chains)
    return table


def some_of(names: list[str]) -> str:
    """The first three names, and a count of any others."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def convergence_notices(table: pd.DataFrame) -> list[str]:
    notices = []
    unmixed = table["r_hat"][table["r_hat"] > MAX_R_HAT].sort_values(ascending=False)
    if len(unmixed):
        notices.append(
            f"The chains disagree on {some_of(list(unmixed.index))}: R-hat reaches "
            f"{unmixed.iloc[0]:.3f}, above {MAX_R_HAT}. Raise num_warmup and num_samples; if that "
            "does not help, the posterior has several modes or a parameter is not identified."
        )
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
    scarce = (ess.fillna(0) if ess.isna().all() else ess[ess < MIN_ESS]).sort_values()
    if len(scarce):
        notices.append(
            f"The effective sample size (ESS) of {some_of(list(scarce.index))} is as low as "
            f"{scarce.iloc[0]:.0f}, where intervals need {MIN_ESS}. Raise num_samples."
        )
    return notices
