"""Gaussian models given by a precision matrix, whose determinant local rules never need."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, aligned, as_floats, nan_unless, with_rank
from genbayes._scoring.families.base import Family, MarkovField, last_axis
from genbayes._scoring.families.graphs import Graph
from genbayes._scoring.settings import require_between

# Fields up to this size are simulated by a dense Cholesky factor.
_MOST_DENSE_NODES = 2048
# Conjugate gradients need about √(condition number) steps. A field that needs more gives NaN.
_MOST_CG_STEPS = 10_000


class _Gaussian(Family):
    """exp(−½(x − loc)ᵀP(x − loc)), for a matrix P that is known by its action and its diagonal."""

    is_gaussian = True
    loc: Array
    _diagonal: Array

    @abstractmethod
    def _slope(self, x: Array) -> Array:
        """−P(x − loc)."""

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        return jnp.sum((x - with_rank(self.loc, x.ndim)) * self._slope(x), axis=-1) / 2

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        return self._slope(x), jnp.broadcast_to(-self._diagonal, x.shape)

    def log_ratios(self, x: Array, values: Array) -> Array:
        slope, curvature = self.derivatives(x)
        step = values - x[None]
        return step * (slope[None] + step * curvature[None] / 2)


def _dense_draw(key: jax.Array, precision: Array) -> jax.Array:
    noise = jax.random.normal(key, precision.shape[:1])
    return solve_triangular(jnp.linalg.cholesky(precision).T, noise, lower=False)


class GaussianGraphical(_Gaussian):
    """A multivariate normal, exp(−½(x − loc)ᵀ precision (x − loc)), without its determinant.

    A zero in `precision` is a missing edge. The Hyvärinen score, ½‖P(x − loc)‖² − tr P, needs no
    factorisation (Hyvärinen 2005), and so does not force P to be positive definite: the prior
    must, if that is wanted. Where it is not, simulated draws are NaN.

    Parameters
    ----------
    loc
        The mean: one number, or one per coordinate on the last axis.
    precision
        A square matrix, of which only the symmetric part matters.

    Examples
    --------
    >>> from genbayes import rules
    >>> q = GaussianGraphical(0.0, [[2.0, -1.0], [-1.0, 2.0]])
    >>> rules.Hyvarinen()(q, [[1.0, 1.0], [1.0, -1.0]]).tolist()
    [-3.0, 5.0]
    """

    def __init__(self, loc: Any, precision: Any) -> None:
        self.loc, matrix = with_rank(as_floats(loc), 1), as_floats(precision)
        size = last_axis(matrix)
        if matrix.shape[-2:] != (size, size) or self.loc.shape[-1] not in (1, size):
            raise ValueError(
                f"precision must have the shape (D, D) and loc the shape () or (D,), but they "
                f"have {matrix.shape} and {np.shape(loc)}."
            )
        self.precision = (matrix + matrix.swapaxes(-1, -2)) / 2
        self._diagonal = matrix.diagonal(axis1=-2, axis2=-1)
        self._set_support(constraints.real_vector, (size,))
        self._set_parameters((self.loc, 1), (self.precision, 2))

    def _slope(self, x: Array) -> Array:
        precision = with_rank(self.precision, x.ndim + 1)
        return jnp.einsum("...ij,...j->...i", precision, with_rank(self.loc, x.ndim) - x)

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        loc, precision = parameters
        return loc + _dense_draw(key, power * precision)


class GaussianField(_Gaussian, MarkovField):
    """A Gaussian Markov random field, or conditional autoregression (Besag 1975).

    With z = x − loc, it is exp(coupling · Σ over edges zᵢzⱼ − ½Σᵢ precisionᵢzᵢ²). Given the rest,
    zᵢ is normal with mean (coupling / precisionᵢ) · Σ of the neighbours and variance
    1/precisionᵢ. It is proper if each precision exceeds the sum of |coupling| at its node.
    `obs` has the shape (N,) or (n, N).

    Draws are exact, and NaN if the field is improper. Above 2,048 nodes they are also NaN unless
    that sufficient condition holds.

    Parameters
    ----------
    coupling
        One number, or one per edge on the last axis.
    precision, loc
        One number, or one per node on the last axis.
    graph
        As for `Ising`.

    Examples
    --------
    >>> from genbayes import rules
    >>> q = GaussianField(1.0, 2.0, [(0, 1)])
    >>> rules.Hyvarinen()(q, [1.0, -1.0]).tolist()
    [2.5, 2.5]
    """

    def __init__(self, coupling: Any, precision: Any, graph: Any, *, loc: Any = 0.0) -> None:
        require_between("GaussianField's precision", precision, 0)
        self.graph = Graph.read(graph, last_axis(precision, loc))
        self.coupling = self.graph.per_edge("coupling", coupling)
        self.precision = self._diagonal = self.graph.per_node("precision", precision)
        self.loc = self.graph.per_node("loc", loc)
        self._set_support(constraints.real_vector, (self.graph.size,))
        self._set_parameters((self.coupling, 1), (self.precision, 1), (self.loc, 1))

    def _slope(self, x: Array) -> Array:
        loc, precision, x = aligned(self.loc, self.precision, x)
        if loc.shape[-1] == self.coupling.shape[-1] == 1:
            # This leaves the sums over neighbours to depend on the data alone.
            sums = self.graph.neighbour_sums(x) - loc * with_rank(self.graph.degrees, x.ndim)
            coupled = with_rank(self.coupling, x.ndim) * sums
        else:
            coupled = self.graph.neighbour_sums(x - loc, self.coupling)
        return coupled - precision * (x - loc)

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        coupling, precision, loc = parameters
        coupling = jnp.broadcast_to(coupling, len(self.graph.edges))
        precision = jnp.broadcast_to(precision, self.graph.size)
        if self.graph.size > _MOST_DENSE_NODES:
            return loc + self._sparse_draw(key, coupling, precision) / jnp.sqrt(power)
        first, second = self.graph.edges.T
        matrix = jnp.diag(precision).at[first, second].set(-coupling)
        return loc + _dense_draw(key, power * matrix.at[second, first].set(-coupling))

    def _sparse_draw(self, key: jax.Array, coupling: Array, precision: Array) -> jax.Array:
        """Return a draw of precision P without factorising P, by solving Pz = b.

        The noise b has covariance P. It is cheap to draw, as P is a sum over the nodes and edges.
        """

        def times_precision(z: Array) -> Array:
            return precision * z - self.graph.neighbour_sums(z, coupling)

        node_key, edge_key = jax.random.split(key)
        surplus = precision - self.graph.neighbour_sums(np.ones(len(precision)), jnp.abs(coupling))
        on_edges = jnp.sqrt(jnp.abs(coupling)) * jax.random.normal(edge_key, coupling.shape)
        noise = jnp.sqrt(surplus) * jax.random.normal(node_key, precision.shape)
        first, second = self.graph.edges.T
        noise = noise.at[first].add(on_edges).at[second].add(-jnp.sign(coupling) * on_edges)
        tolerance = float(jnp.finfo(noise.dtype).eps) ** 0.5
        z, _ = cg(times_precision, noise, tol=tolerance / 10, maxiter=_MOST_CG_STEPS)
        residual = jnp.linalg.norm(times_precision(z) - noise)
        return nan_unless(residual < tolerance * jnp.linalg.norm(noise), z)
