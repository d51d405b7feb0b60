"""The sets that observations live in: reading NumPyro's constraints, and checking data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, as_floats, is_traced, namespace, nan_unless, with_rank


class DiscreteSupport(Constraint):
    """A discrete constraint without parameters, which prints as a phrase."""

    description: str
    is_discrete = True

    def __repr__(self) -> str:
        return self.description

    def feasible_like(self, prototype: Any) -> Array:
        return np.ones(np.shape(prototype), dtype=int)

    def eq(self, other: object, static: bool = False) -> bool:
        return type(self) is type(other)

    def tree_flatten(self) -> Any:
        return (), ((), {})


class TwoClasses(DiscreteSupport):
    """Two classes, in either of the usual codings but not in both at once."""

    description = "labels 0/1 or ±1"

    def __call__(self, x: Any) -> Array:
        return (x == 1) | (x == 0) | ((x == -1) & ~namespace(x).any(x == 0))


class Spins(DiscreteSupport):
    """The values −1 and +1."""

    description = "spins ±1 (for 0/1 data, pass 2 * x - 1 with a signed dtype)"

    def __call__(self, x: Any) -> Array:
        return (x == 1) | (x == -1)


class Adjacency(DiscreteSupport):
    """An undirected network without loops."""

    description = "adjacency matrices (symmetric, 0/1, with a zero diagonal)"
    event_dim = 2

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        x = xp.asarray(x)
        if x.shape[-1] != x.shape[-2]:
            return np.zeros(x.shape[:-2], dtype=bool)
        ties = ((x == 0) | (x == 1)) & (x == xp.swapaxes(x, -1, -2))
        return ties.all((-2, -1)) & (xp.diagonal(x, axis1=-2, axis2=-1) == 0).all(-1)

    def feasible_like(self, prototype: Any) -> Array:
        return np.zeros(np.shape(prototype), dtype=int)


class Entrywise(constraints.independent):
    """The same constraint on every entry, as `constraints.independent`, but checked in NumPy."""

    def __call__(self, x: Any) -> Array:
        return contains(self, x)

    def __repr__(self) -> str:
        if not self.reinterpreted_batch_ndims:
            return repr(self.base_constraint)
        kind = "vectors" if self.event_dim == 1 else f"arrays with {self.event_dim} axes"
        return f"{kind} of {self.base_constraint!r}"


def entry_support(support: Constraint) -> Constraint:
    """The constraint on each entry of a product, or else the support itself."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_kind(support: Constraint, *kinds: Constraint) -> bool:
    """Whether a support is one of NumPyro's constant constraints.

    Their `==` compares bounds, so it takes the interval (−π, π) for the circle.
    """
    return isinstance(support, tuple(type(kind) for kind in kinds))


def bounds(support: Constraint) -> tuple[Array, Array]:
    """The least and greatest value of each entry, infinite where there is none."""
    entry = entry_support(support)
    if isinstance(entry, Spins):
        return -1.0, 1.0
    if isinstance(entry, Adjacency) or is_kind(entry, constraints.boolean):
        return 0.0, 1.0
    return getattr(entry, "lower_bound", -np.inf), getattr(entry, "upper_bound", np.inf)


def is_box(support: Constraint) -> bool:
    """Whether each entry ranges over the line, a half-line, an interval or the circle."""
    entry = entry_support(support)
    intervals = (constraints.greater_than, constraints.less_than, constraints.interval)
    return is_kind(entry, constraints.real) or isinstance(entry, intervals)


def is_grid(support: Constraint) -> bool:
    """Whether each entry ranges over evenly spaced values, whatever the others are."""
    entry = entry_support(support)
    ranges = (constraints.integer_interval, constraints.integer_greater_than, Spins, Adjacency)
    return is_kind(entry, constraints.boolean) or isinstance(entry, ranges)


def is_counts(support: Constraint) -> bool:
    """Whether each entry is an integer with no upper limit."""
    upper = bounds(support)[1]
    return is_grid(support) and not is_traced(upper) and bool(np.isinf(upper).any())


def is_sphere(support: Constraint) -> bool:
    return support.event_dim == 1 and is_kind(entry_support(support), constraints.sphere)


def is_simplex(support: Constraint) -> bool:
    return support.event_dim == 1 and is_kind(entry_support(support), constraints.simplex)


def is_differentiable(support: Constraint) -> bool:
    """Whether score matching can take derivatives here: in a box, on a sphere or on a simplex."""
    return is_box(support) or is_sphere(support) or is_simplex(support)


def is_same_space(first: Constraint, second: Constraint, compare_bounds: bool) -> bool:
    """Whether two supports hold the same kind of value and, if asked and known, the same range."""
    if (first.is_discrete, first.event_dim) != (second.is_discrete, second.event_dim):
        return False
    limits = list(zip(bounds(first), bounds(second), strict=True))
    return not compare_bounds or is_traced(limits) or all(np.allclose(*pair) for pair in limits)


def contains(support: Constraint, x: Array) -> Array:
    """Whether each observation is finite and lies in the support."""
    entry = entry_support(support)
    xp = namespace(x, entry)
    # NumPyro's constraints pick NumPy or JAX by the type of x alone.
    x = xp.asarray(x)
    if xp is jnp:
        x = with_rank(x, max(np.ndim(bound) for bound in bounds(support)))
        entry = _at_rank(entry, x.ndim)
    if is_sphere(support):
        # NumPyro's own test would refuse unit vectors that were made in single precision.
        return xp.abs(xp.linalg.norm(x, axis=-1) - 1) < 1e-5
    with np.errstate(invalid="ignore"):
        inside = xp.asarray(entry(x))
    inside = inside & xp.isfinite(x).all(tuple(range(-entry.event_dim, 0)))
    return inside.all(tuple(range(entry.event_dim - support.event_dim, 0)))


def _at_rank(entry: Constraint, rank: int) -> Constraint:
    leaves, layout = entry.tree_flatten()
    if entry.event_dim or not leaves:
        return entry
    return entry.tree_unflatten(layout, [with_rank(leaf, rank) for leaf in leaves])


def checked_observations(obs: Any, support: Constraint, owner: str) -> tuple[Array, Array | None]:
    """Return the observations as floats, and a mask of those inside the support if it is traced.

    Known values outside the support raise an error, and the mask is then None. Traced values cannot
    raise one, so pass the mask to `nan_outside`.
    """
    x = as_floats(obs)
    if x.ndim < support.event_dim:
        raise ValueError(
            f"obs has shape {x.shape}, but the support of {owner} is {support!r}, so one "
            f"observation fills the last {support.event_dim} of its axes."
        )
    inside = contains(support, x)
    if not is_traced(inside) and not inside.all():
        first = tuple(int(i) for i in np.argwhere(~inside)[0])
        event_shape = x.shape[x.ndim - support.event_dim :]
        value = np.broadcast_to(x, inside.shape + event_shape)[first]
        place = f", at index {', '.join(map(str, first))}," if first else ""
        raise ValueError(
            f"obs is outside the support of {owner}, which is {support!r}. The first of "
            f"{np.sum(~inside)} such observations{place} is "
            f"{np.array2string(np.asarray(value), threshold=12)}. Recode or drop them."
        )
    if is_sphere(support):
        x = x / namespace(x).linalg.norm(x, axis=-1, keepdims=True)
    return x, inside if is_traced(inside) else None


def nan_outside(values: Array, inside: Array | None) -> Array:
    """Return the values, with NaN for the observations that are not `inside` the support."""
    return jnp.asarray(values) if inside is None else nan_unless(inside, values)
