"""What a rule's formula reads from a support, which decides whether two scores are comparable."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, as_floats
from genbayes._scoring.supports import Adjacency, Spins, entry_support, is_kind

_REALS = "real numbers"
# These have no volume in the array that holds them, so a density on one has other units.
_SURFACES = {
    "the simplex": [constraints.simplex],
    "the sphere": [constraints.sphere],
    "arrays that sum to 0": [constraints.zero_sum()],
    "correlation matrices": [constraints.corr_matrix],
    "factors of correlation matrices": [constraints.corr_cholesky],
    "symmetric matrices": [constraints.positive_definite, constraints.positive_semidefinite],
    "triangular matrices": [constraints.lower_cholesky, constraints.softplus_lower_cholesky],
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Form:
    """All that one rule's formula reads from a support: a kind of space, and perhaps its limits.

    A limit has an entry for each observed number, or is None if the formula ignores it.
    `is_smooth` says whether it reads derivatives of log q along the axes of the real numbers.
    """

    rule: str = field(metadata={"static": True})
    space: str = field(metadata={"static": True})
    is_smooth: bool = field(metadata={"static": True})
    lower: Array | None
    upper: Array | None

    @classmethod
    def of(
        cls, rule: Any, space: str, shape: tuple[int, ...], lower: Any = None, upper: Any = None
    ) -> Form:
        def per_entry(limit: Any) -> Array | None:
            if limit is None:
                return None
            limit = as_floats(limit)
            return jnp.broadcast_to(limit, jnp.broadcast_shapes(limit.shape, shape))

        is_smooth = rule._reads_derivatives and space == _REALS
        return cls(type(rule).__name__, space, is_smooth, per_entry(lower), per_entry(upper))


def _surface(support: Constraint) -> str | None:
    entry = entry_support(support)
    return next((name for name, kinds in _SURFACES.items() if is_kind(entry, *kinds)), None)


def measure(support: Constraint) -> str:
    """What q(x) is on this support: a probability, a density, or a density on some surface."""
    if support.is_discrete:
        return "probability"
    return f"density on {surface}" if (surface := _surface(support)) else "density"


def space(support: Constraint) -> str:
    """The kind of space, which decides what a local rule takes for the neighbours of a point."""
    entry = entry_support(support)
    if isinstance(entry, Spins | Adjacency):
        return "spins" if isinstance(entry, Spins) else "networks"
    return "integers" if support.is_discrete else _surface(support) or _REALS
