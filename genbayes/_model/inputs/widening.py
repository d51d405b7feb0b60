"""Numbers and labels in any container, as a NumPy array of the widest type of their kind."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64}


def as_array(values: Any) -> np.ndarray:
    """A copy as float64, int64 or bool, with missing entries as NaN. Text stays text."""
    if np.ma.is_masked(values):
        values = np.where(values.mask, np.array(None), values.data)
    array = np.array(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy spells out any number that stands beside text, so NaN would become "nan".
        entries = np.array(values, object)
        array = array if all(isinstance(entry, str) for entry in entries.flat) else entries
    if array.dtype == object:
        array[pd.isna(array)] = np.nan
        if all(isinstance(entry, Real | np.bool_) for entry in array.flat):
            array = np.array(array.tolist())
    return array.astype(_WIDEST.get(array.dtype.kind, array.dtype), copy=False)
