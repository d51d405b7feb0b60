"""Checks on the numbers that configure a loss, a rule or a family."""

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
