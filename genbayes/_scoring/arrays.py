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

# Coordinates handled at once by code that costs a whole density evaluation for each.
_COORDINATES_AT_ONCE = 128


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
    """The values at a common rank. Unlike broadcasting, this repeats no work."""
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


def map_coordinates(function: Callable[[Array], Any], size: int) -> Any:
    """`function(j)` for j < `size`, stacked on a last axis, in bounded memory."""
    if size <= _COORDINATES_AT_ONCE:
        return jax.vmap(function, out_axes=-1)(jnp.arange(size))
    stacked = jax.lax.map(function, jnp.arange(size), batch_size=_COORDINATES_AT_ONCE)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), stacked)


def derivatives_along(function: Callable[[Array], Array], x: Array, direction: Array) -> Any:
    """The first and second derivatives of `function` at `x` in a fixed direction."""
    x = jnp.asarray(x)
    tangent = jnp.broadcast_to(direction, x.shape).astype(x.dtype)
    return jax.jvp(lambda at: jax.jvp(function, (at,), (tangent,))[1], (x,), (tangent,))


def derivatives_up_to(function: Callable[[Array], Array], x: Array, order: int) -> list[Array]:
    """The value of an elementwise function at `x`, followed by its first `order` derivatives."""
    if order == 0:
        return [function(x)]
    lower, higher = jax.jvp(
        lambda at: derivatives_up_to(function, at, order - 1), (x,), (jnp.ones_like(x),)
    )
    return [*lower, higher[-1]]


def require_between(name: str, value: Any, lower: float, upper: float = np.inf) -> None:
    """Refuse a setting outside an open interval. A traced one cannot be checked, and passes."""
    if not is_traced(value) and not np.all((as_floats(value) > lower) & (as_floats(value) < upper)):
        where = f"above {lower:g}" if upper == np.inf else f"between {lower:g} and {upper:g}"
        raise ValueError(f"{name} must be finite and strictly {where}, but is {value}.")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(message: str, value: Array) -> Array:
    return value


@_constant.defjvp
def _refuse_derivative(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(message)


def require_constant(value: Array, message: str) -> Array:
    """`value`, which raises `message` when differentiated: that is, if a parameter moves it.

    Every sampler and optimiser differentiates, so this holds under plain NumPyro too.
    """
    return _constant(message, value) if is_traced(value) else value
