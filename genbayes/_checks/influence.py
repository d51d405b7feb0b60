"""The rows that move the estimates most."""

import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record

_ROWS_KEPT = 1000
# Each draw costs a pass over the rows, and this many give a covariance to a few per cent.
_DRAWS = 2000


def _influences(posterior: Posterior, z: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Cov(value, η ℓᵢ) for each row and each column of `values`, one batch of draws at a time."""
    target, counts = posterior.problem.target, posterior.problem.design.counts
    centred, total, done = values - values.mean(0), np.zeros((target.num_rows, values.shape[1])), 0
    pending: list[np.ndarray] = []
    points, rate = posterior.influence(z)
    for terms in target.terms(points):
        pending.append(terms)
        # At large n a batch is one draw, and a product for each would be bound by memory traffic.
        if (count := sum(map(len, pending))) >= 16 or done + count == len(z):
            total += np.concatenate(pending).T @ centred[done : done + count]
            done, pending = done + count, []
    return np.where(counts[:, None] > 0, rate * total / len(z), 0)


def influential_rows(record: Record, posterior: Posterior) -> xr.Dataset:
    """For the most influential rows, the largest change in a posterior mean if one were dropped.

    The change is to first order, Cov(θ, η ℓᵢ), and in posterior sds. The largest comes first.
    """
    target, kept = posterior.problem.target, posterior.thinning(_DRAWS)
    (labels, values), observed = record.entries(), posterior.observed
    values = values.reshape(-1, len(labels))[kept]
    checked = posterior.affordable_columns(len(labels))
    sd = values[:, checked].std(0)
    standardised = values[:, checked] / np.where(sd > 0, sd, np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        shifts = np.nan_to_num(_influences(posterior, posterior.draws.flat[kept], standardised))

    moved = abs(shifts).argmax(1)
    largest = shifts[np.arange(len(shifts)), moved]
    used = np.flatnonzero(posterior.problem.design.counts)
    rows = used[np.argsort(-abs(largest[used]), kind="stable")[:_ROWS_KEPT]]
    names, indexes, outcomes = np.empty(len(rows), object), rows.copy(), np.full(len(rows), np.nan)
    for block, sites in posterior.row_blocks().items():
        inside = (rows >= block.start) & (rows < block.stop)
        names[inside] = "+".join(sites)
        indexes[inside] -= block.start
        if len(sites) == 1 and np.shape(observed.get(sites[0], 0)) == (len(block),):
            outcomes[inside] = observed[sites[0]][indexes[inside]]
    variables = {
        "position": rows,
        "site": names.astype(str),
        "row": indexes,
        "observed": outcomes,
        "parameter": np.array(labels)[checked[moved[rows]]],
        "shift": largest[rows],
    }
    attrs = {"rows": target.num_rows, "parameters": len(checked)}
    return xr.Dataset({name: ("rank", column) for name, column in variables.items()}, attrs=attrs)
