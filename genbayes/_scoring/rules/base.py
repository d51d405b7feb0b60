"""What every scoring rule shares: checks on its input, sums, entropy and divergence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from numpyro.distributions.constraints import Constraint

from genbayes._scoring import supports
from genbayes._scoring.arrays import Array
from genbayes._scoring.distributions import as_density, name_of
from genbayes._scoring.rules.averages import average
from genbayes._scoring.rules.forms import Form, measure, space
from genbayes._scoring.rules.naming import describe
from genbayes._scoring.settings import require_between
from genbayes._scoring.unnormalized import Unnormalized


@dataclass(frozen=True, repr=False)
class Rule(ABC):
    """A proper scoring rule S(x, Q): the cost of quoting Q when x happens. Lower is better.

    Positive multiples and sums of proper rules are proper, and are written `a * rule + b * rule`.
    """

    # Makes a NumPy number on the left of `*` defer to __rmul__.
    __array_ufunc__ = None
    _reads_derivatives = False

    def __call__(self, q: Any, obs: Any) -> jax.Array:
        """One score per observation; for one field, one per node; for one network, one per dyad."""
        density = as_density(q)
        self.check(density)
        x, inside = supports.checked_observations(obs, density.support, name_of(density))
        x = density.broadcast(x)
        one_field = density.field(x) is not None
        if (patterns := density.patterns(x)) is not None:
            table = self.terms(patterns.density, patterns.values).sum(-1)
            scores = table[patterns.index] if one_field else patterns.counts @ table
        else:
            scores = self.terms(density, x) if one_field else self.terms(density, x).sum(-1)
        return supports.nan_outside(scores, inside)

    @property
    def is_local(self) -> bool:
        """Whether the rule ignores the normalising constant."""
        return True

    @abstractmethod
    def check(self, q: Unnormalized) -> None:
        """Raise an error if the rule is not proper for this kind of density."""

    @abstractmethod
    def terms(self, q: Unnormalized, x: Array) -> Array:
        """Return terms, on a last axis, that add up to the score of each observation in `x`.

        `x` has already been checked against the support, and broadcast to the batch shape of `q`.
        """

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        """Return what the formula reads from the support, with one `Form` for each rule in a sum.

        The scores of two predictive distributions can be compared only if these agree. By default
        they hold the kind of space and both of its limits.
        """
        has_limits = supports.is_box(support) or supports.is_grid(support)
        limits = supports.bounds(support) if has_limits else ()
        return (Form.of(self, space(support), shape, *limits),)

    def _derivative_weight(self, q: Unnormalized, x: Array) -> Array:
        """How much the score heeds the derivatives of log q at each entry of `x`."""
        return jnp.full(x.shape, float(self._reads_derivatives))

    def entropy(self, p: Any, *, rng_key: Any = 0, num_draws: int = 4000) -> jax.Array:
        """H(P) = S(P, P), the expected score of an honest quote.

        It is a sum on a space of at most 65,536 states, and a sum or an integral in one
        dimension. Otherwise it is a mean over `num_draws` draws from `p`, with Monte Carlo error.

        Examples
        --------
        >>> import numpyro.distributions as dist
        >>> from genbayes import rules
        >>> print(f"{rules.Brier().entropy(dist.Bernoulli(0.5)):.2f}")
        0.25
        """
        density = as_density(p)
        self.check(density)
        return average(lambda x: self(p, x), density, None, rng_key, num_draws)

    def divergence(self, p: Any, q: Any, *, rng_key: Any = 0, num_draws: int = 4000) -> jax.Array:
        """S(P, Q) − H(P) ≥ 0, the cost of quoting Q when P is true (Parry 2014, equation 1).

        It is computed as `entropy` is, with the same points for both scores.

        Examples
        --------
        >>> import numpyro.distributions as dist
        >>> from genbayes import rules
        >>> print(f"{rules.Brier().divergence(dist.Bernoulli(0.5), dist.Bernoulli(0.8)):.2f}")
        0.09
        """
        truth, predictive = as_density(p), as_density(q)
        self.check(truth)
        self.check(predictive)
        # A local rule takes its form from the boundary, so there the two must agree as well.
        compare_bounds = any(rule.is_local for _, rule in self._parts())
        if not supports.is_same_space(truth.support, predictive.support, compare_bounds):
            raise ValueError(
                f"A divergence compares two distributions on one space, but the support of p is "
                f"{truth.support!r} and that of q is {predictive.support!r}."
            )
        return average(lambda x: self(q, x) - self(p, x), truth, predictive, rng_key, num_draws)

    def __mul__(self, weight: float) -> Rule:
        if isinstance(weight, Rule):
            return NotImplemented
        require_between("The weight of a rule", weight, 0)
        return Combination(tuple((float(weight) * own, rule) for own, rule in self._parts()))

    __rmul__ = __mul__

    def __add__(self, other: Rule) -> Rule:
        if not isinstance(other, Rule):
            return NotImplemented
        return Combination(self._parts() + other._parts())

    def __radd__(self, other: int) -> Rule:
        # The built-in sum starts from 0.
        return self if other == 0 else NotImplemented

    def _parts(self) -> tuple[tuple[float, Rule], ...]:
        return ((1.0, self),)

    def __repr__(self) -> str:
        changed = [f for f in fields(self) if getattr(self, f.name) is not f.default]
        settings = ", ".join(f"{f.name}={describe(getattr(self, f.name))}" for f in changed)
        return f"{type(self).__name__}({settings})"

    def _refuse(self, q: Unnormalized, needs: str) -> NoReturn:
        raise ValueError(
            f"{self!r} needs {needs}, but the support of {name_of(q)} is {q.support!r}. "
            f"Use {_suitable_rule(q)}."
        )


class NormalizedRule(Rule):
    """A rule that needs the normalising constant."""

    is_local = False

    def check(self, q: Unnormalized) -> None:
        if not q.is_normalized:
            raise TypeError(
                f"{self!r} needs the normalising constant, which {name_of(q)} lacks. "
                f"Use {_suitable_rule(q)}, or give it a NumPyro distribution."
            )

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        return (Form.of(self, f"a {measure(support)}", shape),)


@dataclass(frozen=True, repr=False)
class Combination(Rule):
    """A weighted sum of rules. It is local only if each of them is (Parry 2014, equation 5)."""

    parts: tuple[tuple[float, Rule], ...]

    @property
    def is_local(self) -> bool:
        return all(rule.is_local for _, rule in self.parts)

    def check(self, q: Unnormalized) -> None:
        for _, rule in self.parts:
            rule.check(q)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        terms = [weight * rule.terms(q, x) for weight, rule in self.parts]
        if len({term.shape for term in terms}) > 1:
            terms = [term.sum(-1, keepdims=True) for term in terms]
        return sum(terms)

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        rules = sorted((rule for _, rule in self.parts), key=repr)
        return tuple(form for rule in rules for form in rule._forms(support, shape))

    def _derivative_weight(self, q: Unnormalized, x: Array) -> Array:
        return sum(weight * rule._derivative_weight(q, x) for weight, rule in self.parts)

    def _parts(self) -> tuple[tuple[float, Rule], ...]:
        return self.parts

    def __repr__(self) -> str:
        # In a fixed order, so that the same sum always has the same name.
        parts = sorted((repr(rule), weight) for weight, rule in self.parts)
        return " + ".join(name if weight == 1 else f"{weight} * {name}" for name, weight in parts)


def _suitable_rule(q: Unnormalized) -> str:
    if supports.is_grid(q.support):
        local = "rules.Count()" if supports.is_counts(q.support) else "rules.Pseudolikelihood()"
    elif supports.is_differentiable(q.support):
        local = "rules.Hyvarinen()"
    elif q.is_normalized:
        return "rules.Log()"
    else:
        return "free coordinates for the data, with rules.Hyvarinen() or rules.Count()"
    return f"{local} or rules.Log()" if q.is_normalized else local
