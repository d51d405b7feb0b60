"""Data as people hold it, copied into the arrays that a model receives."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np
import pandas as pd

_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64}


class Frame(np.lib.mixins.NDArrayOperatorsMixin):
    """A data frame as a model sees it: `df["x"]`, `df.x`, and a matrix for `df @ b`."""

    def __init__(self, columns: dict[Any, np.ndarray]) -> None:
        self._columns = columns

    @property
    def columns(self) -> list[Any]:
        return list(self._columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    @property
    def values(self) -> np.ndarray:
        text = [name for name, column in self._columns.items() if column.dtype.kind not in "bif"]
        if text:
            raise ValueError(
                f"The data frame is used as a matrix, but its columns {text} are not numbers. "
                "Select the numeric columns, or encode these with pandas.get_dummies."
            )
        return np.column_stack(list(self._columns.values()))

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.values, dtype)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return Frame({name: self[name] for name in key})
        if isinstance(key, slice | np.ndarray):
            return Frame({name: column[key] for name, column in self._columns.items()})
        if isinstance(key, tuple):
            return self.values[key]
        if key not in self._columns:
            raise KeyError(f"The data frame has no column {key!r}. It has {self.columns}.")
        return self._columns[key]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in self._columns:
                return self._columns[name]
            if hasattr(np.ndarray, name):
                return getattr(self.values, name)
        raise AttributeError(f"The data frame has no column {name!r}.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.to_numpy(dtype)

    def __jax_array__(self) -> jax.Array:
        return jax.numpy.asarray(self.values)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        inputs = tuple(x.values if isinstance(x, Frame) else x for x in inputs)
        if any(isinstance(x, jax.Array) for x in inputs):
            ufunc = getattr(jax.numpy, ufunc.__name__)
        return getattr(ufunc, method)(*inputs, **kwargs)


class Labels(list[str]):
    """A list of text that compares with one label as an array would, and not as simply unequal."""

    def __eq__(self, other: object) -> Any:
        return np.array(self) == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)


def as_array(values: Any) -> np.ndarray:
    """A copy as float64, int64 or bool, with missing entries as NaN. Text stays text."""
    if np.ma.is_masked(values):
        values = np.where(values.mask, np.array(None), values.data)
    array = np.array(values)
    if array.dtype == object:
        missing = np.asarray(pd.isna(array))
        if all(isinstance(entry, Real | np.bool_) for entry in array[~missing]):
            array = np.array(np.where(missing, np.nan, array).tolist())
    return array.astype(_WIDEST.get(array.dtype.kind, array.dtype), copy=False)


def _is_data(sequence: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a list or tuple is one array of numbers, and not a container or a shape."""
    if isinstance(sequence, tuple) and not any(isinstance(x, float) for x in sequence):
        return False
    if all(isinstance(x, Real | np.bool_) or x is None or x is pd.NA for x in sequence):
        return not sequence or any(x is not None for x in sequence)
    if all(isinstance(x, list | tuple) for x in sequence):
        return len({len(x) for x in sequence}) == 1 and all(_is_data(list(x)) for x in sequence)
    rows = all(isinstance(x, np.ndarray) for x in sequence)
    return rows and len({(x.shape, x.dtype) for x in sequence}) == 1


def copy_argument(value: Any) -> Any:
    """A private copy of one argument of a model, with every array in it widened."""
    if isinstance(value, jax.Array):
        narrow = jax.numpy.issubdtype(value.dtype, np.number)
        return jax.device_put(as_array(value)) if narrow else value
    if isinstance(value, np.generic):
        return as_array(value)[()]
    if hasattr(value, "columns") and hasattr(value, "__array__"):
        return Frame({name: as_array(value[name]) for name in value.columns})
    if type(value) is dict:
        return {key: copy_argument(entry) for key, entry in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(copy_argument, value))
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value) and value:
        # The labels of rows repeat, whereas a list of column names does not.
        return Labels(value) if len(set(value)) < len(value) else list(value)
    if isinstance(value, list | tuple):
        return as_array(value) if _is_data(value) else type(value)(map(copy_argument, value))
    if isinstance(value, Mapping):
        return Frame({name: as_array(value[name]) for name in value}) if _is_table(value) else value
    return as_array(value) if hasattr(value, "__array__") else value


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    return bool(mapping) and all(hasattr(entry, "__array__") for entry in mapping.values())


def check_indexes(*inputs: Any) -> None:
    """Refuse pandas inputs that line up one way by position and another by label."""
    seen: dict[int, pd.Index] = {}
    for leaf in jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, list) and _is_data(x)):
        if not isinstance(leaf, pd.Series | pd.DataFrame):
            continue
        first = seen.setdefault(len(leaf), leaf.index)
        if not first.equals(leaf.index):
            raise ValueError(
                f"Two pandas inputs have {len(leaf)} rows but different indexes "
                f"({list(first[:3])}, ... and {list(leaf.index[:3])}, ...), so it is ambiguous "
                "whether rows match by position or by label. Align them with .loc or .reindex, "
                "or pass .to_numpy() to match by position."
            )
