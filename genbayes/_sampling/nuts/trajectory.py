"""One step of the No-U-Turn Sampler, with a unit mass matrix and multinomial sampling.

Its moves have the same distribution as NumPyro's (Hoffman and Gelman 2014; Betancourt 2017). XLA
compiles separate code for each array, and that is most of a cold fit's time. So the tree is grown
in one loop over a few flat arrays, which compiles faster than NumPyro's nested loops.

The points are numbered in the order that they are made, from 0. A doubling adds those from 2ʲ to
2ʲ⁺¹ − 1, and a subtree of 2ᵏ points ends at each number whose last k bits are 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from genbayes._sampling.nuts.uniforms import normals, uniforms, word

# A trajectory has diverged if its energy has risen by this much, as in Stan and NumPyro.
_DIVERGENCE = 1000
# An infinite fall in the energy counts as this one, so that its weight is not NaN.
_CERTAIN = 1e300


class Point(NamedTuple):
    """A point of a trajectory. `energy` is the potential plus the kinetic energy."""

    u: Array
    momentum: Array
    gradient: Array
    potential: Array
    energy: Array

    @classmethod
    def unpack(cls, packed: Array) -> Point:
        return cls(*jnp.split(packed[:-2], 3), *packed[-2:])


class Step(NamedTuple):
    """The chosen point, the mean acceptance probability of the trajectory, and its leapfrogs."""

    point: Point
    accept_prob: Array
    num_steps: Array
    diverging: Array


class _Tally(NamedTuple):
    """A tree's numbers. The two weights are of its whole doublings, and of the one under way."""

    num_steps: Array
    log_weight: Array
    log_new_weight: Array
    acceptance: Array
    diverging: Array
    has_ended: Array


class _Tree(NamedTuple):
    """A trajectory so far, as packed points and a packed `_Tally`.

    `firsts` keeps the first points of the unfinished subtrees. A point whose number has k bits set
    is stored in row k, and no later point of a subtree that it begins has so few. Row 0 is the end
    of the trajectory that is not growing. `picks` are the points chosen from the present doubling,
    and from all those before it.
    """

    tip: Array
    firsts: Array
    picks: Array
    tally: Array


def nuts_step(
    potential: Callable[[Array], Array],
    max_tree_depth: int,
    at: tuple[Array, Array, Array],
    step_size: Array,
    seed: Array,
) -> Step:
    """Move from a position, which `at` gives with the potential's gradient and value there.

    A `step_size` of 0 stays put, and finds that gradient and value.
    """
    u, gradient, value = at
    size = len(u)
    start = _packed(u, normals(word(seed, 0), size), gradient, value)
    reversal = np.repeat([1.0, -1.0, 1.0], [size, size, size + 2])

    def grow(tree: _Tree) -> _Tree:
        tally = _Tally(*tree.tally)
        n = tally.num_steps.astype(int) + 1
        opens, closes = n & (n - 1) == 0, n & (n + 1) == 0
        for_direction, for_point, for_doubling = uniforms(word(seed, n), 3)

        # To double backwards is to swap the ends, reverse their momenta, and go forwards.
        ends = jnp.stack([tree.firsts[0], tree.tip])
        ends = jnp.where(opens & (for_direction < 0.5), ends[::-1] * reversal, ends)
        tip = _leapfrog(potential, Point.unpack(ends[1]), step_size)
        firsts = lax.dynamic_update_index_in_dim(tree.firsts, ends[0], 0, 0)
        firsts = lax.dynamic_update_index_in_dim(firsts, tip, lax.population_count(n), 0)
        has_turned, has_turned_within = _u_turns(firsts, tip, n, step_size)

        log_ratio = Point.unpack(start).energy - Point.unpack(tip).energy
        log_ratio = jnp.where(jnp.isnan(log_ratio), -jnp.inf, jnp.minimum(log_ratio, _CERTAIN))
        diverging = log_ratio < -_DIVERGENCE
        log_new_weight = jnp.logaddexp(jnp.where(opens, -jnp.inf, tally.log_new_weight), log_ratio)
        pick = jnp.where(for_point < jnp.exp(log_ratio - log_new_weight), tip, tree.picks[0])
        joins = closes & ~diverging & ~has_turned_within
        is_taken = joins & (for_doubling < jnp.exp(log_new_weight - tally.log_weight))
        picks = jnp.stack([pick, jnp.where(is_taken, pick, tree.picks[1])])
        tally = _Tally(
            n,
            jnp.logaddexp(tally.log_weight, jnp.where(joins, log_new_weight, -jnp.inf)),
            log_new_weight,
            tally.acceptance + jnp.exp(jnp.minimum(log_ratio, 0)),
            diverging,
            diverging | has_turned | ((n + 1) >> max_tree_depth > 0),
        )
        return _Tree(tip, firsts, picks, jnp.array(tally, float))

    firsts, picks = (jnp.tile(start, (rows, 1)) for rows in (max_tree_depth + 1, 2))
    tree = _Tree(start, firsts, picks, jnp.zeros(len(_Tally._fields)))
    tree = lax.while_loop(lambda tree: _Tally(*tree.tally).has_ended == 0, grow, tree)
    tally, chosen = _Tally(*tree.tally), jnp.where(step_size == 0, tree.tip, tree.picks[1])
    return Step(
        Point.unpack(chosen), tally.acceptance / tally.num_steps, tally.num_steps, tally.diverging
    )


def _packed(u: Array, momentum: Array, gradient: Array, potential: Array) -> Array:
    energy = potential + momentum @ momentum / 2
    # Without the barrier, XLA would compile the work on a point into every kernel that reads it.
    return lax.optimization_barrier(jnp.hstack([u, momentum, gradient, potential, energy]))


def _leapfrog(potential: Callable[[Array], Array], point: Point, step_size: Array) -> Array:
    """The next point of a trajectory, packed."""
    halfway = point.momentum - step_size / 2 * point.gradient
    u = point.u + step_size * halfway
    value, gradient = jax.value_and_grad(potential)(u)
    momentum = halfway - step_size / 2 * gradient
    return _packed(u, momentum, gradient, value)


def _u_turns(firsts: Array, tip: Array, n: Array, step_size: Array) -> tuple[Array, Array]:
    """Whether a tree that ends at point n makes a U-turn, and whether it is less than the whole."""
    last, lowest = Point.unpack(tip), lax.population_count(n + 1) - 1

    def goes_on(row: Array) -> Array:
        first = Point.unpack(firsts[row])
        # This is the sum of the momenta between the two, by the trapezium rule, times the step.
        span = last.u - first.u + step_size**2 / 4 * (first.gradient - last.gradient)
        speeds = jnp.sum(span * jnp.stack([first.momentum, last.momentum]), 1)
        return (row >= lowest) & (speeds[0] > 0) & (speeds[1] > 0)

    row = lax.while_loop(goes_on, lambda row: row - 1, lax.population_count(n) - 1)
    return row >= lowest, (row >= lowest) & (row > 0)
