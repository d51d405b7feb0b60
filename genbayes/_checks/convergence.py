"""What is wrong with a fit, in plain words, with what to do next."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtr, ndtr, ndtri

MAX_R_HAT = 1.01
MIN_ESS = 400
NARROW_RATIO = 4 / 3
WIDE_RATIO = 0.6
_FALSE_ALARMS = 0.01
_FEWEST_UNITS = 10


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def sampler_notices(table: pd.DataFrame, statistics: dict[str, np.ndarray]) -> list[str]:
    notices = []
    if divergences := int(statistics["diverging"].sum()):
        notices.append(
            f"{divergences} of {statistics['diverging'].size} transitions diverged, so the draws "
            "may miss part of the posterior. If the model is a hierarchy, write it in "
            "non-centred form; otherwise raise target_accept_prob to 0.99 or 0.999."
        )
    unmixed = table["r_hat"][table["r_hat"] > MAX_R_HAT].sort_values(ascending=False)
    if len(unmixed):
        notices.append(
            f"The chains disagree on {_some(list(unmixed.index))}: R-hat reaches "
            f"{unmixed.iloc[0]:.3f}, above {MAX_R_HAT}. Raise num_warmup and num_samples; if that "
            "does not help, the posterior has several modes or a parameter is not identified."
        )
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
    scarce = (ess.fillna(0) if ess.isna().all() else ess[ess < MIN_ESS]).sort_values()
    if len(scarce):
        notices.append(
            f"The effective sample size (ESS) of {_some(list(scarce.index))} is as low as "
            f"{scarce.iloc[0]:.0f}, where intervals need {MIN_ESS}. Raise num_samples."
        )
    return notices


def width_notices(width: xr.Dataset, rate: str) -> list[str]:
    """Notices for a width that is far off, by more than the noise in measuring it."""
    if not width or width.attrs["units"] < _FEWEST_UNITS:
        return []
    table, level = width.to_dataframe(), _FALSE_ALARMS / width.sizes["parameter"]
    freedom = table["effective_units"]
    statistic = freedom * (table["sampling_sd"] / table["posterior_sd"]) ** 2
    # A right model's sampling variance is the data's share of the posterior's, and never more
    # than all of it. That share is noisy, so only the test for a wide posterior relies on it.
    is_above = chdtr(freedom, statistic) > 1 - level
    is_below = chdtr(freedom, statistic / (1 - table["prior_share"])) < level
    narrow = table["ratio"][(table["ratio"] > NARROW_RATIO) & is_above]
    wide = table["ratio"][(table["ratio"] < WIDE_RATIO) & is_below]
    cure = "For intervals that cover, refit with eta=gb.Sandwich()."
    if rate == "Sandwich()":
        cure = "Sandwich could not mend this; eta=gb.Coverage() does not assume a normal shape."

    notices = []
    if len(narrow):
        notices.append(
            f"The posterior of {_some(list(narrow.sort_values(ascending=False).index))} is up to "
            f"{narrow.max():.2g} times narrower than its sampling spread, so a 95% interval would "
            f"cover about {2 * ndtr(1.96 / narrow.max()) - 1:.0%} of the time. {cure}"
        )
    if len(wide):
        notices.append(
            f"The posterior of {_some(list(wide.sort_values().index))} is up to "
            f"{1 / wide.min():.2g} times wider than its sampling spread, so intervals are longer "
            f"than they need be. {cure}"
        )
    if "neighbour_score" in table:
        correlation = table["neighbour_correlation"]
        alike = correlation[(correlation > 0.15) & (table["neighbour_score"] > -ndtri(level))]
        if len(alike):
            notices.append(
                f"Neighbouring rows' gradients are correlated (up to {alike.max():.2f}, for "
                f"{_some(list(alike.index))}), but the rows were taken to be independent, so "
                "intervals may be too narrow. Pass dependence=gb.Serial(), gb.Clusters(labels) or "
                "gb.Pairs(first, second). If independent rows are merely sorted, shuffle them; "
                "if they are sorted by a covariate, the model misses a trend in it."
            )
    return notices


def plateau_notices(share: float) -> list[str]:
    if not share > 0.2:
        return []
    return [
        f"The prior swamps the loss: about {share:.0%} of the posterior's mass lies far from the "
        "data, where the loss is flat, and the chains may never have gone there. Narrow the "
        "priors to plausible values, or raise eta."
    ]
