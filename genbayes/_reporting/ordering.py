"""Worst cases first, for a model with more parameters than a page can show."""

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._checks.convergence import MAX_R_HAT


def worst_first(summary: pd.DataFrame) -> pd.DataFrame:
    """The entries whose chains disagree, by R-hat, and then the others by effective size."""
    disagreement = summary["r_hat"].where(summary["r_hat"] > MAX_R_HAT, 0)
    return summary.iloc[np.lexsort([summary[["ess_bulk", "ess_tail"]].min(axis=1), -disagreement])]


def furthest_from_one(ratios: pd.Series) -> pd.Series:
    """The positive, finite ratios, from the most extreme."""
    ratios = ratios[(ratios > 0) & (ratios < np.inf)]
    return ratios.sort_values(key=lambda x: -abs(np.log(x)), kind="stable")


def most_sensitive(power_scaling: xr.Dataset) -> pd.DataFrame:
    """Sensitivities to the prior and to the data, from the parameter the prior moves most."""
    table = pd.DataFrame(power_scaling["sensitivity"].to_pandas()).T.dropna()
    return table.sort_values("prior", ascending=False, kind="stable")
