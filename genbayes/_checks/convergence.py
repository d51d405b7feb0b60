"""The table of estimates, and whether its R-hat and effective sample sizes are good enough."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from genbayes._checks.record import entries
from genbayes._model.target import entry_names, some_of
from genbayes._sampling.search.convergence import TINY

MAX_R_HAT = 1.01
MIN_ESS = 400
_FEWEST_DRAWS = 8
# An sd below this share of the mean is only rounding, so the entry never moved.
_UNMOVED = 1e-12
# Sorting switched components removes all but this share of R-hat's excess over 1.
_EXCESS_LEFT = 0.1
# Sorted components lie this many sds apart, whereas mere noise, once sorted, lies about 1.4 apart.
_APART = 4
# Entries that cross such a gap vary more than sorted ones, by this factor or often far more.
_SPREAD_BY_SWITCHING = 1.5
# Components are sought in sites of at most this many entries, and among this many scalar sites.
_MOST_ENTRIES, _MOST_SCALARS = 200, 8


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


def _possible_components(samples: dict[str, np.ndarray], unmixed: pd.Index) -> Iterator[list[str]]:
    """Each line of entries through a site, and each set of scalar sites, that has not mixed."""
    for name, x in samples.items():
        if x[0, 0].size <= _MOST_ENTRIES:
            labels: np.ndarray = np.reshape(entry_names(name, x.shape[2:]), x.shape[2:])
            for axis, size in enumerate(labels.shape):
                lines = np.moveaxis(labels, axis, -1).reshape(-1, max(size, 1)).tolist()
                yield from (line for line in lines if size > 1 and unmixed.isin(line).any())
    worst = unmixed[unmixed.isin(list(samples))][:_MOST_SCALARS]
    scalars = [name for name in samples if name in worst]
    for size in range(2, len(scalars) + 1):
        yield from map(list, combinations(scalars, size))


def _switched(samples: dict[str, np.ndarray], unmixed: pd.Series) -> list[str]:
    """Entries that trade places, and whose chains agree once they are sorted. Often there are none.

    Of several such sets, this is the one whose closest components lie furthest apart.
    """
    labels, draws = entries(samples)
    columns, found = {label: i for i, label in enumerate(labels)}, []
    for names in _possible_components(samples, unmixed.index):
        x = draws[..., [columns[name] for name in names]]
        ordered = np.sort(x)
        mean, sd = ordered.mean((0, 1)), ordered.std((0, 1))
        gaps = np.diff(mean) / np.maximum((sd[1:] + sd[:-1]) / 2, TINY)
        if gaps.max() > _APART and x.std((0, 1)).sum() > _SPREAD_BY_SWITCHING * sd.sum():
            r_hat = summarise({"sorted": ordered})["r_hat"].max()
            if r_hat <= max(MAX_R_HAT, 1 + _EXCESS_LEFT * (unmixed.reindex(names).max() - 1)):
                found.append((gaps.min(), names))
    return max(found)[1] if found else []


def convergence_notices(
    table: pd.DataFrame, samples: dict[str, np.ndarray] | None = None
) -> list[str]:
    """Notices of R-hat and ESS. The `samples` behind the table show whether labels switch."""
    notices = []
    unmixed = table["r_hat"][table["r_hat"] > MAX_R_HAT].sort_values(ascending=False)
    if len(unmixed) and samples and (switched := _switched(samples, unmixed)):
        return [
            f"The chains show label switching: {some_of(switched)} trade places, so R-hat reaches "
            f"{unmixed.iloc[0]:.3f}, though they agree once sorted. The estimates of single "
            "components then mean nothing, and longer chains will not help. Put the components in "
            "order by this parameter: sample the first, and write each of the others as the one "
            "before plus a positive gap, with a prior such as dist.HalfNormal."
        ]
    if len(unmixed):
        notices.append(
            f"The chains disagree on {some_of(list(unmixed.index))}: R-hat reaches "
            f"{unmixed.iloc[0]:.3f}, above {MAX_R_HAT}. Raise num_samples, and for NUTS also "
            "num_warmup. If that does not help, the posterior has several modes or a parameter is "
            "not identified, so give priors that leave only one mode, or that pin it down."
        )
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
    scarce = (ess.fillna(0) if ess.isna().all() else ess[ess < MIN_ESS]).sort_values()
    if len(scarce):
        notices.append(
            f"The effective sample size (ESS) of {some_of(list(scarce.index))} is as low as "
            f"{scarce.iloc[0]:.0f}, where intervals need {MIN_ESS}. Raise num_samples."
        )
    return notices
