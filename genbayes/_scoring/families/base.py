"""What the families share: batched parameters, a graph for fields, and simulation draw by draw."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, namespace, vmap_leading
from genbayes._scoring.families.graphs import Graph
from genbayes._scoring.unnormalized import Field, Unnormalized

# Parameters that define no distribution accept nothing, and must not loop for ever.
_MOST_PROPOSALS = 20_000


class Family(Unnormalized, ABC):
    """An unnormalised model that can be simulated, raised to any power."""

    can_sample = True
    # Whether draws are long and differ in length. Side by side, all would wait for the slowest.
    _has_uneven_draws = False

    def _set_parameters(self, *parameters: tuple[Array, int]) -> None:
        """Record the arguments of `_draw`, and set the batch shape from them.

        Each is a pair of an array and the number of its last axes that one draw uses.
        """
        self._parameters = parameters
        shapes = [value.shape[: value.ndim - rank] for value, rank in parameters]
        self.batch_shape = np.broadcast_shapes(*shapes)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Independent draws, of shape `sample_shape + batch_shape + event_shape`."""
        return self.sample_power(key, sample_shape, 1.0)

    def sample_power(self, key: jax.Array, sample_shape: tuple[int, ...], power: Array) -> Array:
        """Draws from the density proportional to q^power."""
        batch_shape = np.broadcast_shapes(self.batch_shape, np.shape(power))
        arguments = [
            namespace(value).broadcast_to(value, batch_shape + value.shape[value.ndim - rank :])
            for value, rank in [(jnp.asarray(power, dtype=float), 0), *self._parameters]
        ]
        draw_batch = vmap_leading(self._draw, len(batch_shape))
        keys = jax.random.split(key, (math.prod(sample_shape), *batch_shape))

        def draw(keys: jax.Array) -> jax.Array:
            return draw_batch(keys, *map(jnp.asarray, arguments))

        # Mapping over the keys alone does the work that depends only on parameters just once.
        is_in_turn = self._has_uneven_draws and jax.default_backend() == "cpu"
        draws = jax.lax.map(draw, keys) if is_in_turn else jax.vmap(draw)(keys)
        return draws.reshape(tuple(sample_shape) + draws.shape[1:])

    @abstractmethod
    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        """One draw from q^power, for one member of the batch."""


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


def rejection_sample(
    key: jax.Array, propose: Callable[[jax.Array], tuple[Array, Array]], failure: Array
) -> jax.Array:
    """Return the first proposal that is accepted, or `failure` if none is.

    `propose(key)` returns a proposal and the log of its chance of acceptance.
    """

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        proposal_key, accept_key = jax.random.split(jax.random.fold_in(key, state[0]))
        proposal, log_chance = propose(proposal_key)
        accepted = -jax.random.exponential(accept_key) < log_chance
        return state[0] + 1, accepted, jnp.where(accepted, proposal, failure)

    start = jnp.array(0), jnp.array(False), failure
    return jax.lax.while_loop(lambda s: ~s[1] & (s[0] < _MOST_PROPOSALS), attempt, start)[2]
