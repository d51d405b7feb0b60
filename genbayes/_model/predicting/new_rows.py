"""The arguments of a prediction, set beside those of the fit: row by row, and column by column."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import pandas as pd

from genbayes._model.call import Call
from genbayes._model.inputs.arguments import TextList, copy_argument
from genbayes._model.inputs.frames import Column, Frame, to_pandas


def _by_name(call: Call) -> dict[Any, Any]:
    """The arguments by name, or by position where they have none."""
    parameters = inspect.signature(call.model).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {names[i] if i < len(names) else i: x for i, x in enumerate(call.args)} | call.kwargs


def _is_record(value: Any) -> bool:
    """Whether this is a namespace or a dataclass of data, and not a loss or the like to call."""
    holds_data = is_dataclass(value) and hasattr(value, "__dict__") and not callable(value)
    return holds_data or isinstance(value, SimpleNamespace)


def _combined(new: Call, old: Call, combine: Callable[[Any, Any], Any]) -> Call:
    """`new`, with `combine(value, fitted value)` in place of each value that the fit had too."""

    def within(value: Any, fitted: Any) -> Any:
        if type(value) is type(fitted) and _is_record(value):
            fields = within(*(copy_argument(dict(vars(x))) for x in (value, fitted)))
            value = copy.copy(value)
            vars(value).update(fields)
            return value
        if isinstance(value, Frame) and isinstance(fitted, dict):
            value = dict(value.items())
        if isinstance(value, dict) and isinstance(fitted, dict):
            return type(value)({key: within(x, fitted.get(key)) for key, x in value.items()})
        is_container = isinstance(value, tuple | list) and not isinstance(value, TextList)
        if is_container and type(fitted) is type(value) and len(value) == len(fitted):
            return getattr(value, "_make", type(value))(map(within, value, fitted, strict=True))
        return value if value is None or fitted is None else combine(value, fitted)

    named = within(_by_name(new), _by_name(old))
    args = tuple(named.values())[: len(new.args)]
    return replace(new, args=args, kwargs={name: named[name] for name in new.kwargs})


def _with_fitted_categories(values: pd.Series, fitted: pd.Series) -> pd.Series:
    if not isinstance(fitted.dtype, pd.CategoricalDtype):
        return values
    known = list(fitted.cat.categories)
    unseen = pd.Index(values.dropna().unique().tolist()).difference(known, sort=False)
    return values.astype(object).astype(pd.CategoricalDtype([*known, *unseen], fitted.cat.ordered))


def _conformed(value: Any, fitted: Any) -> Any:
    if isinstance(value, Column) and isinstance(fitted, Column):
        return Column.of(_with_fitted_categories(to_pandas(value), to_pandas(fitted)))
    if isinstance(fitted, Frame) and isinstance(value, dict):
        value = Frame.of(pd.DataFrame({key: x if np.ndim(x) else [x] for key, x in value.items()}))
    if isinstance(fitted, Frame) and isinstance(value, Column):
        # This is one row of a frame, if its labels are the frame's columns.
        labels = [name for name in fitted.columns if name in value.index]
        return value.loc[labels] if len(labels) == len(value) else value
    if not (isinstance(value, Frame) and isinstance(fitted, Frame)):
        return value
    new, old = to_pandas(value), to_pandas(fitted)
    if not (new.columns.is_unique and old.columns.is_unique):
        if not new.columns.equals(old.columns):
            raise ValueError(
                f"The fit had the columns {list(old.columns)}, and the new rows have "
                f"{list(new.columns)}. Names repeat, so give the same columns in the same order."
            )
        return value
    shared = [name for name in old.columns if name in new.columns]
    # Used as a matrix, an unknown column must not take the place of one that is missing.
    extra = [name for name in new.columns if name not in shared and len(shared) == old.shape[1]]
    columns = {name: _with_fitted_categories(new[name], old[name]) for name in shared}
    return Frame(pd.DataFrame(columns | {name: new[name] for name in extra}, new.index))


def conformed(new: Call, old: Call) -> Call:
    """`new`, with each frame's columns in the fit's order, and categories coded as they were."""
    return _combined(new, old, _conformed)


def _pairs(new: Call, old: Call) -> list[tuple[Any, ...]]:
    """Each value among the new arguments, with the value that the fit had in its place."""
    pairs: list[tuple[Any, ...]] = []
    _combined(new, old, lambda *pair: pairs.append(pair))
    return pairs


def lost_columns(new: Call, old: Call) -> list[Any]:
    """The columns that a frame had in the fit, and lacks now."""
    frames = [pair for pair in _pairs(new, old) if all(isinstance(x, Frame) for x in pair)]
    return [name for value, fitted in frames for name in fitted.columns if name not in value]


def _lengths(value: Any, fitted: Any) -> tuple[int, int, int] | None:
    """The fit's number of rows, the new number, and their axis; None if they cannot be stacked."""
    if isinstance(value, Frame) and isinstance(fitted, Frame):
        return len(fitted), len(value), 0
    if not isinstance(fitted, np.ndarray | jax.Array | Frame | TextList) or not np.ndim(fitted):
        return None
    old, new = np.shape(fitted), np.shape(value)
    if new == old[1:]:
        return old[0], 1, 0
    if len(old) != len(new):
        return None
    changed = [axis for axis in range(len(old)) if old[axis] != new[axis]] or [0]
    return (old[changed[0]], new[changed[0]], changed[0]) if len(changed) == 1 else None


def row_counts(new: Call, old: Call, site_rows: set[int]) -> list[tuple[int, int]]:
    """For each set of rows among the arguments, its old length and its new one."""
    counts: dict[int, int] = {}
    for value, fitted in _pairs(new, old):
        if (lengths := _lengths(value, fitted)) and min(lengths[:2]):
            counts[lengths[0]] = max(counts.get(lengths[0], 0), lengths[1])
    # A model with lags has fewer rows than its arguments, which are then the longest ones.
    chosen = sorted(site_rows & counts.keys()) or sorted(counts)[-1:]
    return [(length, counts[length]) for length in chosen]


def rearranged(new: Call, old: Call, counts: tuple[int, int], rows: np.ndarray) -> Call:
    """The call `new` with the given `rows` in each argument that has `counts` old and new rows.

    The fit's rows are numbered first, and the new ones after them.
    """

    def take(value: Any, fitted: Any) -> Any:
        if isinstance(value, int | np.integer) and isinstance(fitted, int | np.integer):
            return len(rows) if (fitted, value) == counts else value
        if (lengths := _lengths(value, fitted)) is None or lengths[0] != counts[0]:
            return value
        if np.ndim(value) < np.ndim(fitted):
            # A single row stands for all the new ones.
            value = np.broadcast_to(value, (counts[1], *np.shape(value)))
        elif lengths[1] != counts[1]:
            return value
        if isinstance(value, Frame | Column) and type(fitted) is type(value):
            return copy_argument(_stacked(to_pandas(fitted), to_pandas(value)).iloc[rows])
        both = np.concatenate([np.asarray(fitted), np.asarray(value)], lengths[2])
        values = np.take(both, rows, lengths[2])
        if isinstance(value, Frame):
            return copy_argument(pd.DataFrame(values, columns=value.columns))
        if isinstance(value, Column):
            return copy_argument(pd.Series(values))
        if isinstance(value, TextList):
            return copy_argument(values.tolist())
        return jax.device_put(values) if isinstance(value, jax.Array) else values

    return _combined(new, old, take)


def _stacked(old: Any, new: Any) -> Any:
    if isinstance(old, pd.DataFrame) and not old.columns.equals(new.columns):
        # Columns that only the new rows have are repeated, which changes nothing in them.
        filler = new.iloc[np.resize(np.arange(len(new)), len(old))].set_axis(old.index)
        old = pd.DataFrame({name: (old if name in old else filler)[name] for name in new})
    return pd.concat([old, new])
