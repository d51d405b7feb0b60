"""What the Markov random fields share."""

from typing import Any

import numpy as np

from genbayes._scoring.arrays import Array
from genbayes._scoring.families.base import Family
from genbayes._scoring.families.graphs import Graph
from genbayes._scoring.unnormalized import Field


class MarkovField(Family):
    """A family with one coordinate for each node of a graph, which only its neighbours affect."""

    graph: Graph

    def field(self, obs: Any) -> Field | None:
        if np.ndim(obs) > 1 or self.batch_shape:
            return None
        return Field(self.graph.edges)

    def broadcast(self, x: Array) -> Array:
        if np.shape(x)[-1] != self.graph.size:
            raise ValueError(
                f"obs has shape {np.shape(x)}, but its last axis must run over the "
                f"{self.graph.size} nodes of the graph. Flatten a grid row by row, and check that "
                f"no edge is out of range. An edge array omits isolated nodes at its end: to keep "
                f"them, pass a sparse matrix or a networkx graph."
            )
        return super().broadcast(x)


def last_axis(*values: Any) -> int:
    """The longest last axis among parameters that are scalar or per node."""
    return max((np.shape(value) or (1,))[-1] for value in values)
