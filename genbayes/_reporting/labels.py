"""Labels as people hold them, turned into arrays that xarray can index by."""

from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

# The only units of time that pandas and xarray hold, with their names in a netCDF file.
TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# From here on, float64 gives one value to neighbouring integers.
_FIRST_ROUNDED = 2.0**53


def in_unit(times: np.ndarray, unit: str) -> np.ndarray | None:
    """Dates or durations in another unit, or None if that would change any of them."""
    # NumPy refuses to measure months in seconds, and some of its versions notice an overflow.
    with suppress(TypeError, OverflowError):
        converted = times.astype(f"{times.dtype.kind}8[{unit}]", casting="same_kind")
        if np.array_equal(converted.astype(times.dtype), times, equal_nan=True):
            return converted
    return None


def _as_text(labels: Iterable[Any]) -> np.ndarray:
    return np.array([str(label) for label in labels], str)


def _as_times(times: np.ndarray) -> np.ndarray:
    own, _ = np.datetime_data(times.dtype)
    for unit in [own] if own in TIME_UNITS else TIME_UNITS:
        if (converted := in_unit(times, unit)) is not None:
            return converted
    return _as_text(times)


def as_labels(labels: Any) -> np.ndarray:
    """A vector of booleans, real numbers, NumPy times or text. Any other label becomes its text."""
    if not hasattr(labels, "__array__"):
        labels = list(labels)
        if any(isinstance(x, tuple | list | bytes) or getattr(x, "ndim", 0) for x in labels):
            return _as_text(labels)
    array = np.array(labels)
    kind = array.dtype.kind
    if array.ndim != 1 or kind not in "biufmMU":
        return _as_text(array.tolist())
    if kind in "mM":
        return _as_times(array)
    if kind == "f":
        # pandas and netCDF share only two sizes of float.
        array = array if array.itemsize == np.float32().itemsize else array.astype(float)
        is_large = (abs(array) >= _FIRST_ROUNDED).any()
        if is_large and any(isinstance(label, Integral) for label in labels):
            return _as_text(labels)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
