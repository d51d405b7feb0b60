"""Checks on the settings that users give to losses, rules, families, selectors and verbs."""

from numbers import Real
from typing import Any

import numpy as np

from genbayes._scoring.arrays import as_floats, is_traced


def require_between(name: str, value: Any, lower: float, upper: float = np.inf) -> None:
    """Refuse a setting outside an open interval. A traced one cannot be checked, and passes."""
    if not is_traced(value) and not np.all((as_floats(value) > lower) & (as_floats(value) < upper)):
        where = f"above {lower:g}" if upper == np.inf else f"between {lower:g} and {upper:g}"
        raise ValueError(f"{name} must be finite and strictly {where}, but is {value}.")


def require_nonnegative(name: str, value: Any) -> None:
    """Refuse a setting that is negative or NaN. A traced one cannot be checked, and passes."""
    if not is_traced(value) and not np.all(as_floats(value) >= 0):
        raise ValueError(f"{name} must be 0 or more, but is {value}.")


def check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_count(name: str, value: object, least: int, most: float = np.inf) -> None:
    if type(value) is bool or not (isinstance(value, int | np.integer) and least <= value <= most):
        bounds = f"at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}, not {value!r}.")


def check_level(level: Any) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
