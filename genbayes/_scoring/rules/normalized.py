"""Rules that need the normalising constant."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array
from genbayes._scoring.rules.base import NormalizedRule
from genbayes._scoring.rules.forms import Form, measure
from genbayes._scoring.rules.integrals import crps, has_power_integral, log_power_integral
from genbayes._scoring.settings import require_between
from genbayes._scoring.shortcuts.elementary import pick, total
from genbayes._scoring.unnormalized import Unnormalized


@dataclass(frozen=True, repr=False)
class Log(NormalizedRule):
    """The logarithmic score, −log q(x), which gives the likelihood (Parry 2014, equation 4).

    Its entropy is Shannon's, and its divergence Kullback and Leibler's.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{Log()(dist.Normal(0, 1), 1.0):.4f}")
    1.4189
    """

    def terms(self, q: Unnormalized, x: Array) -> Array:
        return -q.log_density(x)[..., None]


class _PowerRule(NormalizedRule):
    """A rule that reads q(x) and the integral of a power of q."""

    def check(self, q: Unnormalized) -> None:
        super().check(q)
        if not has_power_integral(q):
            self._refuse(q, "one number, independent numbers, a normal vector or a Dirichlet")

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # Unlike the log score, these give a vector something else than the sum over its entries.
        size = math.prod(shape[len(shape) - support.event_dim :])
        joint = f" of {size} numbers at once" * (size > 1)
        return (Form.of(self, f"a {measure(support)}{joint}", shape),)

    def _log_terms(self, q: Unnormalized, x: Array, power: float) -> tuple[Array, Array]:
        """log q(x) and log ∫ q^power, as one term for each observation."""
        log_q = q.log_density(x)
        log_integral = jnp.broadcast_to(log_power_integral(q, power), log_q.shape)
        return log_q[..., None], log_integral[..., None]


@dataclass(frozen=True, repr=False)
class Brier(_PowerRule):
    """The Brier score, ½Σ_y (q(y) − [y = x])² = ½Σ_y q(y)² − q(x) + ½ (Brier 1950).

    For a binary x it is (x − q(1))². For a density, an integral replaces the second form's sum.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{Brier()(dist.Bernoulli(0.8), 1):.2f}")
    0.04
    """

    def terms(self, q: Unnormalized, x: Array) -> Array:
        if (p := q.probabilities(x.ndim)) is not None:
            return ((total(p, jnp.square) + 1) / 2 - pick(p, x))[..., None]
        log_q, log_integral = self._log_terms(q, x, 2)
        return (jnp.exp(log_integral) + 1) / 2 - jnp.exp(log_q)


@dataclass(frozen=True, repr=False)
class Spherical(_PowerRule):
    """The spherical score, −q(x) / ‖q‖₂, which is bounded (Gneiting and Raftery 2007).

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{Spherical()(dist.Bernoulli(3 / 7), 1):.2f}")
    -0.60
    """

    def terms(self, q: Unnormalized, x: Array) -> Array:
        if (p := q.probabilities(x.ndim)) is not None:
            # XLA would turn a division by the root into its far slower `rsqrt`.
            return (-pick(p, x) * jnp.sqrt(1 / total(p, jnp.square)))[..., None]
        log_q, log_integral = self._log_terms(q, x, 2)
        return -jnp.exp(log_q - log_integral / 2)


@dataclass(frozen=True, repr=False)
class DensityPower(_PowerRule):
    """The density power score, −q(x)^β / β + ∫ q^(1+β) / (1 + β), which discounts outliers.

    An observation's pull is weighted by q(x)^β. As β → 0 it becomes the log score less a
    constant, and at β = 1 it is the Brier score less ½. It is equation 6 of Parry (2014) with
    H(Q) = −∫ q^(1+β) / (β(1 + β)).

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> rule = DensityPower(0.5)
    >>> print(f"{rule(dist.Normal(0, 1), 10.0):.4f} {rule(dist.Normal(0, 1), 1000.0):.4f}")
    0.3438 0.3438
    """

    beta: float

    def __post_init__(self) -> None:
        require_between("DensityPower's beta (for 0, use rules.Log())", self.beta, 0)
        object.__setattr__(self, "beta", float(self.beta))

    def terms(self, q: Unnormalized, x: Array) -> Array:
        log_q, log_integral = self._log_terms(q, x, 1 + self.beta)
        return jnp.exp(log_integral) / (1 + self.beta) - jnp.exp(self.beta * log_q) / self.beta


@dataclass(frozen=True, repr=False)
class CRPS(NormalizedRule):
    """The continuous ranked probability score, E|X − x| − ½E|X − X′| (Gneiting and Raftery 2007).

    X and X′ are independent draws from Q. The score has the units of x, and grows only linearly
    with the error. For counts and ordered categories it is the ranked probability score.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{CRPS()(dist.Normal(0, 1), 0.0):.4f}")
    0.2337
    """

    def check(self, q: Unnormalized) -> None:
        super().check(q)
        if q.support.event_dim:
            self._refuse(q, "a distribution of one number")

    def _forms(self, support: Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        # It reads only the distribution function, which counts and real numbers both have.
        return (Form.of(self, "numbers", shape),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        return crps(q, x)[..., None]
