"""Exponential random graph models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, as_floats, namespace
from genbayes._scoring.families.base import Family
from genbayes._scoring.settings import require_between, require_nonnegative
from genbayes._scoring.supports import Adjacency
from genbayes._scoring.unnormalized import Field


class ERGM(Family):
    """An exponential random graph model, exp(Σ coefficient · statistic), on undirected networks.

    Given the other dyads, the log odds of a tie is the sum of each coefficient times the change
    that the tie makes to its statistic, so the pseudolikelihood (Besag 1975) is a logistic
    regression. `obs` is an adjacency matrix, which rules score dyad by dyad in the order of
    `numpy.triu_indices(size, 1)`, or n of them in the shape (n, size, size).

    Parameters
    ----------
    size
        The number of nodes.
    edges
        The coefficient of the number of ties.
    covariates
        Pairs (coefficient, a value per node), for the sum over ties of valueᵢ + valueⱼ.
    matches
        Pairs (coefficient, a label per node), for the number of ties whose ends share a label.
    stars
        A dict {k: coefficient}, for the number of k-stars, Σᵢ C(degreeᵢ, k).
    triangles
        The coefficient of the number of triangles.
    gwesp, decay
        The coefficient of the geometrically weighted edgewise shared partners,
        eᵅ Σ over ties (1 − (1 − e⁻ᵅ)ˢ) for a tie with s shared partners, and its decay α ≥ 0.
    sweeps
        The Gibbs sweeps behind each simulated draw; without stars, triangles or GWESP, draws are
        exact. Positive stars and triangles can put nearly all the mass on almost empty or almost
        full networks, between which no such chain moves.

    Examples
    --------
    >>> from genbayes import rules
    >>> path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    >>> q = ERGM(3, edges=-1.0, triangles=1.0)
    >>> [round(score, 3) for score in rules.Pseudolikelihood()(q, path).tolist()]
    [1.313, 0.693, 1.313]
    """

    def __init__(
        self,
        size: int,
        *,
        edges: Any = 0.0,
        covariates: Sequence[tuple[Any, Any]] = (),
        matches: Sequence[tuple[Any, Any]] = (),
        stars: Mapping[int, Any] | None = None,
        triangles: Any = None,
        gwesp: Any = None,
        decay: Any = 0.5,
        sweeps: int = 50,
    ) -> None:
        require_between("ERGM's size", size, 1)
        require_between("sweeps", sweeps, 0)
        self.size, self.sweeps = size, sweeps
        self._dyads = np.triu_indices(size, 1)
        self._stars = {k: _number(f"stars[{k}]", value) for k, value in (stars or {}).items()}
        if not all(isinstance(k, int | np.integer) and k >= 2 for k in self._stars):
            raise ValueError(f"The keys of stars are integers from 2, not {list(self._stars)}.")
        self._triangles = None if triangles is None else _number("triangles", triangles)
        self._gwesp = None if gwesp is None else _number("gwesp", gwesp)
        self._is_dyadic = not self._stars and triangles is None and gwesp is None
        decay = _number("decay", decay)
        require_nonnegative("decay", decay)
        # Each further shared partner is worth this fraction of the one before.
        self._discount = -namespace(decay).expm1(-decay)

        self._dyadic = _number("edges", edges) * np.ones(len(self._dyads[0]))
        for coefficient, values in covariates:
            first, second = self._at_ends("covariates", as_floats(values))
            self._dyadic = self._dyadic + _number("covariates", coefficient) * (first + second)
        for coefficient, labels in matches:
            first, second = self._at_ends("matches", namespace(labels).asarray(labels))
            self._dyadic = self._dyadic + _number("matches", coefficient) * (first == second)
        self._set_support(Adjacency(), (size, size))
        self._set_parameters()

    def _at_ends(self, name: str, values: Array) -> tuple[Array, Array]:
        if values.shape != (self.size,):
            raise ValueError(
                f"Each entry of {name} is (coefficient, one value for each of the {self.size} "
                f"nodes), but one has values of shape {values.shape}."
            )
        return values[self._dyads[0]], values[self._dyads[1]]

    def field(self, obs: Any) -> Field | None:
        if np.ndim(obs) > 2:
            return None
        return Field(np.empty((0, 2), int) if self._is_dyadic else None)

    def coordinates(self, x: Array) -> Array:
        return x[..., self._dyads[0], self._dyads[1]]

    def assemble(self, coordinates: Array) -> Array:
        dyad = np.zeros((self.size, self.size), int)
        dyad[self._dyads] = dyad.T[self._dyads] = np.arange(len(self._dyads[0]))
        ties = coordinates[..., dyad]
        return namespace(ties).triu(ties, 1) + namespace(ties).tril(ties, -1)

    def log_density(self, x: Array) -> jax.Array:
        y = as_floats(self.broadcast(x))
        ties, shared = self.coordinates(y), self.coordinates(y @ y)
        total = jnp.matmul(ties, self._dyadic)
        for k, coefficient in self._stars.items():
            total += coefficient * _binomial(y.sum(-1), k).sum(-1)
        if self._triangles is not None:
            total += self._triangles * (ties * shared).sum(-1) / 3
        if self._gwesp is not None:
            total += self._gwesp * (ties * self._tie_gwesp(shared)).sum(-1)
        return total

    def log_ratios(self, x: Array, values: Array) -> Array:
        y = as_floats(x)
        ties = self.coordinates(y)
        logits = namespace(self._dyadic).broadcast_to(self._dyadic, ties.shape)
        if not self._is_dyadic:
            shared = y @ y
            degrees = [y.sum(-1)[..., end] - ties for end in self._dyads]

            def gain(already: int) -> Array:
                one_side = (y * self._gwesp_step(shared - already)) @ y
                return self.coordinates(one_side + one_side.swapaxes(-1, -2))

            gains = None if self._gwesp is None else ties * gain(1) + (1 - ties) * gain(0)
            logits = logits + self._interaction(degrees, self.coordinates(shared), gains)
        return (values - ties[None]) * logits[None]

    def _interaction(self, degrees: list[Array], shared: Array, gains: Array) -> Array:
        """What the other ties add to the log odds of one.

        `degrees` are those of its ends without it, `shared` counts their shared partners, and
        `gains` is the GWESP that it adds to the ties from its ends to those partners.
        """
        total: Array = 0.0
        for k, coefficient in self._stars.items():
            total = total + coefficient * sum(_binomial(degree, k - 1) for degree in degrees)
        if self._triangles is not None:
            total = total + self._triangles * shared
        if self._gwesp is not None:
            total = total + self._gwesp * (self._tie_gwesp(shared) + gains)
        return total

    def _tie_gwesp(self, shared: Array) -> Array:
        """The GWESP of one tie that has this many shared partners."""
        return (1 - self._gwesp_step(shared)) / (1 - self._discount)

    def _gwesp_step(self, shared: Array) -> Array:
        """What one more shared partner adds to the GWESP of a tie that has this many."""
        xp = namespace(shared, self._discount)
        return xp.where(shared > 0, self._discount ** xp.maximum(shared, 1), 1.0)

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        def thresholds(key: jax.Array) -> Array:
            return jax.random.logistic(key, self._dyadic.shape) / power - self._dyadic

        def redraw(state: Any, dyad: Any) -> tuple[Any, None]:
            (y, shared), (ends, threshold) = state, dyad
            rows, partners = y[ends], shared[ends]
            tie = rows[0, ends[1]]
            gains = (rows[0] * rows[1] * self._gwesp_step(partners - tie).sum(0)).sum()
            odds = self._interaction(list(rows.sum(1) - tie), partners[0, ends[1]], gains)
            change = (odds > threshold) - tie
            # Only the rows and columns of its ends change in y @ y, whose diagonal is not used.
            partners = partners + change * rows[::-1].at[np.arange(2), ends].set(0)
            shared = shared.at[ends].set(partners).at[:, ends].set(partners.T)
            return (y.at[ends, ends[::-1]].add(change), shared), None

        def sweep(state: Any, key: jax.Array) -> tuple[Any, None]:
            return jax.lax.scan(redraw, state, (np.stack(self._dyads, 1), thresholds(key)))

        start_key, chain_key = jax.random.split(key)
        y = self.assemble((thresholds(start_key) < 0).astype(float))
        if not self._is_dyadic:
            (y, _), _ = jax.lax.scan(sweep, (y, y @ y), jax.random.split(chain_key, self.sweeps))
        return y.astype(int)


def _number(name: str, value: Any) -> Array:
    if np.ndim(value):
        raise ValueError(f"{name} takes one number as a coefficient, not shape {np.shape(value)}.")
    return as_floats(value)


def _binomial(n: Array, k: int) -> Array:
    return math.prod((n - j) / (j + 1) for j in range(k))
