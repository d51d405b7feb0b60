"""Rules that score each coordinate under its distribution given all the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.grids import Grid
from genbayes._scoring.rules.base import Rule
from genbayes._scoring.rules.forms import Form, space
from genbayes._scoring.rules.normalized import Brier, Log
from genbayes._scoring.shortcuts.elementary import softplus
from genbayes._scoring.supports import Adjacency, entry_support, is_box, is_counts, is_grid
from genbayes._scoring.unnormalized import Unnormalized


@dataclass(frozen=True, repr=False)
class Conditional(Rule):
    """Σᵢ S(xⁱ, Q(· | the rest)) for a rule S of one variable (Parry 2014, equation 13).

    A conditional distribution is free of the normaliser, so this rule is local whatever S is.
    Where S needs a normaliser, each coordinate must have finitely many values, which S sees
    numbered from 0, or else Q must be a Gaussian family.

    Examples
    --------
    >>> from genbayes import families, rules
    >>> q = families.Ising(0.0, 0.0, [(0, 1)])
    >>> [round(score, 4) for score in Conditional(rules.Spherical())(q, [1, -1]).tolist()]
    [-0.7071, -0.7071]
    """

    rule: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        if isinstance(self.rule, type) or not callable(self.rule):
            raise TypeError(f"Conditional takes a rule, such as rules.Log(), not {self.rule!r}.")

    @property
    def _needs_normalizer(self) -> bool:
        return not (isinstance(self.rule, Rule) and self.rule.is_local)

    def check(self, q: Unnormalized) -> None:
        if not (is_grid(q.support) or is_box(q.support)):
            self._refuse(q, "coordinates that vary freely")
        is_finite = is_grid(q.support) and not is_counts(q.support)
        if self._needs_normalizer and not (is_finite or q.is_gaussian):
            self._refuse(q, "finitely many values in each coordinate, or a Gaussian family")

    def _forms(self, support: constraints.Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        if not isinstance(self.rule, Rule):
            return super()._forms(support, shape)
        entry = entry_support(support)
        one = constraints.boolean if isinstance(entry, Adjacency) else entry
        return (Form.of(self, space(support), shape), *self.rule._forms(one, shape))

    def _derivative_weight(self, q: Unnormalized, x: Array) -> Array:
        if not isinstance(self.rule, Rule):
            return super()._derivative_weight(q, x)
        return self.rule._derivative_weight(*conditionals(q, x)).reshape(x.shape)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        if self._needs_normalizer and q.support.is_discrete:
            grid = Grid.at(q, x)
            conditional, values = _finite_conditionals(grid), grid.position.astype(int)
        else:
            conditional, values = conditionals(q, x)
        if not isinstance(self.rule, Rule):
            assert isinstance(conditional, Normalized)
            return self.rule(_smoothed(conditional.distribution), values)
        self.rule.check(conditional)
        return self.rule.terms(conditional, values).sum(-1).reshape(q.coordinates(x).shape)


@dataclass(frozen=True, repr=False)
class Pseudolikelihood(Conditional):
    """−Σᵢ log q(xⁱ | the rest), or `Conditional(Log())` (Besag 1975; Parry 2014, equation 14).

    Examples
    --------
    >>> from genbayes import families
    >>> q = families.Ising(0.5, 0.0, [(0, 1)])
    >>> [round(score, 4) for score in Pseudolikelihood()(q, [1, 1]).tolist()]
    [0.3133, 0.3133]
    """

    rule: Rule = field(default=Log(), init=False)


@dataclass(frozen=True, repr=False)
class RatioMatching(Conditional):
    """Σᵢ (1 − q(xⁱ | the rest))² for binary data (Hyvärinen 2007; Parry 2014, section 5.1).

    It is `Conditional(Brier())`, so no coordinate can cost more than 1.

    Examples
    --------
    >>> from genbayes import families
    >>> q = families.Ising(0.5, 0.0, [(0, 1)])
    >>> [round(score, 4) for score in RatioMatching()(q, [1, 1]).tolist()]
    [0.0723, 0.0723]
    """

    rule: Rule = field(default=Brier(), init=False)


def conditionals(q: Unnormalized, x: Array) -> tuple[Unnormalized, Array]:
    """Return each coordinate's density given the rest, as one batch, and the observed values."""
    if q.support.event_dim == 0:
        return q, x
    if q.is_gaussian:
        slope, curvature = q.derivatives(x)
        normal = dist.Normal(x - slope / curvature, (-curvature) ** -0.5, validate_args=False)
        return Normalized(normal), x
    return _FullConditionals(q, x), q.coordinates(x)


class _FullConditionals(Unnormalized):
    """q as a function of one coordinate at a time, with the others held at the observation."""

    def __init__(self, q: Unnormalized, x: Array) -> None:
        self._joint, self._x = q, x
        entry = entry_support(q.support)
        self._set_support(constraints.boolean if isinstance(entry, Adjacency) else entry, ())
        self.batch_shape = q.coordinates(x).shape

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        return self._joint.log_ratios(self._x, x.reshape(-1, *self.batch_shape)).reshape(x.shape)


class _SmoothBernoulli(dist.BernoulliLogits):
    def log_prob(self, value: Array) -> jax.Array:
        # NumPyro's formula is pieced together at a logit of 0, where its derivatives are wrong.
        return -softplus((1 - 2 * value) * self.logits)


def _smoothed(q: dist.Distribution) -> dist.Distribution:
    """The distribution to give a user's own rule, which will call its `log_prob`."""
    return _SmoothBernoulli(q.logits, validate_args=False) if type(q) is dist.BernoulliLogits else q


def _finite_conditionals(grid: Grid) -> Unnormalized:
    log_ratios = grid.all_log_ratios()
    if len(log_ratios) == 2 and grid.last.all():
        return Normalized(dist.BernoulliLogits(log_ratios[1] - log_ratios[0], validate_args=False))
    return Normalized(dist.CategoricalLogits(jnp.moveaxis(log_ratios, 0, -1), validate_args=False))
