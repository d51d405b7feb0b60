"""Names for the functions that configure a rule, which are the same in every process."""

import functools
import hashlib
import re
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from genbayes._scoring.arrays import is_traced

# How far to follow functions that call functions; it also ends a recursion.
_DEPTH = 6


def describe(setting: Any) -> str:
    """A setting as text. A function that is no rule gets a digest, since lambdas share a name."""
    if isinstance(setting, np.generic):
        setting = setting.item()
    if not callable(setting) or hasattr(setting, "is_local"):
        return repr(setting)
    digest = hashlib.sha256(_content(setting, _DEPTH).encode()).hexdigest()[:8]
    return f"{getattr(setting, '__name__', type(setting).__name__)}#{digest}"


def _content(value: Any, depth: int) -> str:
    if depth == 0 or is_traced(value):
        return ""
    if isinstance(value, np.ndarray | jax.Array):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        code = value.__code__
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = [value.__globals__[name] for name in code.co_names if name in value.__globals__]
        value = [code, value.__defaults__, *cells, *read]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, functools.partial):
        value = [value.func, *value.args, *value.keywords.items()]
    if isinstance(value, list | tuple):
        return ",".join(_content(part, depth - 1) for part in value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
