"""Checks on the plain options that users give to verbs and selectors."""

import numpy as np


def check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_count(name: str, value: object, least: int, most: float = np.inf) -> None:
    if type(value) is bool or not (isinstance(value, int | np.integer) and least <= value <= most):
        bounds = f"at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}, not {value!r}.")
