"""The observed data beside data simulated from the fit."""

from typing import Any

import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record
from genbayes._model.building import build_target
from genbayes._model.observations import broadcasts_to
from genbayes._model.predicting.simulation import predictor
from genbayes._model.target import Target

_REPLICATES = 100
_MOST_SITES = 4
_QUANTILES = 200
_BATCH_ENTRIES = 2**23
_STATISTICS: dict[str, Any] = {"mean": np.mean, "sd": np.std, "minimum": np.min, "maximum": np.max}
CHANGED = (
    "The model no longer computes what it did when it was fitted: a global variable that it reads "
    "has changed, or it draws random numbers of its own. Fit it again, and pass the data as "
    "arguments."
)


def is_unchanged(target: Target) -> bool:
    """Whether running the model now gives the program and the data that were fitted."""
    then = target.traced
    try:
        now = build_target(target.call).traced
    except Exception:
        # It ran before, so whatever stops the user's code now is a change.
        return False
    old, new = ([*traced.constants, *traced.replaceable.values()] for traced in (then, now))
    return now.program == then.program and all(
        a is b or np.array_equal(a, b, equal_nan=True) for a, b in zip(old, new, strict=True)
    )


def _entries_used(flags: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask over observations as one over their entries.

    Should it fit several ways round, an entry must pass them all, so none that is masked gets in.
    """
    used = np.ones(shape, bool)
    for event_dim in range(len(shape) - flags.ndim + 1):
        if broadcasts_to(aligned := flags.shape + (1,) * event_dim, shape):
            used &= flags.reshape(aligned)
    return used


def _describe(data_sets: np.ndarray) -> np.ndarray:
    """The statistics of each data set, then its quantiles, which can stand for it in a plot."""
    data_sets = np.sort(np.asarray(data_sets, float), axis=1)
    ranks = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * data_sets.shape[1]).astype(int)
    statistics = [statistic(data_sets, axis=1) for statistic in _STATISTICS.values()]
    return np.column_stack([*statistics, data_sets[:, ranks]])


def _left_out(reason: str) -> xr.Dataset:
    return xr.Dataset(attrs={"reason": reason})


@np.errstate(all="ignore")
def replicated_data(record: Record, posterior: Posterior) -> xr.Dataset:
    """Statistics and quantiles of each site that can be simulated. Data set 0 is the observed one.

    Where there is no such site the result is empty, and has the attribute `reason`.
    """
    target = posterior.problem.target
    if posterior.problem.design.rows.has_counts:
        return _left_out("With counts=, the model simulates one copy of each row, not the data.")
    observed, used = {}, {}
    found = zip(target.sites, target.entry("observed", posterior.draws.flat[0]), strict=True)
    for site, (values, weight, mask) in found:
        # A loss predicts a point, and a site in `scan` gives back what it observed.
        if site.kind != "loss" and not site.is_serial:
            kept = _entries_used(np.logical_and(mask, weight > 0), values.shape)
            if kept.any():
                observed[site.name], used[site.name] = values[kept], kept
    cannot = "No data site can be simulated: each is a loss, is in a scan, or has no sampler."
    if not observed:
        return _left_out(cannot)
    if not is_unchanged(target):
        return _left_out(CHANGED)

    rng = np.random.default_rng(record.seed)
    picks = np.linspace(0, len(posterior.draws.flat) - 1, _REPLICATES).astype(int)
    chains, steps = np.unravel_index(picks, posterior.draws.z.shape[:2])
    draws = {name: record.samples[name][chains, steps] for name in record.parameters}
    simulate = predictor(target, target.call, draws)
    size = max(_BATCH_ENTRIES // sum(kept.size for kept in used.values()), 1)
    described: dict[str, list[np.ndarray]] = {}
    for start in range(0, _REPLICATES, size):
        batch = simulate({name: x[start : start + size] for name, x in draws.items()}, rng)
        names = [n for n in used if n in batch and batch[n].shape[1:] == used[n].shape]
        if not names:
            return _left_out(cannot)
        for name in names[:_MOST_SITES]:
            described.setdefault(name, []).append(_describe(batch[name][:, used[name]]))

    tables = [np.vstack([_describe(observed[n][None]), *parts]) for n, parts in described.items()]
    statistics, quantiles = np.split(np.array(tables), [len(_STATISTICS)], axis=2)
    variables = {
        "value": (("site", "data_set", "statistic"), statistics),
        "quantiles": (("site", "data_set", "level"), quantiles),
    }
    return xr.Dataset(variables, {"site": list(described), "statistic": list(_STATISTICS)})
