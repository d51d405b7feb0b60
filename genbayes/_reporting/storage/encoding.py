"""Arrays in forms that every netCDF reader opens, and that `load` restores exactly."""

import re
from collections.abc import Callable

import numpy as np
import xarray as xr

from genbayes._reporting.labels import TIME_UNITS, in_unit

# The attribute of values that stand in for others. It gives their NumPy type, or the escaping.
_STANDS_FOR = "genbayes_stands_for"
_ESCAPING = "unicode_escape"
# HDF5 ends a text at a null, and UTF-8 has no code for half of a surrogate pair.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def _each(function: Callable[[str], str], texts: np.ndarray) -> np.ndarray:
    return np.array([function(text) for text in texts.flat], str).reshape(texts.shape)


def _encode(variable: xr.Variable) -> xr.Variable:
    values, kind = variable.values, variable.dtype.kind
    if kind in "mM":
        units = TIME_UNITS[np.datetime_data(values.dtype)[0]]
        if kind == "m":
            attrs = {"units": units, "dtype": str(values.dtype)}
        elif in_unit(values, "ns") is None or np.isnat(values).all():
            # By default xarray reads dates as nanoseconds, and fails on a file with any others.
            return xr.Variable(variable.dims, values.astype(str), {_STANDS_FOR: str(values.dtype)})
        else:
            attrs = {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}
        return xr.Variable(variable.dims, values.astype(np.int64), attrs)
    if kind == "V" or values.dtype == np.float16:
        # netCDF has none of JAX's short types, and its C library crashes on reading one.
        return xr.Variable(variable.dims, values.astype("f4"), {_STANDS_FOR: str(values.dtype)})
    if kind in "UO" and any(map(_UNSTORABLE.search, values.flat)):
        escaped = _each(lambda text: text.encode(_ESCAPING).decode(), values)
        return xr.Variable(variable.dims, escaped, {_STANDS_FOR: _ESCAPING})
    return variable


def _decode(variable: xr.Variable) -> xr.Variable:
    if (meaning := variable.attrs.get(_STANDS_FOR)) is None:
        return variable
    if meaning != _ESCAPING:
        return xr.Variable(variable.dims, variable.values.astype(meaning))
    texts = _each(lambda text: text.encode().decode(_ESCAPING), variable.values)
    return xr.Variable(variable.dims, texts)


def _converted(group: xr.Dataset, convert: Callable[[xr.Variable], xr.Variable]) -> xr.Dataset:
    variables = {name: convert(variable) for name, variable in group.variables.items()}
    coords = {name: variables.pop(name) for name in group.coords}
    return xr.Dataset(variables, coords, group.attrs)


def encoded(group: xr.Dataset) -> xr.Dataset:
    """A group as it is written to a file."""
    # How an earlier file stored an array need not suit this one.
    return _converted(group.drop_encoding(), _encode)


def decoded(group: xr.Dataset) -> xr.Dataset:
    """A group as it was before `encoded`, from what xarray reads."""
    return _converted(group, _decode)
