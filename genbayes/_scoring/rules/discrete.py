"""Local rules for discrete data, which read ratios of q between neighbouring outcomes."""

from dataclasses import dataclass

import jax.numpy as jnp
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array, namespace
from genbayes._scoring.grids import Grid
from genbayes._scoring.rules.base import Rule
from genbayes._scoring.rules.forms import Form, space
from genbayes._scoring.shortcuts.elementary import total
from genbayes._scoring.supports import bounds, is_counts, is_grid
from genbayes._scoring.unnormalized import Unnormalized


class DiscreteRule(Rule):
    """A local rule whose neighbours differ from the observation in one coordinate."""

    def check(self, q: Unnormalized) -> None:
        if not is_grid(q.support):
            self._refuse(q, "binary, categorical or count data whose coordinates vary freely")


@dataclass(frozen=True, repr=False)
class Count(DiscreteRule):
    """A local rule for counts: (x + 1)vₓ − x log vₓ₋₁, where vₓ = q(x + 1)/q(x).

    It is equation 11 of Parry (2014), with pairs of consecutive counts as cliques. For a Poisson
    it is the log score up to a constant, and for an exponential family it is convex. Vectors
    are summed over their coordinates, x is counted from the bottom of the support, and vₓ is 0
    at the top.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> [round(score, 4) for score in Count()(dist.Poisson(2.0), [0, 1]).tolist()]
    [2.0, 1.3069]
    """

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # A top to the support changes nothing, because q is 0 beyond it.
        return (Form.of(self, space(support), shape, lower=bounds(support)[0]),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        grid = Grid.at(q, x)
        (down, up), (_, can_rise) = grid.neighbours()
        return can_rise * (grid.position + 1) * jnp.exp(up) + grid.position * down


@dataclass(frozen=True, repr=False)
class DiscreteFisher(DiscreteRule):
    """The discrete Fisher score, Σⱼ (q(x⁻ʲ)/q(x))² − 2q(x)/q(x⁺ʲ).

    x⁻ʲ and x⁺ʲ have coordinate j stepped down and up: cyclically on a finite range, while for
    counts q is 0 below the support. It is a sum over cliques as in equation 11 of Parry (2014).
    It can be unbounded below, as it is for every Conway–Maxwell–Poisson sample; `Count` is not.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> [round(score, 4) for score in DiscreteFisher()(dist.Poisson(2.0), [0, 1]).tolist()]
    [-1.0, -1.75]
    """

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # Only a finite range wraps round, and so only there do the limits matter.
        limits = () if is_counts(support) else bounds(support)
        return (Form.of(self, space(support), shape, *limits),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        grid = Grid.at(q, x)
        xp = namespace(grid.position, grid.last)
        is_cyclic = xp.isfinite(grid.last)
        below = xp.where(grid.position > 0, grid.position - 1, xp.where(is_cyclic, grid.last, 0))
        above = xp.where(grid.position < grid.last, grid.position + 1, 0)
        down, up = grid.log_ratios(xp.stack([below, above]))
        return (is_cyclic | (grid.position > 0)) * jnp.exp(2 * down) - 2 * jnp.exp(-up)


@dataclass(frozen=True, repr=False)
class ProbabilityFlow(DiscreteRule):
    """The minimum probability flow score, Σ (q(y)/q(x))^½ over the neighbours y of x.

    A neighbour changes one coordinate: to any other value of a finite range, or by one for a
    count. It is equation 11 of Parry (2014), with φ = 2(q(x)q(y))^½ on each such pair.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{ProbabilityFlow()(dist.Bernoulli(0.8), 1):.2f}")
    0.50
    """

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # A neighbour outside the support adds 0, so the limits matter only in being finite.
        extent = "without end" if is_counts(support) else "in a finite range"
        return (Form.of(self, f"{space(support)} {extent}", shape),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        grid = Grid.at(q, x)
        if is_counts(q.support):
            log_ratios, is_neighbour = grid.neighbours()
        else:
            log_ratios, is_neighbour = grid.all_log_ratios(), ~grid.is_current()
        return total(is_neighbour * jnp.exp(log_ratios / 2))
