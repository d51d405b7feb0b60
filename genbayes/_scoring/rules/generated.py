"""Rules derived from an entropy by automatic differentiation."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, column, is_traced, nan_unless, vmap_leading
from genbayes._scoring.derivatives import derivatives_up_to, relative_derivatives, total_derivative
from genbayes._scoring.grids import Grid
from genbayes._scoring.quadrature import quadrature
from genbayes._scoring.rules import propriety
from genbayes._scoring.rules.base import NormalizedRule
from genbayes._scoring.rules.conditional import conditionals
from genbayes._scoring.rules.continuous import SmoothRule, has_no_boundary
from genbayes._scoring.rules.discrete import DiscreteRule
from genbayes._scoring.rules.forms import Form, space
from genbayes._scoring.shortcuts.elementary import map_vectors, total
from genbayes._scoring.supports import bounds, is_box, is_counts
from genbayes._scoring.unnormalized import Unnormalized

# Where a support is unbounded, phi is tried on a stretch this long, which covers standardised data.
_TRIAL_WIDTH = 8.0
# On a boundary, phi counts as 0 below this share of its usual size: single precision's rounding.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True, repr=False, init=False)
class FromEntropy(NormalizedRule):
    """The rule whose entropy is H: H(q) + ∂H/∂qₓ − Σ_y q_y ∂H/∂q_y (Parry 2014, equation 6).

    `entropy` is a concave function of the vector of probabilities of a discrete variable.
    Shannon's entropy gives `Log`, and (1 − Σq²)/2 gives `Brier`.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> rule = FromEntropy(lambda q: (1 - (q**2).sum()) / 2)
    >>> print(f"{rule(dist.Bernoulli(0.8), 1):.2f}")
    0.04
    """

    # Not named `entropy`, which is a method of every rule.
    function: Callable[[Array], Array]

    def __init__(self, entropy: Callable[[Array], Array]) -> None:
        object.__setattr__(self, "function", entropy)

    def check(self, q: Unnormalized) -> None:
        super().check(q)
        if q.support.event_dim or not q.support.is_discrete:
            self._refuse(q, "one discrete variable")

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # The entropy sees a vector, whose length and first outcome follow the support.
        return (Form.of(self, space(support), shape, *bounds(support)),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        p, observed = _outcomes(q, x)
        points = propriety.positive_points(len(p))
        points /= points.sum(-1, keepdims=True)
        propriety.require_concave(self.function, points)

        def scores(p: Array) -> Array:
            entropy, gradient = jax.value_and_grad(self.function)(p)
            return entropy + gradient - jnp.sum(p * gradient)

        return nan_unless(observed.any(0), _at_observed(scores, p, observed))[..., None]


def _outcomes(q: Unnormalized, x: Array) -> tuple[Array, Array]:
    """Return the probability of each outcome on a first axis, and which of them is `x`."""
    if (p := q.probabilities(x.ndim)) is not None:
        return p, column(np.arange(len(p)), x.ndim) == x[None]
    nodes, log_weights = quadrature(q, split=x)
    # Where ranges differ, the shorter ones repeat their last node with no weight.
    observed = nodes == x[None]
    return jnp.exp(log_weights), observed & (jnp.cumsum(observed, axis=0) == 1)


@dataclass(frozen=True, repr=False)
class FromCliques(DiscreteRule):
    """The local rule Σ ∂φ(q_K)/∂qₓ over the cliques K that hold x (Parry 2014, equation 11).

    Parameters
    ----------
    phi
        A concave, 1-homogeneous function of the vector of q on a clique, in increasing order of
        the coordinate that varies. −Σ q log(q/Σq) gives `Pseudolikelihood`.
    cliques
        "coordinates": all the values of one coordinate, with the rest fixed. "pairs": two
        consecutive values of one coordinate. The default is the second for counts, else the first.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro.distributions as dist
    >>> rule = FromCliques(lambda q: -(q * jnp.log(q / q.sum())).sum())
    >>> print(f"{rule(dist.Bernoulli(0.5), 1):.4f}")
    0.6931
    """

    phi: Callable[[Array], Array]
    cliques: str | None = None

    def __post_init__(self) -> None:
        if self.cliques not in (None, "coordinates", "pairs"):
            raise ValueError(f"cliques must be 'coordinates' or 'pairs', not {self.cliques!r}.")

    def check(self, q: Unnormalized) -> None:
        super().check(q)
        if self.cliques == "coordinates" and is_counts(q.support):
            self._refuse(q, "a finite range, or cliques='pairs'")

    def terms(self, q: Unnormalized, x: Array) -> Array:
        grid = Grid.at(q, x)
        if self.cliques != "pairs" and not is_counts(q.support):
            return self._observed_gradient(grid.all_log_ratios(), grid.is_current())
        (down, up), exists = grid.neighbours()
        here = jnp.zeros_like(down)
        # The first axis runs within a pair, and the second over the pair below and the one above.
        pairs = jnp.array([[down, here], [here, up]])
        observed = ~np.eye(2, dtype=bool).reshape((2, 2) + (1,) * here.ndim)
        return total(exists * self._observed_gradient(pairs, observed))

    def _observed_gradient(self, log_ratios: Array, observed: Array) -> Array:
        points = propriety.positive_points(len(log_ratios))
        propriety.require_homogeneous(self.phi, points)
        propriety.require_concave(self.phi, points)
        # The gradient of φ is 0-homogeneous, so q may be normalised, and then cannot overflow.
        return _at_observed(jax.grad(self.phi), jax.nn.softmax(log_ratios, axis=0), observed)


def _at_observed(function: Callable[[Array], Array], p: Array, observed: Array) -> Array:
    """The observed entry of `function(p)`, for probability vectors p along the first axis."""
    # An outcome whose probability underflows would turn 0 log 0 into NaN. A third of the
    # exponent's range leaves room for second derivatives.
    floor = float(jnp.finfo(p.dtype).tiny) ** (1 / 3)

    def one(p: Array, observed: Array) -> Array:
        values = function(jnp.where(observed | ~(p < floor), p, floor))
        return jnp.where(observed, values, 0.0).sum()

    return map_vectors(one, p, observed)


@dataclass(frozen=True, repr=False)
class FromLocalEntropy(SmoothRule):
    """The local rule Σⱼ (−d/dx)ʲ ∂φ/∂q⁽ʲ⁾, for j from 0 to k (Parry 2014, equations 7 and 8).

    Its entropy is ∫φ, and it reads 2k derivatives of q. A vector is scored one coordinate at a
    time, given the rest.

    Parameters
    ----------
    phi
        `phi(x, q, q′, …, q⁽ᵏ⁾)` takes numbers. It is concave and 1-homogeneous in all but x. On a
        boundary it must vanish, as must its first k − 1 derivatives in x. −q′²/(2q) gives
        `Hyvarinen`.
    order
        k, the highest derivative that φ takes: 1 for a rule of order 2, and 2 for one of order 4.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> rule = FromLocalEntropy(lambda x, q, dq: -(dq**2) / (2 * q))
    >>> print(f"{rule(dist.Normal(0, 1), 2.0):.2f}")
    1.00
    """

    phi: Callable[..., Array]
    order: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.order, int) or self.order < 1:
            raise ValueError(f"order counts phi's derivatives of q, from 1, but is {self.order!r}.")
        positions = np.linspace(0.1, 0.9, propriety.NUM_POINTS)
        propriety.require_homogeneous(self._local_entropy, self._points(), positions)

    def _local_entropy(self, derivatives: Array, x: Array) -> Array:
        return self.phi(x, *derivatives)

    def _points(self) -> np.ndarray:
        """Positive values of q, with derivatives of either sign."""
        points = propriety.positive_points(self.order + 1)
        points[..., 1:] = np.log(points[..., 1:])
        return points

    def check(self, q: Unnormalized) -> None:
        if not is_box(q.support) or is_traced(bounds(q.support)):
            self._refuse(q, "continuous data in a box with fixed limits")
        super().check(q)
        lower, upper = (np.ravel(bound) for bound in np.broadcast_arrays(*bounds(q.support)))
        low = lower[0] if np.isfinite(lower[0]) else min(upper[0], _TRIAL_WIDTH / 2) - _TRIAL_WIDTH
        high = upper[0] if np.isfinite(upper[0]) else low + _TRIAL_WIDTH
        inside = np.linspace(low, high, propriety.NUM_POINTS + 2)[1:-1]
        propriety.require_concave(self._local_entropy, self._points(), inside)
        edges = np.unique([edge for edge in (*lower, *upper) if np.isfinite(edge)])
        if len(edges) and not has_no_boundary(q.support) and not self._vanishes_at(edges, inside):
            self._refuse(q, "a phi that vanishes on the boundary, such as -(x * dq)**2 / q at 0")

    def _vanishes_at(self, edges: np.ndarray, inside: np.ndarray) -> bool:
        def size(point: Array, x: Array) -> Array:
            in_x = derivatives_up_to(lambda at: self._local_entropy(point, at), x, self.order - 1)
            return sum(jnp.abs(derivative) for derivative in in_x)

        positions = np.concatenate([np.resize(edges, len(inside)), inside])
        sizes = propriety.evaluate(size, [np.concatenate(self._points())], positions)
        on_edge, within = sizes.reshape(2, -1)
        return bool(on_edge.max() <= _NEGLIGIBLE * np.median(within))

    def _derivative_weight(self, q: Unnormalized, x: Array) -> Array:
        at_x = vmap_leading(lambda at: self._local_entropy(np.ones(self.order + 1), at), x.ndim)
        return jnp.abs(at_x(x))

    def terms(self, q: Unnormalized, x: Array) -> Array:
        density, values = conditionals(q, x)
        values = jnp.asarray(values)
        # Dividing q by its value at x changes nothing, by homogeneity, and avoids overflow.
        _, *of_log_q = derivatives_up_to(density.log_density, values, 2 * self.order)
        point = values, *relative_derivatives(of_log_q)

        def term(j: int) -> Array:
            partial = vmap_leading(jax.grad(self.phi, j + 1), values.ndim)
            for _ in range(j):
                partial = total_derivative(partial)
            return (-1) ** j * partial(*point[: self.order + j + 2])

        return jnp.reshape(sum(map(term, range(self.order + 1))), q.coordinates(x).shape)
