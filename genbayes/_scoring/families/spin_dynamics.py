"""Markov chain moves for ±1 spins with a coupling on each edge and a field at each node."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_2x32
from jax.scipy.special import logit

from genbayes._scoring.arrays import Array
from genbayes._scoring.families.graphs import Graph

_SWEEPS_PER_ROUND = 4
# Coupling from the past first looks back this many sweeps, which settles a weakly coupled field.
_FIRST_DEPTH = 16
# Looking back further than this would cost as much as the rounds that it might save.
_LAST_DEPTH = 64
# The bits of a fraction in single precision.
_BITS = 23
# Each jump halves the depth of the trees of labels. The number affects only the speed.
_POINTER_JUMPS = 3


def draw_spins(key: jax.Array, coupling: Array, field: Array, graph: Graph, rounds: int) -> Array:
    """One draw, which is exact if Gibbs sweeps soon forget their start (Propp and Wilson 1996).

    The last sweeps of the chain are run first, from unknown spins, and from further back if that
    looks likely to settle them all. Only if it does not is their start drawn, by `rounds` rounds.
    That start is independent of the sweeps and their number, so they can only lessen its error.
    """
    keys = jax.random.split(key, rounds + 2)

    def last_sweeps(depth: Array, start: Array) -> Array:
        def sweep(step: Array, spins: Array) -> Array:
            noise = _noise(_uniform(keys[-1], graph.size, block=depth - step))
            return _sweep(spins, coupling, noise - field, graph, may_be_unknown=True)

        return jax.lax.fori_loop(0, depth, sweep, start)

    def is_promising(state: tuple[Array, Array]) -> Array:
        depth, unknown = state[0], jnp.mean(state[1] == 0)
        # The share of unknown spins falls about exponentially with the depth.
        may_settle = graph.size * unknown ** (_LAST_DEPTH / depth) < 1
        return (depth == 0) | ((unknown > 0) & (depth < _LAST_DEPTH) & may_settle)

    def look_back(state: tuple[Array, Array]) -> tuple[Array, Array]:
        depth = jnp.maximum(2 * state[0], _FIRST_DEPTH)
        return depth, last_sweeps(depth, jnp.zeros(graph.size))

    def one_round(step: Array, spins: Array) -> Array:
        return update_spins(keys[step], spins, coupling, field, graph)

    depth, spins = jax.lax.while_loop(is_promising, look_back, (0, jnp.zeros(graph.size)))
    # A loop of no steps is skipped under `vmap` too, whereas `cond` would run both branches.
    is_unsettled = jnp.any(spins == 0)
    start = jnp.where(_uniform(keys[-2], graph.size) < 0.5, -1.0, 1.0)
    start = jax.lax.fori_loop(0, is_unsettled * rounds, one_round, start)
    return jnp.where(is_unsettled, last_sweeps(is_unsettled * depth, start), spins)


def _uniform(key: jax.Array, size: int, block: Array = 0) -> jax.Array:
    """One block of a key's stream of numbers strictly between 0 and 1, in single precision.

    `jax.random.uniform` would take twice as many hashes, as it keeps half the bits of each.
    """
    counters = (block * size + jnp.arange(size)).astype(jnp.uint32)
    bits = threefry_2x32(jax.random.key_data(key)[-2:], counters)
    return ((bits >> (32 - _BITS)).astype(jnp.float32) + 0.5) / 2**_BITS


def _noise(uniform: Array) -> Array:
    """Noise that a local field h exceeds with probability eʰ/(eʰ + e⁻ʰ)."""
    return logit(uniform) / 2


def update_spins(
    key: jax.Array, spins: Array, coupling: Array, field: Array, graph: Graph
) -> jax.Array:
    """Return the spins after one round: Gibbs sweeps, and then a Swendsen–Wang cluster move."""
    # Each call for random numbers is slow to compile, so one serves the whole round.
    on_nodes = (_SWEEPS_PER_ROUND + 1) * graph.size
    u = _uniform(key, on_nodes + len(graph.edges))
    noise = _noise(u[:on_nodes]).reshape(-1, graph.size)
    spins, _ = jax.lax.scan(
        lambda spins, noise: (_sweep(spins, coupling, noise - field, graph), None), spins, noise[1:]
    )
    # The Swendsen–Wang move, which crosses between the phases that trap single-spin moves.
    first, second = graph.ends(spins)
    cluster = _components(-jnp.log(u[on_nodes:]) < 2 * coupling * first * second, graph)
    keep = jnp.zeros_like(spins).at[cluster].add(field * spins) > noise[0]
    return jnp.where(keep[cluster], spins, -spins)


def _sweep(
    spins: Array, coupling: Array, threshold: Array, graph: Graph, may_be_unknown: bool = False
) -> Array:
    """Redraw every spin. Nodes of one colour are independent given the rest, so go together.

    An unknown spin is 0, as is any new spin that its unknown neighbours could tip either way.
    """

    def redraw(colour: Array, spins: Array) -> Array:
        lead = graph.neighbour_sums(spins, coupling) - threshold
        doubt = graph.neighbour_sums(1 - abs(spins), abs(coupling)) if may_be_unknown else 0
        new = jnp.where(lead > doubt, 1.0, jnp.where(lead > -doubt, 0.0, -1.0))
        return jnp.where(colour == graph.colours, new, spins)

    return jax.lax.fori_loop(0, int(graph.colours.max()) + 1, redraw, spins)


def _components(bonded: Array, graph: Graph) -> Array:
    """A label for each node, shared by just the nodes that bonds connect."""

    def unfinished(labels: Array) -> Array:
        return jnp.any(bonded & jnp.not_equal(*graph.ends(labels)))

    def merge(labels: Array) -> Array:
        first, second = graph.ends(labels)
        high = jnp.maximum(first, second)
        labels = labels.at[high].min(jnp.where(bonded, jnp.minimum(first, second), high))
        # Each label points to a smaller one, and following the pointers flattens the trees.
        return jax.lax.fori_loop(0, _POINTER_JUMPS, lambda _, labels: labels[labels], labels)

    return jax.lax.while_loop(unfinished, merge, jnp.arange(graph.size, dtype=jnp.int32))
