"""Predictions that treat new rows as the fit treated its own.

A model may standardise a covariate or number its groups, and then reads each row in the light of
the others. That happens in NumPy, out of sight, so it is found by experiment: the new rows are run
once among the fitted rows and once among copies of themselves, and the fitted rows likewise.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._compiling.indexing import check_ranges
from genbayes._compiling.tracing import trace
from genbayes._model.call import Call
from genbayes._model.factors import Factor
from genbayes._model.messages import Site, arrays_in, unwrap
from genbayes._model.predicting import new_rows
from genbayes._model.predicting.simulation import Values, as_key, fitted_value, predictor
from genbayes._model.target import Target
from genbayes._model.visits import Visit
from genbayes._scoring.unnormalized import Unnormalized

# By site, the arrays that settle its prediction: a distribution's parameters, or a value.
Forecast = dict[str, list[np.ndarray]]

# Sums in another order differ by less than these: as a share of a value, or of the largest value.
_RELATIVE_ERROR = 1e-9
_ERROR_NEAR_ZERO = 1e-12

_READS_OTHER_ROWS = (
    "The prediction for a row depends on which other rows are given with it, so the new rows "
    "would not be treated as the fitted ones were. The model takes a summary of its rows, as in "
    "(x - x.mean()) / x.std(), or numbers labels that the fit has not seen. Do that before the "
    "fit, and pass the result, or the fitted rows' mean and sd, as arguments."
)
_NOTHING = (
    "The model predicts nothing: the data sites {} cannot be simulated, as a bare factor or a "
    "density with no sampler cannot. Use one of gb.families, give your Unnormalized a sample "
    "method, or record what you want with numpyro.deterministic."
)


def _arrays_behind(site: Site) -> list[Any]:
    if site["type"] == "deterministic":
        return list(arrays_in("", site["value"]).values())
    if isinstance(fn := unwrap(site["fn"]), Factor):
        fn = fn.prediction if fn.predictive is None else fn.predictive
    # A density with no normaliser is no pytree, and holds its arrays as attributes.
    parts = jax.tree.leaves(getattr(fn, "q", fn))
    inner = jax.tree.leaves([vars(x) if isinstance(x, Unnormalized) else x for x in parts])
    return [jnp.asarray(x) for x in inner if isinstance(x, np.ndarray | jax.Array | float)]


def _forecast(draw: Values, call: Call) -> Forecast | Exception:
    """What the model would predict from at one draw, or why it cannot run on these arguments."""

    def run(_: None, values: dict[str, jax.Array]) -> dict[str, Any]:
        def choose(visit: Visit, site: Site) -> Any:
            if visit.name in values:
                return fitted_value(values, visit, site)
            # Random values would differ from one run to the next for no reason.
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            value = site["fn"].support.feasible_like(jnp.zeros(shape))
            return value.astype(int if site["fn"].support.is_discrete else float)

        sites = call.run(choose, as_key(jnp.zeros(2, "uint32")))[0]
        kept = [n for n, site in sites.items() if site["type"] in ("sample", "deterministic")]
        return {"all": {name: _arrays_behind(sites[name]) for name in kept if name not in values}}

    try:
        check_ranges(traced := trace(run, None, draw), draw, names=("all",))
        return traced.entry("all", draw)
    except Exception as error:
        return error


def _is_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    size = np.max(abs(1.0 * first), initial=0, where=np.isfinite(first))
    return np.isclose(first, second, _RELATIVE_ERROR, _ERROR_NEAR_ZERO * size, equal_nan=True)


def _ends_agree(first: np.ndarray, second: np.ndarray, end: int, total: int) -> bool:
    """Whether two runs on `total` rows agree on the `end` rows that both begin and end with."""
    if first.shape != second.shape:
        return False
    same, longest = _is_close(first, second), max(first.shape, default=0)
    if longest <= total - end:
        return bool(same.all())
    same = np.moveaxis(same, np.argmax(same.shape), 0)
    # Lags shorten the series. A row at the edge reads its neighbour on one side only.
    count = min(longest - total, 0) + end
    return bool(np.all(same[:count] | same[-count:]))


def _is_union(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> bool:
    """Whether a run on two sets of rows has the values of each alone, in whatever order."""
    if first.shape == second.shape == both.shape:
        return bool(np.all(_is_close(first, both) & _is_close(second, both)))
    apart = np.sort(np.append(first, second))
    return apart.size == both.size and bool(_is_close(apart, np.sort(both, None)).all())


def _is_unmoved(alone: Forecast | Exception, joined: Forecast | Exception, total: int) -> bool:
    """Whether adding rows, up to `total`, has changed nothing for the fitted ones."""
    if isinstance(alone, Exception) or isinstance(joined, Exception):
        return False
    before, after = jax.tree.leaves(alone), jax.tree.leaves(joined)

    def is_extended(old: np.ndarray, new: np.ndarray) -> bool:
        sizes = zip(old.shape, new.shape, strict=False)
        fits = old.ndim == new.ndim and all(now in (then, total) for then, now in sizes)
        return fits and bool(_is_close(old, new[tuple(map(slice, old.shape))]).all())

    has_rows = any(total in array.shape for array in after)
    return (
        has_rows and len(before) == len(after) and all(map(is_extended, before, after, strict=True))
    )


def _needs_fitted_rows(target: Target, call: Call, draw: Values, counts: tuple[int, int]) -> bool:
    """Whether these new rows must be run after the fitted ones. If that fails too, it raises."""
    old, new = np.split(np.arange(total := sum(counts)), counts[:1])

    def on(*rows: np.ndarray) -> Forecast | Exception:
        stacked = new_rows.rearranged(call, target.call, counts, np.concatenate(rows))
        return _forecast(draw, stacked)

    def predicted(*runs: Any) -> Iterator[tuple[np.ndarray, ...]]:
        """The arrays behind the data sites, or behind all sites if those give nothing, by run."""
        names = [site.name for site in target.sites if site.name in runs[0]] or runs[0]
        for name in names:
            yield from zip(*(run.get(name, ()) for run in runs), strict=False)

    def is_unaffected(rows: np.ndarray, others: np.ndarray) -> bool | None:
        """Whether `others` change nothing for `rows`; None if the model cannot run on so many."""
        mixed = on(rows, others, others, rows)
        alone = on(rows, np.resize(rows, 2 * len(others)), rows)
        if isinstance(mixed, Exception) or isinstance(alone, Exception):
            return None if isinstance(mixed, Exception) and isinstance(alone, Exception) else False
        return all(_ends_agree(a, b, len(rows), 2 * total) for a, b in predicted(mixed, alone))

    stands_alone = is_unaffected(new, old)
    if stands_alone is None or (stands_alone and is_unaffected(old, new) is not False):
        return False
    # The model may only have sorted, filtered or regrouped its rows.
    runs = on(old), on(new), on(old, new)
    all_ran = not any(isinstance(run, Exception) for run in runs)
    if all_ran and all(_is_union(*arrays) for arrays in predicted(*runs)):
        return False
    if not _is_unmoved(runs[0], runs[2], total):
        raise ValueError(_READS_OTHER_ROWS)
    return True


def _last_rows(counts: list[tuple[int, int]], value: jax.Array) -> jax.Array:
    """The new rows alone, from a value that was predicted for the fitted rows and then those."""
    starts = {old + new: old for old, new in counts}
    return value[tuple(slice(starts.get(size), None) for size in value.shape)]


def predict(target: Target, call: Call, draws: Values, rng: np.random.Generator) -> Values:
    """The sites that each draw of the latent sites predicts under `call`."""
    call = new_rows.conformed(call, target.call)
    draw = {name: draws[name][0] for name in target.layout}
    site_rows = {site.rows.stop - site.rows.start for site in target.sites}
    joined = []
    try:
        for counts in new_rows.row_counts(call, target.call, site_rows):
            if _needs_fitted_rows(target, call, draw, counts):
                call = new_rows.rearranged(call, target.call, counts, np.arange(sum(counts)))
                joined.append(counts)
        predictions = predictor(target, call, draws, partial(_last_rows, joined))(draws, rng)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        if lost := new_rows.lost_columns(call, target.call):
            cause = f"The new rows lack the columns {lost}, which the fit had."
            raise ValueError(f"{error} {cause}") from error
        raise
    if not predictions:
        raise ValueError(_NOTHING.format([site.name for site in target.sites]))
    return predictions
