"""The compiled functions of a target: its energy under row weights, and its derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from genbayes._model import quadratic
from genbayes._model.blocks import total_in_blocks
from genbayes._model.program import Program
from genbayes._model.quadratic import Quadratic


def _weighted_sum(weights: jax.Array, terms: jax.Array) -> jax.Array:
    # A row that is left out may have an infinite loss.
    return jnp.sum(jnp.where(weights > 0, weights * terms, 0))


def total_loss(program: Program, data: list[Any], bound: Any, z: jax.Array) -> jax.Array:
    """The loss of all rows, under weights that `Target.bind` has prepared."""
    if isinstance(bound, Quadratic):
        return quadratic.evaluate(program, data, bound, z)[0]
    if total := total_in_blocks(program, len(bound), _weighted_sum):
        return total(data, bound, z)
    return _weighted_sum(bound, program.call(data, "terms", z))


def probe(program: Program, size: int, data: list[Any], bound: Any, packed: jax.Array) -> jax.Array:
    """A weighted sum of the prior, the rows and the sites, then its gradient, then extras.

    The extras are each site's total loss, or for a `Quadratic` the size of what cancels in it.
    """
    z, prior, sites = jnp.split(packed, [size, size + 1])

    def energy(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        if isinstance(bound, Quadratic):
            loss, extras = quadratic.evaluate(program, data, bound, z)
        else:
            terms, extras = program.call_many(data, ["terms", "site_totals"], z)
            loss = _weighted_sum(bound, terms) + _weighted_sum(sites, extras)
        return loss - prior[0] * program.call(data, "log_prior", z), extras

    (value, extras), gradient = jax.value_and_grad(energy, has_aux=True)(z)
    return jnp.hstack([value, gradient, extras])


def slopes(
    program: Program, name: str, data: list[Any], inputs: tuple[jax.Array, ...]
) -> jax.Array:
    """The derivative of every row at one point, along each of a batch of directions."""
    points, directions = inputs
    along = partial(jax.jvp, partial(program.call, data, name), (points[0],))
    return jax.vmap(lambda direction: along((direction,))[1])(directions)


def gradients(program: Program, name: str, data: list[Any], inputs: tuple[jax.Array]) -> jax.Array:
    return jax.vmap(jax.grad(partial(program.call, data, name)))(*inputs)


def output(program: Program, name: str, data: list[Any], z: jax.Array) -> Any:
    return program.call(data, name, z)
