"""Derivatives of a log density, taken in one direction or one coordinate at a time."""

from collections.abc import Callable
from math import comb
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


def relative_derivatives(of_log_q: list[Array]) -> list[Array]:
    """1, q′/q, q″/q, … from (log q)′, (log q)″, …, by Leibniz's rule for q′ = q · (log q)′."""
    ratios: list[Array] = [jnp.ones_like(of_log_q[0])]
    for n in range(len(of_log_q)):
        ratios.append(sum(comb(n, i) * of_log_q[i] * ratios[n - i] for i in range(n + 1)))
    return ratios


def total_derivative(function: Callable[..., Array]) -> Callable[..., Array]:
    """d/dx of an elementwise `function(x, q, q′, …)`, which takes one more derivative of q."""

    def derivative(x: Array, *of_q: Array) -> Array:
        return jax.jvp(function, (x, *of_q[:-1]), (jnp.ones_like(x), *of_q[1:]))[1]

    return derivative
