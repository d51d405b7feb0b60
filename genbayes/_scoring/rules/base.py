"""What every scoring rule shares: checks on its input, and one value per observation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import jax
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array
from genbayes._scoring.distributions import Normalized, as_density, name_of
from genbayes._scoring.rules.naming import describe
from genbayes._scoring.supports import element, is_box, is_kind, nan_outside, screen
from genbayes._scoring.unnormalized import Unnormalized


@dataclass(frozen=True, repr=False)
class Rule(ABC):
    """A proper scoring rule S(x, Q): the cost of quoting Q when x happens. Lower is better."""

    def __call__(self, q: Any, obs: Any) -> jax.Array:
        """One score per observation; for one field, one per node; for one network, one per dyad."""
        density = as_density(q)
        self.check(density)
        x, inside = screen(obs, density.support, name_of(density))
        x = density.broadcast(x)
        terms = self.terms(density, x)
        return nan_outside(terms if density.field(x) else terms.sum(-1), inside)

    @abstractmethod
    def check(self, q: Unnormalized) -> None:
        """Raise an error if the rule is not proper for this kind of density."""

    @abstractmethod
    def terms(self, q: Unnormalized, x: Array) -> Array:
        """Terms on a last axis that add up to the score of each checked, broadcast observation."""

    def __repr__(self) -> str:
        changed = [f for f in fields(self) if getattr(self, f.name) is not f.default]
        settings = ", ".join(f"{f.name}={describe(getattr(self, f.name))}" for f in changed)
        return f"{type(self).__name__}({settings})"

    def _refuse(self, q: Unnormalized, needs: str) -> NoReturn:
        raise ValueError(
            f"{self!r} needs {needs}, but the support of {name_of(q)} is {q.support!r}. "
            f"Use {_suitable_rules(q)}."
        )

    def _require_normalizer(self, q: Unnormalized) -> None:
        if not isinstance(q, Normalized):
            raise TypeError(
                f"{self!r} needs the normalising constant, which {name_of(q)} lacks. "
                f"Use {_suitable_rules(q)}."
            )


def _suitable_rules(q: Unnormalized) -> str:
    if isinstance(q, Normalized) and q.support.event_dim and not is_box(q.support):
        return "rules.Log()"
    if q.support.is_discrete:
        counts = isinstance(element(q.support), constraints.integer_greater_than)
        return "rules.Count()" if counts else "rules.Pseudolikelihood()"
    if is_box(q.support) or is_kind(q.support, constraints.sphere, constraints.simplex):
        return "rules.Hyvarinen()"
    return "a transformation of the data to a box, a sphere or a simplex, and rules.Hyvarinen()"
