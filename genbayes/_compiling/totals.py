"""The compiled functions of a target: its total loss under row weights, and its derivatives."""

from collections.abc import Iterator
from functools import lru_cache, partial
from math import ceil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._compiling import quadratic
from genbayes._compiling.blocks import Blocked, total_in_blocks, weighted_sum
from genbayes._compiling.jaxprs import size_of, type_of, uses
from genbayes._compiling.program import PROGRAMS_KEPT, Program, Traced, batch_size, in_batches
from genbayes._compiling.quadratic import Quadratic
from genbayes._compiling.trial import unless_it_fails

# A block of rows stays in the cache for this many values, or this many gradients.
_VALUES_IN_BLOCKS, _GRADIENTS_IN_BLOCKS = 64, 24


def total_loss(program: Program, data: list[Any], prepared: Any, z: jax.Array) -> jax.Array:
    """The loss of all rows, under weights that `Target.fastest_total` has prepared."""
    if isinstance(prepared, Quadratic):
        return quadratic.evaluate(program, data, prepared, z)[0]
    if isinstance(prepared, Blocked) and (total := total_in_blocks(program, len(prepared.weights))):
        return total(data, prepared.weights, z)
    return weighted_sum(prepared, program.call(data, "terms", z))


def evaluate(
    program: Program, size: int, data: list[Any], prepared: Any, packed: jax.Array
) -> jax.Array:
    """One vector that holds the value of an objective, its two gradients, and some extras.

    `packed` holds the `size` coordinates that the loss sees, those that the prior sees, a weight
    for the prior, and perhaps one for each site; one vector each way is the cheapest to transfer.
    The objective is the weighted loss of the rows and of the sites, less the weighted log prior.
    The extras are each site's total loss, or for a `Quadratic` the magnitude of its terms.
    """
    points, prior, sites = jnp.split(packed, [2 * size, 2 * size + 1])

    def objective(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        seen, z = jnp.split(points, 2)
        if isinstance(prepared, Quadratic):
            loss, extras = quadratic.evaluate(program, data, prepared, seen)
        elif len(sites):
            terms, extras = program.call_many(data, ["terms", "site_totals"], seen)
            loss = weighted_sum(prepared, terms) + weighted_sum(sites, extras)
        else:
            loss, extras = total_loss(program, data, prepared, seen), sites
        return loss - prior[0] * program.call(data, "log_prior", z), extras

    (value, extras), gradients = jax.value_and_grad(objective, has_aux=True)(points)
    return jnp.hstack([value, gradients, extras])


def _evaluate_batch(
    program: Program, size: int, data: list[Any], prepared: Any, packed: Any
) -> Any:
    return jax.vmap(partial(evaluate, program, size, data, prepared))(packed)


def evaluated(
    traced: Traced, prepared: Any, seen: np.ndarray, z: np.ndarray, weights: Any = (0.0,)
) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """`evaluate` at a point or at rows of them: the value, the two gradients, and the extras."""
    size, arguments = z.shape[-1], (traced.data, prepared)
    if z.ndim == 1:
        compiled = traced.program.compiled(evaluate, size)
        out = np.asarray(compiled(*arguments, np.concatenate([seen, z, weights])))
    else:
        compiled = partial(traced.program.compiled(_evaluate_batch, size), *arguments)
        is_blocked = isinstance(prepared, Blocked)
        # The backward pass doubles the arrays that are held.
        count = _GRADIENTS_IN_BLOCKS if is_blocked else -(-batch_size(cost(traced, prepared)) // 2)
        packed = np.hstack([seen, z, np.tile(weights, (len(z), 1))])
        out = np.concatenate(list(in_batches(compiled, count, packed)))
    return (
        out.T[0],
        out[..., 1 : size + 1],
        out[..., size + 1 : 2 * size + 1],
        out[..., 2 * size + 1 :],
    )


def _energies(program: Program, data: list[Any], prepared: Any, seen: Any, z: Any) -> jax.Array:
    losses = jax.vmap(partial(total_loss, program, data, prepared))(seen)
    return losses - jax.vmap(partial(program.call, data, "log_prior"))(z)


def cost(traced: Traced, prepared: Any) -> int:
    """About how many numbers are computed for the total loss and the log prior at one point."""
    rows = (
        len(prepared.slope) if isinstance(prepared, Quadratic) else traced.program.largest("terms")
    )
    return max(rows, traced.program.largest("log_prior"))


def energies(traced: Traced, prepared: Any, seen: np.ndarray, z: np.ndarray) -> Iterator[Any]:
    """The total loss at each row of `seen`, less the log prior at that of `z`, batch by batch."""
    size = (
        _VALUES_IN_BLOCKS if isinstance(prepared, Blocked) else batch_size(cost(traced, prepared))
    )
    compiled = partial(traced.program.compiled(_energies), traced.data, prepared)
    return in_batches(compiled, size, seen, z)


def _slopes(program: Program, name: str, data: list[Any], z: Any, directions: Any) -> Any:
    """The derivative of every row at one point, along each of a batch of directions."""
    terms = partial(program.call, data, name)
    if not uses(program.select(name), "custom_vjp_call"):
        return jax.vmap(lambda direction: jax.jvp(terms, (z,), (direction,))[1])(directions)
    # A `custom_vjp` has no forward mode, but its backward pass is linear and can be transposed.
    values, pull_back = jax.vjp(terms, z)
    return jax.vmap(jax.linear_transpose(pull_back, values))((directions,))[0]


def _row_gradients(program: Program, name: str, data: list[Any], points: Any, rows: Any) -> Any:
    """The gradients of a batch of rows at one point, by a backward pass for each."""
    values, pull_back = jax.vjp(partial(program.call, data, name), points[0])
    return jax.vmap(pull_back)(jax.nn.one_hot(rows, len(values), dtype=values.dtype))[0]


@lru_cache(maxsize=PROGRAMS_KEPT)
def _has_slopes(program: Program, name: str) -> bool:
    """Whether `_slopes` can run. An ODE solver's backward pass, for one, cannot be transposed."""
    if not uses(jaxpr := program.select(name), "custom_vjp_call"):
        return True
    *data, z = (type_of(v) for v in jaxpr.invars)
    batch = jax.ShapeDtypeStruct((1, *z.shape), z.dtype)
    attempt = partial(jax.eval_shape, partial(_slopes, program, name), data, z, batch)
    return unless_it_fails(attempt) is not None


def jacobian(traced: Traced, name: str, z: np.ndarray) -> np.ndarray:
    """The gradient of each number in a vector entry, with shape (numbers, coordinates)."""
    if _has_slopes(traced.program, name):
        along = partial(traced.program.compiled(_slopes, name), traced.data, z)
        # Equal batches, so that few directions are computed only to pad the last.
        num_batches = ceil(len(z) / traced.program.batch_size(name))
        batches = in_batches(along, ceil(len(z) / num_batches), np.eye(len(z)))
        return np.concatenate(list(batches)).T
    rows = np.arange(size_of(traced.program.select(name).outvars[0]))
    return traced.map(name, np.broadcast_to(z, (len(rows), len(z))), rows, apply=_row_gradients)


def gradients(program: Program, name: str, data: list[Any], points: jax.Array) -> jax.Array:
    """The gradient of a scalar entry at each of a batch of points."""
    return jax.vmap(jax.grad(partial(program.call, data, name)))(points)
