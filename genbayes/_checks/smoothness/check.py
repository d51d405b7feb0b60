"""Whether a rule that reads derivatives of log q meets a cut in the data, or a kink in log q.

Such a rule comes from integrating by parts, which drops a term at either. Both show in ratios of q
along one coordinate at a time, so this check needs no normaliser.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record
from genbayes._checks.replication import CHANGED, is_unchanged
from genbayes._checks.smoothness.columns import Columns
from genbayes._checks.smoothness.cuts import find_cuts
from genbayes._checks.smoothness.kinks import find_kinks
from genbayes._compiling.tracing import trace
from genbayes._model.sites import Observed
from genbayes._model.target import DataSite, Target, some_of
from genbayes._scoring import supports
from genbayes._scoring.distributions import as_density

# A notice spells out the limits of a vector up to this length.
_LIMITS_LISTED = 8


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
    data = Columns(*map(table, (x, weights, *supports.bounds(q.support))))
    return {
        "data": (data, q.is_gaussian, q.support.event_dim > 0),
        "probe": (table(ratios), table(site.fn.rule._derivative_weight(q, moved))),
    }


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
        "lower_cut": find_cuts(data, probe, spread, -1),
        "upper_cut": find_cuts(data, probe, spread, 1),
        "kink": np.nan * spread if is_gaussian else find_kinks(data, probe, spread),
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
