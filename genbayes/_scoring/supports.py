"""The sets that observations live in: reading NumPyro's constraints, and checking data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, aligned, as_floats, is_traced, namespace, with_rank


class Support(Constraint):
    """A constraint without parameters that holds the value 1, and prints as a phrase."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def feasible_like(self, prototype: Any) -> Array:
        return np.ones(np.shape(prototype), dtype=int)

    def eq(self, other: object, static: bool = False) -> bool:
        return type(self) is type(other)

    def tree_flatten(self) -> Any:
        return (), ((), {})


class Labels(Support):
    """Two classes, in either of the usual codings but not in both at once."""

    description = "labels 0/1 or ±1"
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        return (x == 1) | (x == 0) | ((x == -1) & ~namespace(x).any(x == 0))


class Spins(Support):
    """The values −1 and +1."""

    description = "spins ±1 (for 0/1 data, pass 2 * x - 1 with a signed dtype)"
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        return (x == 1) | (x == -1)


class Each(constraints.independent):
    """`constraints.independent`, but NumPy data are checked in NumPy."""

    def __call__(self, x: Any) -> Array:
        return contains(self, x)

    def __repr__(self) -> str:
        kind = "vectors" if self.event_dim == 1 else f"arrays with {self.event_dim} axes"
        return f"{kind} of {self.base_constraint!r}"


def element(support: Constraint) -> Constraint:
    """The constraint on each entry of a product, or else the support itself."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_kind(support: Constraint, *kinds: Constraint) -> bool:
    """Whether a support is one of NumPyro's constant constraints.

    Their `==` compares bounds, so it takes the interval (−π, π) for the circle.
    """
    return isinstance(support, tuple(type(kind) for kind in kinds))


def bounds(support: Constraint) -> tuple[Array, Array]:
    """The least and greatest value of each entry, infinite where there is none."""
    entry = element(support)
    if isinstance(entry, Spins):
        return -1.0, 1.0
    if is_kind(entry, constraints.boolean):
        return 0.0, 1.0
    return getattr(entry, "lower_bound", -np.inf), getattr(entry, "upper_bound", np.inf)


def is_box(support: Constraint) -> bool:
    """Whether each entry ranges over the line, a half-line, an interval or the circle."""
    entry = element(support)
    intervals = (constraints.greater_than, constraints.less_than, constraints.interval)
    return is_kind(entry, constraints.real) or isinstance(entry, intervals)


def contains(support: Constraint, x: Array) -> Array:
    """Whether each observation is finite and lies in the support."""
    entry = element(support)
    xp = namespace(x, entry)
    # NumPyro's constraints pick NumPy or JAX by the type of x alone.
    x = xp.asarray(x)
    if xp is jnp:
        x = with_rank(x, max(np.ndim(bound) for bound in bounds(support)))
        entry = _at_rank(entry, x.ndim)
    with np.errstate(invalid="ignore"):
        inside = xp.asarray(entry(x))
    inside = inside & xp.isfinite(x).all(tuple(range(-entry.event_dim, 0)))
    return inside.all(tuple(range(entry.event_dim - support.event_dim, 0)))


def _at_rank(entry: Constraint, rank: int) -> Constraint:
    leaves, layout = entry.tree_flatten()
    if entry.event_dim or not leaves:
        return entry
    return entry.tree_unflatten(layout, [with_rank(leaf, rank) for leaf in leaves])


def screen(obs: Any, support: Constraint, owner: str) -> tuple[Array, Array | None]:
    """Check observations against a support, and return them as floats.

    Known values outside it are an error. Traced ones cannot be, so the second result then says
    which are inside, for `nan_outside`.
    """
    x = as_floats(obs)
    if x.ndim < support.event_dim:
        raise ValueError(
            f"obs has shape {x.shape}, but the support of {owner} is {support!r}, so one "
            f"observation fills the last {support.event_dim} of its axes."
        )
    inside = contains(support, x)
    if is_traced(inside):
        return x, inside
    if not inside.all():
        first = tuple(int(i) for i in np.argwhere(~inside)[0])
        event_shape = x.shape[x.ndim - support.event_dim :]
        value = np.broadcast_to(x, inside.shape + event_shape)[first]
        place = f", at index {', '.join(map(str, first))}," if first else ""
        raise ValueError(
            f"obs is outside the support of {owner}, which is {support!r}. The first of "
            f"{np.sum(~inside)} such observations{place} is "
            f"{np.array2string(np.asarray(value), threshold=12)}. Recode or drop them."
        )
    return x, None


def nan_outside(values: Array, inside: Array | None) -> Array:
    """The values, and NaN where `inside` is false. Multiplying spoils the gradient as well."""
    if inside is None:
        return jnp.asarray(values)
    values, inside = aligned(values, inside)
    return values * jnp.where(inside, 1.0, jnp.nan)
