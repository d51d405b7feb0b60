"""Array handling that keeps data in NumPy, where it costs no compilation and can be checked."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array where the value is known, and a JAX array where it is traced.
Array = Any
# A short sum is off by at most this many times eps, so values that are closer count as equal.
ROUNDING_STEPS = 16


def is_traced(*values: Any) -> bool:
    """Whether any of the values is unknown until run time."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*values: Any) -> ModuleType:
    """NumPy if every value is known, and `jax.numpy` otherwise."""
    return jnp if is_traced(*values) else np


def as_floats(value: Any) -> Array:
    """Numbers, booleans, lists, pandas objects or tracers, as an array of floats."""
    return namespace(value).asarray(value, dtype=float)


def with_rank(value: Array, rank: int) -> Array:
    """`value` with leading axes of length one, so that it broadcasts without rank promotion."""
    value = namespace(value).asarray(value)
    return value.reshape((1,) * (rank - value.ndim) + value.shape)


def column(values: Array, rank: int) -> Array:
    """A vector with `rank` more axes of length one, so that it broadcasts in front of a batch."""
    return values.reshape((-1,) + (1,) * rank)


def aligned(*values: Array) -> list[Array]:
    """Return the values with equal numbers of axes. Unlike broadcasting, this repeats no work."""
    rank = max(np.ndim(value) for value in values)
    return [with_rank(value, rank) for value in values]


def nan_unless(valid: Array, values: Array) -> jax.Array:
    """The values, with NaN in them and in their gradient wherever `valid` is false."""
    values, valid = aligned(values, valid)
    # Under jax 0.10, exp of a constant NaN can compile to garbage, so make one at run time.
    zero = 0.0 * jax.lax.stop_gradient(jnp.asarray(values))
    return values * jnp.where(valid, 1.0, zero / zero)


def vmap_leading(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`function`, mapped over this many leading axes of its arguments."""
    for _ in range(axes):
        function = jax.vmap(function)
    return function


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(message: str, value: Array) -> Array:
    return value


@_constant.defjvp
def _refuse_derivative(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(message)


def require_constant(value: Array, message: str) -> Array:
    """Return `value`, but raise `message` if it is differentiated, as when a parameter moves it.

    Every sampler and optimiser differentiates, so this holds under plain NumPyro too.
    """
    return _constant(message, value) if is_traced(value) else value
