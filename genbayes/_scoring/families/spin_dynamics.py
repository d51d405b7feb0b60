"""Markov chain moves for ±1 spins with a coupling on each edge and a field at each node."""

import jax
import jax.numpy as jnp

from genbayes._scoring.arrays import Array
from genbayes._scoring.families.graphs import Graph

SWEEPS_PER_ROUND = 4


def mix(key: jax.Array, spins: Array, coupling: Array, field: Array, graph: Graph) -> jax.Array:
    """One round: Gibbs sweeps for the local structure, then a cluster move for the global one."""
    *sweep_keys, cluster_key = jax.random.split(key, SWEEPS_PER_ROUND + 1)
    spins, _ = jax.lax.scan(
        lambda spins, key: (_sweep(key, spins, coupling, field, graph), None),
        spins,
        jnp.stack(sweep_keys),
    )
    return _flip_clusters(cluster_key, spins, coupling, field, graph)


def _sweep(key: jax.Array, spins: Array, coupling: Array, field: Array, graph: Graph) -> Array:
    """Redraw every spin. Nodes of one colour are independent given the rest, so go together."""
    threshold = _noise(key, spins.shape) - field

    def redraw(colour: Array, spins: Array) -> Array:
        up = graph.neighbour_sums(spins, coupling) > threshold
        return jnp.where(colour == graph.colours, jnp.where(up, 1.0, -1.0), spins)

    return jax.lax.fori_loop(0, int(graph.colours.max()) + 1, redraw, spins)


def _flip_clusters(
    key: jax.Array, spins: Array, coupling: Array, field: Array, graph: Graph
) -> Array:
    """The Swendsen–Wang move, which crosses between the phases that trap single-spin moves."""
    bond_key, flip_key = jax.random.split(key)
    first, second = graph.ends(spins)
    cutoff = jax.random.exponential(bond_key, first.shape, jnp.float32)
    cluster = _components(cutoff < 2 * coupling * first * second, graph)
    keep = jnp.zeros_like(spins).at[cluster].add(field * spins) > _noise(flip_key, spins.shape)
    return jnp.where(keep[cluster], spins, -spins)


def _noise(key: jax.Array, shape: tuple[int, ...]) -> Array:
    """Noise that h exceeds with probability eʰ/(eʰ + e⁻ʰ). Single precision halves its cost."""
    return jax.random.logistic(key, shape, jnp.float32) / 2


def _components(bonded: Array, graph: Graph) -> Array:
    """A label for each node, shared by just the nodes that bonds connect."""

    def unfinished(labels: Array) -> Array:
        return jnp.any(bonded & jnp.not_equal(*graph.ends(labels)))

    def merge(labels: Array) -> Array:
        first, second = graph.ends(labels)
        high = jnp.maximum(first, second)
        labels = labels.at[high].min(jnp.where(bonded, jnp.minimum(first, second), high))
        # Each label points to a smaller one, and following the pointers flattens the trees.
        return jax.lax.fori_loop(0, 3, lambda _, labels: labels[labels], labels)

    return jax.lax.while_loop(unfinished, merge, jnp.arange(graph.size, dtype=jnp.int32))
