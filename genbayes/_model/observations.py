"""Checks on what a data site observes, shared by factors and observed sample sites."""

from typing import Any, NoReturn

import jax
import numpy as np
from numpyro.distributions.constraints import Constraint

from genbayes._model.inputs.widening import as_array
from genbayes._scoring.arrays import is_traced, namespace, require_constant
from genbayes._scoring.supports import contains, is_sphere


def is_concrete(*values: Any) -> bool:
    return not is_traced(*values)


def as_observed(name: str, obs: Any) -> Any:
    """`obs` as a NumPy array of numbers, unless it is being traced."""
    if not is_concrete(obs if isinstance(obs, jax.Array) else None):
        return obs
    array = as_array(obs)
    if array.dtype.kind not in "bif":
        raise ValueError(
            f"Site '{name}' observes values that are not numbers, such as {array.flat[0]!r}. "
            "Encode them first, for example with pandas.factorize."
        )
    return array


def inside(obs: Any, support: Constraint) -> Any:
    """Whether each observation is finite and in the support; NumPy unless `obs` is traced."""
    xp = namespace(obs)
    valid = xp.isfinite(obs).all(tuple(range(-min(support.event_dim, obs.ndim), 0)))
    if not is_concrete(support):
        return valid
    with np.errstate(invalid="ignore"), jax.ensure_compile_time_eval():
        return valid & xp.asarray(contains(support, obs) if is_sphere(support) else support(obs))


def first_rows(flags: np.ndarray) -> str:
    """The first flagged indexes of the leading axis, for a message."""
    rows = np.flatnonzero(np.reshape(flags, (len(np.atleast_1d(flags)), -1)).any(1))
    listed = ", ".join(map(str, rows[:5])) + (f" and {len(rows) - 5} more" * (len(rows) > 5))
    return f"row{'s' * (len(rows) > 1)} {listed}"


def refuse_observations(name: str, obs: np.ndarray, bad: np.ndarray, support: str) -> NoReturn:
    if not np.isfinite(obs).all() and not np.isfinite(_flagged(obs, bad)).all():
        raise ValueError(
            f"Site '{name}' observes NaN or infinity in {first_rows(bad)}. Drop those rows, or "
            "leave them out with numpyro.handlers.mask(mask=np.isfinite(obs))."
        )
    raise ValueError(
        f"Site '{name}' observes values outside its support, {support}, in {first_rows(bad)}. "
        "Recode the data, or choose a loss or distribution that suits them."
    )


def _flagged(obs: np.ndarray, bad: np.ndarray) -> np.ndarray:
    return obs[bad] if obs.shape[: bad.ndim] == bad.shape else obs


def check_observations(name: str, obs: Any, valid: Any, mask: Any, support: Constraint) -> None:
    """Raise at once where the values are known. Traced ones are left to `Target`'s checks."""
    if is_concrete(valid, mask):
        bad = ~np.asarray(valid) & (True if mask is None else np.asarray(mask))
        if bad.any():
            refuse_observations(name, obs, bad, str(support))


def refuse_shapes(name: str, what: str, shape: tuple[int, ...], other: str) -> NoReturn:
    raise ValueError(
        f"At site '{name}', {what} has shape {shape}, but {other}, so observations would be "
        "counted more than once or matched wrongly. Give one value per observation: drop an "
        "axis of length 1 with .squeeze(), and do not sum over the rows."
    )


def broadcasts_to(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


def require_fixed_weight(name: str, what: str, value: Any) -> Any:
    return require_constant(
        value,
        f"The {what} of site '{name}' depends on a parameter. With no normaliser to hold it up, "
        f"a learned {what} collapses to 0. Fix it, let a selector choose eta, or learn it in "
        "gb.ExtendedLikelihood, which is normalised.",
    )
