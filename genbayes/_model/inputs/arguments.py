"""Data as people hold it, copied into the arrays that a model receives."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np
import pandas as pd

from genbayes._model.inputs.frames import Column, Frame, to_pandas
from genbayes._model.inputs.widening import as_array


class TextList(list[str]):
    """A list of text that compares with one label as an array would, and not as simply unequal."""

    def __eq__(self, other: object) -> Any:
        return np.array(self) == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)


class _NamedArrays(dict[Any, Any]):
    """The arrays of a mapping such as an xarray dataset, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The data have no array {name!r}. They have {list(self)}.")
        return self[name]


def _is_array(sequence: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a list or tuple is one array of numbers, and not a container or a shape."""
    if isinstance(sequence, tuple) and not any(isinstance(x, float) for x in sequence):
        return False
    if all(isinstance(x, Real | np.bool_) or x is None or x is pd.NA for x in sequence):
        return not sequence or any(x is not None for x in sequence)
    if all(isinstance(x, list | tuple) for x in sequence):
        return len({len(x) for x in sequence}) == 1 and all(_is_array(list(x)) for x in sequence)
    rows = all(isinstance(x, np.ndarray) for x in sequence)
    return rows and len({(x.shape, x.dtype) for x in sequence}) == 1


def copy_argument(value: Any) -> Any:
    """A private copy of one argument of a model, with every array in it widened."""
    if isinstance(value, jax.Array):
        narrow = jax.numpy.issubdtype(value.dtype, np.number)
        return jax.device_put(as_array(value)) if narrow else value
    if isinstance(value, np.generic):
        return as_array(value)[()]
    if isinstance(value, Column):
        return value.copy()
    if hasattr(value, "columns") and hasattr(value, "__array__"):
        return Frame.of(to_pandas(value))
    if hasattr(value, "to_frame") and hasattr(value, "std"):
        return Column.of(value if isinstance(value, pd.Series) else pd.Series(as_array(value)))
    if type(value) is dict:
        return {key: copy_argument(entry) for key, entry in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(copy_argument, value))
    if isinstance(value, list) and any(isinstance(entry, str) for entry in value):
        others = [entry for entry in value if not isinstance(entry, str)]
        if all(pd.isna(entry) is True for entry in others):
            return as_array(value) if others else TextList(value)
    if isinstance(value, list | tuple):
        return as_array(value) if _is_array(value) else type(value)(map(copy_argument, value))
    if isinstance(value, Mapping):
        return _NamedArrays(copy_argument(dict(value))) if _is_table(value) else value
    return as_array(value) if hasattr(value, "__array__") else value


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    return bool(mapping) and all(hasattr(entry, "__array__") for entry in mapping.values())


def check_indexes(*inputs: Any) -> None:
    """Refuse pandas inputs that line up one way by position and another by label."""
    seen: dict[int, pd.Index] = {}
    for leaf in jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, list) and _is_array(x)):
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
