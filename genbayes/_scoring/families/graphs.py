"""Undirected graphs: checked once in NumPy, then summed over in time linear in the edges."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from genbayes._scoring.arrays import Array, aligned, as_floats, is_traced, with_rank
from genbayes._scoring.shortcuts.elementary import total

# A table of neighbours is padded to at most this many times its contents, to bound the wasted work.
_MOST_PADDING = 3


def lattice(rows: int, cols: int, periodic: bool = False) -> np.ndarray:
    """The edges, of shape (E, 2), that join horizontal and then vertical neighbours in a grid.

    Nodes are numbered row by row, so a grid of observations is passed as `grid.ravel()`.
    `periodic` joins opposite sides, wherever that makes a new edge.

    Examples
    --------
    >>> lattice(2, 2).tolist()
    [[0, 1], [2, 3], [0, 2], [1, 3]]
    """
    if not all(isinstance(side, int | np.integer) and side > 0 for side in (rows, cols)):
        raise ValueError(f"rows and cols must be positive integers, but are {rows} and {cols}.")
    nodes = np.arange(rows * cols).reshape(rows, cols)
    across, down = (np.stack([nodes, np.roll(nodes, -1, axis)], -1) for axis in (1, 0))
    across = across if periodic and cols > 2 else across[:, :-1]
    down = down if periodic and rows > 2 else down[:-1]
    return np.concatenate([across.reshape(-1, 2), down.reshape(-1, 2)])


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes 0 to `size` − 1, and each edge once in an array of shape (E, 2)."""

    size: int
    edges: np.ndarray

    @classmethod
    def read(cls, graph: Any, size_hint: int = 1) -> Graph:
        """From an edge array, a SciPy sparse matrix or a networkx graph.

        An edge array does not show isolated nodes at its end; `size_hint` adds them.
        """
        if is_traced(graph):
            raise TypeError("graph must be known when the model is traced: pass a NumPy array.")
        if sparse.issparse(graph):
            size, edges = _from_matrix(graph)
        elif hasattr(graph, "nodes") and hasattr(graph, "edges"):
            size, edges = _from_networkx(graph)
        else:
            edges = _from_array(graph)
            size = max(int(edges.max(initial=0)) + 1, size_hint)
        low, high = edges.min(1), edges.max(1)
        if np.any(low == high):
            raise ValueError(f"graph joins node {low[low == high][0]} to itself. Remove the loop.")
        if len(np.unique(low * size + high)) < len(edges):
            raise ValueError(
                "graph lists an edge twice, which would double its coupling. List each edge once, "
                "in one direction."
            )
        return cls(size, edges)

    def per_edge(self, name: str, value: Any) -> Array:
        """A parameter with a last axis of one value, or one per edge."""
        return _shared_or_each(name, value, len(self.edges), "edge")

    def per_node(self, name: str, value: Any) -> Array:
        """A parameter with a last axis of one value, or one per node."""
        return _shared_or_each(name, value, self.size, "node")

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=self.size)

    def neighbour_sums(self, x: Array, weights: Array | None = None) -> Array:
        """Σⱼ weightᵢⱼ xⱼ over the neighbours j of each node i, along the last axis of `x`."""
        if weights is not None and weights.shape[-1] == 1:
            # One shared weight leaves the sum to depend on the data alone.
            weights, sums = aligned(weights, self.neighbour_sums(x))
            return weights * sums
        if weights is None and not is_traced(x):
            return (np.reshape(x, (-1, self.size)) @ self._matrix).reshape(x.shape)
        weights, x = aligned(np.ones(len(self.edges)) if weights is None else weights, x)
        node, neighbour, edge = self._arcs
        if self.size * self.degrees.max() > _MOST_PADDING * len(node):
            terms = weights[..., edge] * x[..., neighbour]
            return jnp.zeros((*terms.shape[:-1], self.size), terms.dtype).at[..., node].add(terms)
        # Where degrees are similar, a padded table turns the slow scatter into a gather.
        slots = np.arange(self.degrees.max())[:, None]
        filled = slots < self.degrees[None]
        arcs = np.where(filled, np.cumsum(self.degrees) - self.degrees + slots, 0)
        padded = weights[..., edge[arcs]] * with_rank(filled, x.ndim + 1)
        return total(jnp.moveaxis(padded * x[..., neighbour[arcs]], -2, 0))

    def edge_sum(self, weights: Array, values: Array) -> Array:
        """Σ weight · value over the edges, which are the last axis."""
        weights, values = aligned(weights, values)
        if weights.shape[-1] == 1:
            return weights[..., 0] * values.sum(-1)
        return (weights * values).sum(-1)

    def ends(self, x: Array) -> tuple[Array, Array]:
        """The values of `x` at the two ends of each edge."""
        return x[..., self.edges[:, 0]], x[..., self.edges[:, 1]]

    @cached_property
    def colours(self) -> np.ndarray:
        """A colour for each node, which no neighbour shares. A lattice gets a chequerboard."""
        starts, neighbours = self._matrix.indptr.tolist(), self._matrix.indices.tolist()
        colours = [-1] * self.size
        for node in range(self.size):
            taken = {colours[other] for other in neighbours[starts[node] : starts[node + 1]]}
            colours[node] = next(colour for colour in range(self.size) if colour not in taken)
        return np.array(colours)

    @cached_property
    def _arcs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each edge in both directions, sorted by node: the node, its neighbour, and the edge."""
        order = np.argsort(self.edges.ravel(), kind="stable")
        return self.edges.ravel()[order], self.edges[:, ::-1].ravel()[order], order // 2

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        node, neighbour, _ = self._arcs
        return sparse.csr_array((np.ones(len(node)), (node, neighbour)), (self.size, self.size))


def _shared_or_each(name: str, value: Any, count: int, part: str) -> Array:
    array = with_rank(as_floats(value), 1)
    if array.shape[-1] not in (1, count):
        raise ValueError(
            f"{name} has shape {array.shape}, but the graph has {count} {part}s. Give one number, "
            f"or one per {part} on the last axis."
        )
    return array


def _from_array(graph: Any) -> np.ndarray:
    edges = np.asarray(graph, dtype=float)
    if edges.size and (edges.ndim != 2 or edges.shape[1] != 2):
        raise ValueError(
            f"An edge array has shape (E, 2), but graph has shape {edges.shape}. Pass an "
            f"adjacency matrix as scipy.sparse.csr_array(matrix)."
        )
    if not np.all(np.isfinite(edges) & (edges >= 0) & (edges == np.floor(edges))):
        raise ValueError("An edge in graph is out of range: nodes are integers, counted from 0.")
    return edges.astype(int).reshape(-1, 2)


def _from_matrix(matrix: Any) -> tuple[int, np.ndarray]:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"An adjacency matrix is square, but graph has shape {matrix.shape}.")
    pairs = np.sort(np.stack(matrix.nonzero(), axis=-1), axis=-1)
    return matrix.shape[0], np.unique(pairs, axis=0).astype(int)


def _from_networkx(graph: Any) -> tuple[int, np.ndarray]:
    nodes = list(graph.nodes)
    # Nodes named 0 to N − 1 keep their numbers, in whatever order they were added.
    if set(nodes) == set(range(len(nodes))):
        nodes.sort()
    number = {node: position for position, node in enumerate(nodes)}
    return len(nodes), _from_array([(number[a], number[b]) for a, b in graph.edges()])
