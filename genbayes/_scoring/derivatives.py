"""Derivatives of a log density, taken in one direction or one coordinate at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from genbayes._scoring.arrays import Array

# Coordinates handled at once by code that costs a whole density evaluation for each.
_COORDINATES_AT_ONCE = 128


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
