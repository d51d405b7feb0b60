"""Markov random fields with finitely many states at each node."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, as_floats, column, is_traced, namespace, with_rank
from genbayes._scoring.families.base import MarkovField, last_axis
from genbayes._scoring.families.graphs import Graph
from genbayes._scoring.families.spin_dynamics import draw_spins, update_spins
from genbayes._scoring.settings import require_between
from genbayes._scoring.supports import Entrywise, Spins
from genbayes._scoring.unnormalized import Patterns

# The log weight of a state that is never chosen. It is finite, so that sums of fields are not NaN.
_NEVER = -1e20


class Ising(MarkovField):
    """The Ising or autologistic model, exp(coupling · Σ over edges xᵢxⱼ + Σᵢ fieldᵢxᵢ), on ±1.

    Given the rest, logit q(xᵢ = 1) = 2(fieldᵢ + coupling · Σ of the neighbours), which is what
    the pseudolikelihood of Besag (1975) uses. `obs` is one configuration of the N nodes, which
    rules score node by node, or n of them in the shape (n, N).

    Parameters
    ----------
    coupling, field
        One number, or one per edge and one per node on the last axis. Earlier axes run over
        replicates.
    graph
        An edge array such as `lattice(rows, cols)`, a SciPy sparse matrix or a networkx graph.
        The weights of a matrix or graph are not read.
    rounds
        The length of the chain behind a simulated draw, unless the coupling is weak enough for an
        exact one. A round is four Gibbs sweeps and a Swendsen–Wang cluster move. Strong couplings
        of mixed sign may need more.

    Examples
    --------
    >>> from genbayes import families, rules
    >>> q = Ising(0.3, 0.0, families.lattice(2, 2))
    >>> [round(score, 3) for score in rules.Pseudolikelihood()(q, [1, 1, 1, -1]).tolist()]
    [0.263, 0.693, 0.693, 1.463]
    """

    _has_uneven_draws = True

    def __init__(self, coupling: Any, field: Any, graph: Any, *, rounds: int = 30) -> None:
        require_between("rounds", rounds, 0)
        self.graph = Graph.read(graph, last_axis(field))
        self.coupling = self.graph.per_edge("coupling", coupling)
        self.external_field = self.graph.per_node("field", field)
        self.rounds = rounds
        self._set_support(Entrywise(Spins(), 1), (self.graph.size,))
        self._set_parameters((self.coupling, 1), (self.external_field, 1))

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        first, second = self.graph.ends(x)
        alone = (with_rank(self.external_field, x.ndim) * x).sum(-1)
        return jnp.asarray(self.graph.edge_sum(self.coupling, first * second) + alone)

    def log_ratios(self, x: Array, values: Array) -> Array:
        coupled = self.graph.neighbour_sums(as_floats(x), self.coupling)
        return (values - x[None]) * (coupled + with_rank(self.external_field, x.ndim))[None]

    def patterns(self, x: Array) -> Patterns | None:
        """With scalar parameters, a node's score depends on its spin and its neighbours' sum."""
        degree = int(self.graph.degrees.max())
        size = 2 * (2 * degree + 1)
        if self.coupling.shape != (1,) or self.external_field.shape != (1,) or size > x.shape[-1]:
            return None
        index = (2 * (self.graph.neighbour_sums(as_floats(x)) + degree) + (x > 0)).astype(int)
        counts = _tally(index, size)
        # A pattern that never occurs must not overflow, since 0 · ∞ would spoil the rest.
        sums = (np.arange(size) // 2 - degree) * counts.reshape(-1, size).any(0)
        lone_spins = Ising(0.0, (self.coupling * sums + self.external_field)[:, None], [])
        return Patterns(lone_spins, np.tile([-1, 1], size // 2)[:, None], index, counts)

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        coupling, field = (power * parameter for parameter in parameters)
        return draw_spins(key, coupling, field, self.graph, self.rounds).astype(int)


def _tally(index: Array, size: int) -> Array:
    """How often each of 0 to `size` − 1 occurs along the last axis."""
    rows = index.reshape(-1, index.shape[-1])
    cells = (rows + size * np.arange(len(rows))[:, None]).ravel()
    total = size * len(rows)
    counts = (
        jnp.bincount(cells, length=total) if is_traced(cells) else np.bincount(cells, None, total)
    )
    return counts.reshape(*index.shape[:-1], size).astype(float)


class Potts(MarkovField):
    """The Potts model, exp(coupling · Σ over edges [xᵢ = xⱼ] + Σᵢ fieldᵢ(xᵢ)), on 0 to K − 1.

    With K = 2 it is `Ising` with half the coupling. Local rules use its conditionals, as in
    Besag (1975). `obs` has the shape (N,) or (n, N).

    Parameters
    ----------
    coupling
        One number, or one per edge on the last axis.
    field
        The log weights of the K states, in the shape (K,) or (N, K); `zeros(K)` for none. Only
        their differences matter, so hold one at 0.
    graph, rounds
        As for `Ising`. A draw takes (K − 1) · `rounds` rounds.

    Examples
    --------
    >>> from genbayes import rules
    >>> q = Potts(1.0, [0.0, 0.0, 0.0], [(0, 1)])
    >>> [round(score, 3) for score in rules.Pseudolikelihood()(q, [2, 2]).tolist()]
    [0.551, 0.551]
    """

    _has_uneven_draws = True

    def __init__(self, coupling: Any, field: Any, graph: Any, *, rounds: int = 30) -> None:
        require_between("rounds", rounds, 0)
        field = with_rank(as_floats(field), 2)
        self.num_states = field.shape[-1]
        if self.num_states < 2:
            raise ValueError(
                "Potts reads the number of states K from the last axis of field, which needs the "
                "shape (K,) or (N, K). For no field, pass zeros(K)."
            )
        self.graph = Graph.read(graph, field.shape[-2])
        self.coupling = self.graph.per_edge("coupling", coupling)
        self.graph.per_node("The field of one state", field[..., 0])
        self.external_field = field
        self.rounds = rounds
        states = constraints.integer_interval(0, self.num_states - 1)
        self._set_support(Entrywise(states, 1), (self.graph.size,))
        self._set_parameters((self.coupling, 1), (field, 2))

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        first, second = self.graph.ends(x)
        alone = (self._indicators(x) * self._field_by_state(x)).sum((0, -1))
        return jnp.asarray(self.graph.edge_sum(self.coupling, first == second) + alone)

    def log_ratios(self, x: Array, values: Array) -> Array:
        logits = self.graph.neighbour_sums(self._indicators(x), self.coupling)
        logits = logits + self._field_by_state(x)
        pick = namespace(logits, values, x).take_along_axis
        return pick(logits, values, axis=0) - pick(logits, x[None], axis=0)

    def patterns(self, x: Array) -> Patterns | None:
        """With shared parameters, a score depends on the states of a node and of its neighbours."""
        states, radix = self.num_states, int(self.graph.degrees.max()) + 1
        size = states * radix**states
        is_shared = self.coupling.shape == self.external_field.shape[:-1] == (1,)
        if not is_shared or size > x.shape[-1]:
            return None
        # A pattern's number has a digit for the count of neighbours in each state.
        places = radix ** np.arange(states)
        index = (states * self.graph.neighbour_sums(1.0 * radix**x) + x).astype(int)
        counts = _tally(index, size)
        neighbours = np.arange(size)[:, None] // states // places % radix
        neighbours = neighbours * counts.reshape(-1, size).any(0)[:, None]
        lone_nodes = Potts(0.0, (self.coupling[0] * neighbours + self.external_field)[:, None], [])
        return Patterns(lone_nodes, (np.arange(size) % states)[:, None], index, counts)

    def _indicators(self, x: Array) -> Array:
        """Whether each node is in each state, with the states on a new first axis."""
        return 1.0 * (x[None] == column(np.arange(self.num_states), x.ndim))

    def _field_by_state(self, x: Array) -> Array:
        field = with_rank(self.external_field, x.ndim + 1)
        return namespace(field).moveaxis(field, -1, 0)

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        """Pair the states at random. The choice within each node's pair is an Ising model."""
        coupling, field = (power * parameter for parameter in parameters)
        # An odd state out is paired with one that is never chosen.
        field = jnp.pad(field, ((0, 0), (0, self.num_states % 2)), constant_values=_NEVER)
        field = jnp.broadcast_to(field, (self.graph.size, field.shape[1]))

        def step(x: Array, key: jax.Array) -> tuple[Array, None]:
            order_key, mix_key = jax.random.split(key)
            order = jax.random.permutation(order_key, field.shape[1])
            position = jnp.argsort(order)[x]
            pair = position // 2
            choices = order.reshape(-1, 2)[pair]
            minus, plus = jnp.take_along_axis(field, choices, axis=1).T
            within_pair = coupling / 2 * jnp.equal(*self.graph.ends(pair))
            spins = (2 * (position % 2) - 1).astype(float)
            spins = update_spins(mix_key, spins, within_pair, (plus - minus) / 2, self.graph)
            return jnp.where(spins > 0, choices[:, 1], choices[:, 0]), None

        keys = jax.random.split(key, self.rounds * (self.num_states - 1) + 1)
        return jax.lax.scan(step, jax.random.categorical(keys[0], field), keys[1:])[0]
