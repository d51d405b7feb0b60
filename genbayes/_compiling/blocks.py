"""The total loss of very many rows, and its gradient, one cache-sized block of rows at a time.

Plain differentiation reads the data from memory twice, and writes each step between out in full.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from genbayes._compiling import row_axis
from genbayes._compiling.program import PROGRAMS_KEPT, Program

# The arrays of one block fit in the cache.
_ROWS = 4096
# From this many rows on, it pays to compile more versions of a model: one in blocks, and one on
# fewer rows, for the search's sketch and the width check's parts.
MANY_ROWS = 16 * _ROWS

Total = Callable[[list[Any], jax.Array, jax.Array], jax.Array]


class Blocked(NamedTuple):
    """Row weights whose total loss is to be taken in blocks."""

    weights: Any


def weighted_sum(weights: jax.Array, terms: jax.Array) -> jax.Array:
    # A row that is left out may have an infinite loss.
    return jnp.sum(jnp.where(weights > 0, weights * terms, 0))


def _slice(array: jax.Array, rows: int, start: jax.Array) -> jax.Array:
    """The block of rows from `start` on, or the whole array if no axis has `rows` entries."""
    if rows not in array.shape:
        return array
    # XLA copies a flat run of memory much faster than it does short rows.
    axis = array.shape.index(rows)
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    flat = array.reshape(*before, -1)
    part = lax.dynamic_slice_in_dim(flat, start * prod(after), _ROWS * prod(after), axis)
    return lax.optimization_barrier(part).reshape(*before, _ROWS, *after)


@lru_cache(maxsize=PROGRAMS_KEPT)
def total_in_blocks(program: Program, rows: int) -> Total | None:
    """A function from the data, the row weights and z to the total loss, summed in blocks.

    It is None where blocks would be wrong or no faster: if the rows are few or read each other, or
    if the device is not a CPU.
    """
    if rows < MANY_ROWS or jax.default_backend() != "cpu":
        return None
    if not row_axis.is_separable(jaxpr := program.select("terms"), rows):
        return None

    def of_block(data: list[Any], weights: jax.Array, index: jax.Array, z: jax.Array) -> jax.Array:
        # The last block overlaps the one before it.
        start = jnp.minimum(index * _ROWS, rows - _ROWS)
        weights, *data = (_slice(x, rows, start) for x in [weights, *data])
        is_new = start + jnp.arange(_ROWS) >= index * _ROWS
        return weighted_sum(weights * is_new, *row_axis.Resized(rows, _ROWS).run(jaxpr, *data, z))

    def summed(function: Callable[..., Any], data: list[Any], weights: jax.Array, z: Any) -> Any:
        parts = lax.map(lambda i: function(data, weights, i, z), jnp.arange(-(-rows // _ROWS)))
        return jax.tree.map(partial(jnp.sum, axis=0), parts)

    @jax.custom_jvp
    def total(data: list[Any], weights: jax.Array, z: jax.Array) -> jax.Array:
        return summed(of_block, data, weights, z)

    @total.defjvp
    def with_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        value, gradient = summed(jax.value_and_grad(of_block, 3), *primals)
        return value, gradient @ tangents[2]

    return total
