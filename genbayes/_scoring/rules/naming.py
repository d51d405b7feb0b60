"""Names for the functions that configure a rule, which are the same in every process."""

import functools
import hashlib
import re
from dataclasses import is_dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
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
    digest = hashlib.sha256(",".join(map(_text, _parts(setting, _DEPTH))).encode()).hexdigest()[:8]
    return f"{getattr(setting, '__name__', type(setting).__name__)}#{digest}"


def traced_settings(function: Any) -> tuple[Any, ...]:
    """The values that a function reads and its name cannot show, because they are being traced."""
    return tuple(part for part in _parts(function, _DEPTH) if isinstance(part, jax.core.Tracer))


def _parts(value: Any, depth: int) -> list[Any]:
    """The code, numbers and arrays that a value is made of."""
    if isinstance(value, FunctionType):
        code = value.__code__
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = [value.__globals__[name] for name in code.co_names if name in value.__globals__]
        value = [code, value.__defaults__, value.__kwdefaults__, *cells, *read]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, functools.partial):
        value = [value.func, *value.args, value.keywords]
    elif isinstance(value, MethodType):
        value = [value.__func__, value.__self__]
    elif isinstance(value, dict):
        value = [*value, *value.values()]
    elif is_dataclass(type(value)) or type(value).__repr__ is object.__repr__:
        value = [type(value), *getattr(value, "__dict__", {}).values()]
    if not isinstance(value, list | tuple):
        return [value]
    return [part for entry in value for part in _parts(entry, depth - 1)] if depth > 1 else []


def _text(part: Any) -> str:
    if isinstance(part, np.ndarray | jax.Array):
        return "" if is_traced(part) else hashlib.sha256(np.asarray(part).tobytes()).hexdigest()
    name = part.__name__ if isinstance(part, ModuleType) else repr(part)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", name)
