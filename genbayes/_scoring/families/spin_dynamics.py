"""Markov chain moves for ±1 spins with a coupling on each edge and a field at each node."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from genbayes._scoring.arrays import Array
from genbayes._scoring.families.graphs import Graph

_SWEEPS_PER_ROUND = 4
# Positive, so that logs are finite, and below the spacing of single-precision uniform draws.
_LEAST_UNIFORM = 1e-8
# Each jump halves the depth of the trees of labels. The number affects only the speed.
_POINTER_JUMPS = 3


def update_spins(
    key: jax.Array, spins: Array, coupling: Array, field: Array, graph: Graph
) -> jax.Array:
    """Return the spins after one round: Gibbs sweeps, and then a Swendsen–Wang cluster move."""
    # Each call for random numbers is slow to compile, so one serves the whole round.
    on_nodes = (_SWEEPS_PER_ROUND + 1) * graph.size
    u = jax.random.uniform(key, (on_nodes + len(graph.edges),), jnp.float32, minval=_LEAST_UNIFORM)
    # A local field h exceeds this noise with probability eʰ/(eʰ + e⁻ʰ).
    noise = logit(u[:on_nodes]).reshape(-1, graph.size) / 2
    spins, _ = jax.lax.scan(
        lambda spins, noise: (_sweep(spins, coupling, noise - field, graph), None), spins, noise[1:]
    )
    # The Swendsen–Wang move, which crosses between the phases that trap single-spin moves.
    first, second = graph.ends(spins)
    cluster = _components(-jnp.log(u[on_nodes:]) < 2 * coupling * first * second, graph)
    keep = jnp.zeros_like(spins).at[cluster].add(field * spins) > noise[0]
    return jnp.where(keep[cluster], spins, -spins)


def _sweep(spins: Array, coupling: Array, threshold: Array, graph: Graph) -> Array:
    """Redraw every spin. Nodes of one colour are independent given the rest, so go together."""

    def redraw(colour: Array, spins: Array) -> Array:
        up = graph.neighbour_sums(spins, coupling) > threshold
        return jnp.where(colour == graph.colours, jnp.where(up, 1.0, -1.0), spins)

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
