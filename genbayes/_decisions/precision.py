"""Evaluate known input in double precision, with clear errors, and leave traced input to JAX."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from genbayes._scoring.arrays import Array, is_traced

# A closed form runs one operation at a time, each compiled once for all calls. A quadrature has too
# many operations for that, and is compiled whole.
_LONGEST_UNCOMPILED = 150


def in_float64(function: Callable[..., Array], *args: Any, failure: str) -> Array:
    """Return `function(*args)` as a float64 NumPy array, or as it is if anything is traced.

    A known result that holds NaN raises a ValueError with the message `failure`.
    """
    # NumPyro broadcasts its parameters implicitly.
    with jax.numpy_rank_promotion("allow"):
        # Under jit, even arithmetic on constants is traced.
        result = None if is_traced(args, jnp.add(0, 0)) else _evaluate_if_known(function, args)
        if result is None:
            return function(*args)
    failed = np.argwhere(np.isnan(result))
    if len(failed):
        where = f" This happened first at index {failed[0].tolist()}." if result.ndim else ""
        raise ValueError(failure + where)
    return result[()]


def _evaluate_if_known(function: Callable[..., Array], args: Any) -> Array | None:
    """The result, or None if a tracer of `grad` or `vmap` hides in the function's closure."""
    with jax.enable_x64():
        traced = jax.make_jaxpr(lambda: function(*_as_float64(args)))()
        if is_traced(traced.consts):
            return None
        run = partial(jax.core.eval_jaxpr, traced)
        is_long = len(traced.eqns) > _LONGEST_UNCOMPILED
        return np.asarray((jax.jit(run) if is_long else run)(traced.consts)[0])


def _as_float64(value: Any) -> Any:
    """A copy in float64, because JAX remembers the precision at which it has traced an array."""
    if isinstance(value, dist.Distribution):
        # Not as a pytree, which loses any attribute that the class has not declared.
        converted = copy.copy(value)
        vars(converted).update({name: _as_float64(part) for name, part in vars(value).items()})
        return converted
    if isinstance(value, np.ndarray | np.floating | jax.Array):
        is_known_float = value.dtype.kind == "f" and not is_traced(value)
        return np.array(value, dtype=float) if is_known_float else value
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(_as_float64, value, is_leaf=lambda part: part is not value)
