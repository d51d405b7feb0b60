"""Whether a rule that reads derivatives of log q meets a cut in the data, or a kink in log q.

Such a rule comes from integrating by parts, which drops a term at either. Both show in ratios of q
along one coordinate at a time, so this check needs no normaliser.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record
from genbayes._checks.replication import CHANGED, is_unchanged
from genbayes._compiling.tracing import trace
from genbayes._model.sites import Observed
from genbayes._model.target import DataSite, Target, some_of
from genbayes._scoring import supports
from genbayes._scoring.distributions import as_density

# Under a right model, the evidence for a cut passes this in about one fit of e⁸, or 3,000.
_EVIDENCE = 8
# The edge of the data is their outermost 2√n rows: many, and yet a shrinking share of them.
_EDGE_ROWS = 2
_FEWEST_ROWS = 20
# The next rows in predict about 0.8 times the edge's rows at a cut, and twice them if data fade.
_FADING = 1.2
# The true limit is seldom more than this many gaps between rows beyond the last of them.
_GAPS = 4
# Data that come within this many interquartile ranges of where log q ends have not faded by then.
_WALL = 0.15
# The search for a kink starts at this many rows. Its first steps, in interquartile ranges, run from
# fine enough to show a slight kink to coarse enough to reach one that the fit has left far away.
_SEARCHES, _FIRST_STEPS = 200, (0.005, 20)
# Each grid spans four steps of the last. After 12 zooms all are at the finest step, above rounding.
_GRID, _ZOOM, _ZOOMS, _FINEST = np.arange(-8.0, 9)[:, None, None], 4, 13, 2e-6
# A fourth difference is rounding unless it passes this, and is 100 times the others on its grid.
_ROUNDING, _STANDS_OUT = 1e-11, 100
# Large terms that cancel round more coarsely. That shows at this step, which spans the stairs of
# their rounding, and in this quantile, which even many kinks do not reach.
_NOISE_STEP, _NOISE_LEVEL = 3e-4, 0.85
# On a grid 256 times coarser, a kink's change of slope is within a factor of 4 of what it was,
# whereas a mere jump in curvature, as in Huber's density, makes one 256 times larger.
_COARSER, _PERSISTS = 256, 3
# One search could end on an accident of rounding.
_FEWEST_FINDS = 3
# A rule ignores a kink where its weight is under this share of the usual one.
_NO_WEIGHT = 1e-4
# A notice spells out the limits of a vector up to this length.
_LIMITS_LISTED = 8

Probe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Data(NamedTuple):
    """A site's observations, weights and declared limits, each shaped (rows, columns)."""

    x: np.ndarray
    weights: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _entries(target: Target, name: str, _: None, z: jax.Array, shifts: jax.Array) -> dict[str, Any]:
    """The site's data, and what log q and the rule's weight do when each entry alone is shifted."""
    site = Observed(target.call.run_at(target.layout, z)[0][name])
    if site.fn.rule is None:
        # The site is in a `scan` or a `cond`, which q does not get out of.
        return {"data": (None, False, False)}
    q = as_density(site.fn.predictive)
    x = q.broadcast(jnp.nan_to_num(site.value))
    shape, axis = site.shape or (1,), (site.axis or 0) % max(len(site.shape), 1)

    def table(values: Any) -> Any:
        values = jnp.broadcast_to(values, x.shape).reshape(*shape, -1)
        return jnp.moveaxis(values, axis, 0).reshape(shape[axis], -1)

    by_row = shifts.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :], -1)
    moved = x + jnp.moveaxis(by_row, 0, axis).reshape(x.shape)
    ratios = q.log_ratios(x, q.coordinates(moved)[None]).reshape(x.shape)
    weights = jnp.repeat(site.full_weight, x.size // site.full_weight.size).reshape(x.shape)
    data = _Data(*map(table, (x, weights, *supports.bounds(q.support))))
    return {
        "data": (data, q.is_gaussian, q.support.event_dim > 0),
        "probe": (table(ratios), table(site.fn.rule._derivative_weight(q, moved))),
    }


def _roundest(low: float, high: float) -> float:
    """The number from `low` to `high` that has the fewest digits."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next(value for value in rounded if low <= value <= high)


def _cuts(data: _Data, probe: Probe, spread: np.ndarray, side: int) -> np.ndarray:
    """For each column, a round limit where its data stop dead, or NaN. `side` is −1 or 1.

    Were q right, a row would as soon lie at its mirror image beyond the last row, at odds of
    q(image) to q(row). That none does is the evidence. It also arises where the data only fade
    sooner than q does, so the edge must hold as many rows as the next ones in predict.
    """
    x, weights = data.x, data.weights
    is_used, total = weights > 0, weights.sum(0)
    edge = side * np.where(is_used, side * x, -np.inf).max(0)
    depth = np.where(is_used, side * (edge - x), np.inf)
    order = np.argsort(depth, axis=0)
    ranks = np.argmax(np.take_along_axis(weights, order, 0).cumsum(0) > _EDGE_ROWS * total**0.5, 0)
    columns = np.arange(x.shape[1])
    last, inner = order[0], order[ranks, columns]
    width = depth[inner, columns]

    # The mirror stands half a gap beyond the last row, so that rounded data do not seem cut.
    gap = np.minimum(np.where(depth > 0, depth, np.inf).min(0), spread)
    odds = np.nan_to_num(probe(side * (2 * depth + gap))[0], nan=-np.inf)
    evidence = np.sum(weights * np.logaddexp(0, odds), 0, where=is_used)
    # Fading is plainest at the very edge, so a row, or its image, counts more the nearer it is.
    nearness = weights * np.nan_to_num(abs(depth / width - 1), nan=1)
    held = np.sum(nearness, 0, where=depth <= width)
    # A fit that is astray may rise steeply towards the edge, which is no sign of fading data.
    images = nearness * np.exp(np.minimum(probe(side * 2 * (depth - width))[0], 0))
    predicted = np.sum(images, 0, where=(depth > width) & (depth <= 2 * width))
    is_cut = (evidence > _EVIDENCE + np.log(2 * len(columns))) & (predicted < _FADING * held)

    reach = _GAPS * width / (_EDGE_ROWS * total**0.5)

    # A density may also end by itself, in a NaN or −inf, where its support says that it goes on.
    limit = (data.upper if side > 0 else data.lower)[last, columns]
    beyond = probe(np.broadcast_to(side * _WALL * spread, x.shape))[0][last, columns]
    has_wall = np.isinf(limit) & ~np.isfinite(beyond)
    is_cut, reach = is_cut | has_wall, np.where(has_wall & ~is_cut, _WALL * spread, reach)
    # A rule whose weight falls towards 0 across the edge expects the data to end there.
    rule_weight = probe(np.zeros(x.shape))[1]
    is_cut &= rule_weight[last, columns] > rule_weight[inner, columns] / 2
    is_cut &= (total >= _FEWEST_ROWS) & (edge != limit)
    ends = np.sort([edge, edge + side * np.minimum(reach, abs(limit - edge))], axis=0).T
    return np.array([_roundest(*e) if cut else np.nan for e, cut in zip(ends, is_cut, strict=True)])


def _kinks(data: _Data, probe: Probe, spread: np.ndarray) -> np.ndarray:
    """For each column, a place where log q or its slope jumps and q is not negligible, or NaN.

    From each of some rows, a grid zooms in on the largest fourth difference of log q. Where log q
    is smooth, that soon falls to rounding.
    """
    used = np.flatnonzero(data.weights.any(1))
    rows = used[np.linspace(0, len(used) - 1, min(len(used), _SEARCHES)).astype(int)]
    shifts = np.zeros(data.x.shape)

    def at(points: np.ndarray) -> list[np.ndarray]:
        shifts[rows] = points
        return [values[rows] for values in probe(shifts)]

    def bends(centre: np.ndarray, step: np.ndarray) -> np.ndarray:
        fourth = np.diff([at(points)[0] for points in centre + step * _GRID], 4, axis=0)
        fourth[~np.isfinite(fourth)] = np.nan
        return abs(fourth - np.median(np.nan_to_num(fourth), axis=0))

    step = np.geomspace(*_FIRST_STEPS, len(rows))[:, None] * spread
    centre, is_found = np.zeros(step.shape), data.weights[rows] > 0
    noise = np.nan_to_num(bends(centre, _NOISE_STEP * spread))
    rounding = np.maximum(_ROUNDING, _STANDS_OUT * np.quantile(noise, _NOISE_LEVEL, axis=(0, 1)))
    for _ in range(_ZOOMS):
        fine = np.nan_to_num(bends(centre, step))
        is_found &= fine.max(0) > rounding
        if is_found.sum(0).max() < _FEWEST_FINDS:
            return np.full(len(spread), np.nan)
        centre += step * _GRID[2:-2].ravel()[fine.argmax(0)]
        last, step = step, np.maximum(step / _ZOOM, _FINEST * spread)
    is_found &= fine.max(0) > _STANDS_OUT * np.median(fine, axis=0)
    is_found &= bends(centre, _COARSER * last).max(0) < _PERSISTS * _COARSER * fine.max(0)
    ratio, rule_weight = at(centre)
    is_found &= ratio > -np.log(len(used))
    is_found &= rule_weight > _NO_WEIGHT * np.nanmedian(at(0 * centre)[1], axis=0)
    places = np.take_along_axis(data.x[rows] + centre, is_found.argmax(0)[None], 0)[0]
    return np.where(is_found.sum(0) >= _FEWEST_FINDS, places, np.nan)


def _examine(posterior: Posterior, site: DataSite, z: np.ndarray) -> xr.Dataset | None:
    target, design = posterior.problem.target, posterior.problem.design
    shifts = np.zeros(site.num_entries)
    traced = trace(partial(_entries, target, site.name), None, z, shifts)
    data, is_gaussian, is_vector = traced.entry("data", z, shifts)
    if data is None:
        return None

    def probe(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shifts = np.where(data.weights > 0, shifts, 0)
        ratios, weights = traced.entry("probe", z, shifts.ravel())
        is_inside = (data.lower <= data.x + shifts) & (data.x + shifts <= data.upper)
        return np.where(is_inside, ratios, np.nan), weights

    # Each row counts as its copies do, and the rows of a cluster count as one between them.
    counts = design.counts[site.rows, None] * (data.weights > 0)
    weights = counts * data.weights * counts.sum() / np.sum(counts * data.weights)
    data = data._replace(weights=weights * min(design.num_units / design.counts.sum(), 1))
    seen = np.ma.masked_where(~(data.weights > 0), data.x)
    spread = np.array([_spread(column.compressed()) for column in seen.T])
    found = {
        "lower_cut": _cuts(data, probe, spread, -1),
        "upper_cut": _cuts(data, probe, spread, 1),
        "kink": np.nan * spread if is_gaussian else _kinks(data, probe, spread),
        "lower": data.lower.min(0),
        "upper": data.upper.max(0),
        "is_vector": np.full(len(spread), is_vector),
        "site": np.full(len(spread), site.name),
    }
    return xr.Dataset({name: ("column", values) for name, values in found.items()})


def _spread(x: np.ndarray) -> float:
    """The interquartile range, or some other scale if most values are tied."""
    return (np.ptp(np.quantile(x, [0.25, 0.75])) or np.ptp(x) or 1.0) if len(x) else 1.0


def _smooth_sites(target: Target, z: np.ndarray) -> list[DataSite]:
    """The sites whose rule reads derivatives. Finding them neither runs the model nor compiles."""
    if not any(site.kind == "score" for site in target.sites):
        return []
    scoring = jax.eval_shape(lambda: target.traced.program.call(target.traced.data, "scoring", z))
    by_site = zip(target.sites, scoring, strict=True)
    return [site for site, (_, forms, _) in by_site if any(form.is_smooth for form in forms)]


@np.errstate(all="ignore")
def smoothness_check(record: Record, posterior: Posterior) -> xr.Dataset:
    """The cuts and a kink in each column of each site that a rule differentiates, or NaN for none.

    The result is empty if there is no such site, and has a `reason` if they could not be checked.
    """
    target = posterior.problem.target
    # A mean of the draws could lie between two modes.
    z = posterior.draws.flat[np.argmin(posterior.draws.energy)]
    if not (sites := _smooth_sites(target, z)):
        return xr.Dataset()
    if not is_unchanged(target):
        return xr.Dataset(attrs={"reason": CHANGED})
    found = [part for site in sites if (part := _examine(posterior, site, z))]
    return xr.concat(found, "column") if found else xr.Dataset()


def _support(lower: np.ndarray, upper: np.ndarray, is_vector: bool) -> str:
    """A constraint with these limits, as code."""
    limits = [f"np.array({x.tolist()})" if np.any(x != x[0]) else str(x[0]) for x in (lower, upper)]
    text = ", ".join(limits).replace("inf", "np.inf")
    is_long = len(lower) > _LIMITS_LISTED and "array" in text
    entry = f"constraints.interval({'lower_limits, upper_limits' if is_long else text})"
    return f"constraints.independent({entry}, 1)" if is_vector else entry


def _site_notices(name: str, found: xr.Dataset) -> list[str]:
    def places(*kinds: str) -> str:
        column = " in column {}" * (found.sizes["column"] > 1)
        pairs = (pair for kind in kinds for pair in enumerate(found[kind].values))
        return some_of([f"{x:.4g}{column.format(j)}" for j, x in pairs if not np.isnan(x)])

    normalised = "normalised distribution, scored by gb.rules.Log() or gb.rules.CRPS()"
    # A kink sends the fit astray, which can make the data look cut.
    if places("kink"):
        return [
            f"The log density at site '{name}' has a kink or a jump, at {places('kink')}. A rule "
            "that reads derivatives is not proper there, so the estimates may be far off. Use a "
            f"{normalised}; or round the kink off, as by jnp.sqrt(r**2 + c**2) for abs(r), with c "
            "about a fifth of the sd of r."
        ]
    if not (cuts := places("lower_cut", "upper_cut")):
        return []
    lower, upper = (found[f"{end}_cut"].fillna(found[end]).values for end in ("lower", "upper"))
    support = _support(lower, upper, bool(found["is_vector"].any()))
    return [
        f"The data at site '{name}' stop dead at about {cuts}, inside the support of q. A rule "
        "that reads derivatives is not proper there, so the estimates may be far off. If the "
        "data were cut, use gb.rules.Hyvarinen() and give q the support "
        f"{support}, by support= in gb.Unnormalized or by truncating a NumPyro "
        f"distribution. Otherwise use a {normalised}."
    ]


def smoothness_notices(found: xr.Dataset, record: Record) -> list[str]:
    if reason := found.attrs.get("reason"):
        return [f"The score could not be checked for cuts and kinks. {reason}"]
    sites = found["site"].values if found else np.array([])
    by_site = ((name, found.isel(column=sites == name)) for name in dict.fromkeys(sites))
    return [notice for name, columns in by_site for notice in _site_notices(name, columns)]
