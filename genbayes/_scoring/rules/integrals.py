"""The two integrals that normalised rules need: in closed form if known, else numerically."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaincc, gammaln, i0e, i1e, logsumexp

from genbayes._scoring.arrays import Array, nan_unless
from genbayes._scoring.distributions import Normalized, unexpanded
from genbayes._scoring.quadrature import LONGEST_RANGE, expectation, quadrature, range_length
from genbayes._scoring.shortcuts.elementary import normal_cdf, softplus
from genbayes._scoring.unnormalized import Unnormalized
from genbayes._scoring.wide_counts import log_power_sum, ranked_probability_score


def log_power_integral(q: Unnormalized, power: float) -> jax.Array:
    """log ∫ q^power, or log Σ q^power, in the batch shape of `q`. It is NaN if infinite."""
    base = unexpanded(q)
    assert base is not None
    with jax.numpy_rank_promotion("allow"):
        if isinstance(base, dist.Independent):
            axes = tuple(range(-base.reinterpreted_batch_ndims, 0))
            value = log_power_integral(Normalized(base.base_dist), power).sum(axes)
        elif type(base) in _POWER_INTEGRALS:
            value = _POWER_INTEGRALS[type(base)](base, power)
        elif type(base) is dist.Poisson and power == 2:
            value = jnp.log(i0e(2.0 * base.rate))
        elif _is_long_count(base):
            value = log_power_sum(Normalized(base), power)
        elif base.support.is_discrete:
            value = logsumexp(power * quadrature(base).log_weights, axis=0)
        else:
            log_q = Normalized(base).log_density
            value = jnp.log(expectation(base, lambda x: jnp.exp((power - 1) * log_q(x))))
    return jnp.broadcast_to(value, q.batch_shape)


def _is_long_count(q: Any) -> bool:
    """Whether `q` is discrete, with too many values to sum them all."""
    return q.support.is_discrete and range_length(Normalized(q)) > LONGEST_RANGE


def has_power_integral(q: Unnormalized) -> bool:
    """Whether `log_power_integral` has a formula or a numerical method for `q`."""
    base = unexpanded(q)
    if isinstance(base, dist.Independent):
        return has_power_integral(Normalized(base.base_dist))
    return q.support.event_dim == 0 or type(base) in _POWER_INTEGRALS


def _normal_power(log_scale: Array, power: float) -> Array:
    return (1 - power) * (log_scale + np.log(2 * np.pi) / 2) - np.log(power) / 2


def _log_normal_power(q: dist.LogNormal, power: float) -> Array:
    tilt = (1 - power) * q.loc + ((1 - power) * q.scale) ** 2 / (2 * power)
    return _normal_power(jnp.log(q.scale), power) + tilt


def _multivariate_normal_power(q: dist.MultivariateNormal, power: float) -> Array:
    return _normal_power(jnp.log(jnp.diagonal(q.scale_tril, axis1=-2, axis2=-1)), power).sum(-1)


def _student_power(df: Array, scale: Array, power: float) -> Array:
    def log_integral(exponent: Array) -> Array:
        """Of (1 + (x / scale)² / df)^(−exponent)."""
        return jnp.log(scale * jnp.sqrt(np.pi * df)) + gammaln(exponent - 0.5) - gammaln(exponent)

    return log_integral(power * (df + 1) / 2) - power * log_integral((df + 1) / 2)


def _gamma_power(shape: Array, rate: Array, power: float) -> Array:
    new = power * (shape - 1) + 1
    value = gammaln(new) - power * gammaln(shape) - new * np.log(power)
    return nan_unless(new > 0, value + (power - 1) * jnp.log(rate))


def _dirichlet_power(concentration: Array, power: float) -> Array:
    def log_beta(a: Array) -> Array:
        return gammaln(a).sum(-1) - gammaln(a.sum(-1))

    new = power * (concentration - 1) + 1
    return nan_unless((new > 0).all(-1), log_beta(new) - power * log_beta(concentration))


def _beta_power(q: dist.Beta, power: float) -> Array:
    both = jnp.broadcast_arrays(q.concentration1, q.concentration0)
    return _dirichlet_power(jnp.stack(both, axis=-1), power)


def _bernoulli_power(q: dist.BernoulliLogits, power: float) -> Array:
    logits = 1.0 * q.logits
    return softplus(power * logits) - power * softplus(logits)


def _categorical_power(q: dist.CategoricalLogits, power: float) -> Array:
    return logsumexp(power * jax.nn.log_softmax(1.0 * q.logits), axis=-1)


def _von_mises_power(q: dist.VonMises, power: float) -> Array:
    kappa = 1.0 * q.concentration
    return jnp.log(2 * np.pi * i0e(power * kappa)) - power * jnp.log(2 * np.pi * i0e(kappa))


_POWER_INTEGRALS: dict[type, Callable[[Any, float], Array]] = {
    dist.BernoulliLogits: _bernoulli_power,
    dist.Beta: _beta_power,
    dist.CategoricalLogits: _categorical_power,
    dist.Cauchy: lambda q, power: _student_power(1.0, q.scale, power),
    dist.Dirichlet: lambda q, power: _dirichlet_power(q.concentration, power),
    dist.Exponential: lambda q, power: _gamma_power(1.0, q.rate, power),
    dist.Gamma: lambda q, power: _gamma_power(q.concentration, q.rate, power),
    dist.Laplace: lambda q, power: (1 - power) * jnp.log(2 * q.scale) - np.log(power),
    dist.LogNormal: _log_normal_power,
    dist.MultivariateNormal: _multivariate_normal_power,
    dist.Normal: lambda q, power: _normal_power(jnp.log(q.scale), power),
    dist.StudentT: lambda q, power: _student_power(q.df, q.scale, power),
    dist.VonMises: _von_mises_power,
}


def crps(q: Unnormalized, x: Array) -> jax.Array:
    """E|X − x| − ½E|X − X′| for X and X′ drawn independently from `q`."""
    base = unexpanded(q)
    with jax.numpy_rank_promotion("allow"):
        if type(base) in _CRPS:
            return _CRPS[type(base)](base, 1.0 * x)
        if _is_long_count(base):
            return ranked_probability_score(Normalized(base), x)
        # This is twice the mean pinball loss of all the quantiles, in which nothing cancels.
        table = quadrature(base, split=x)
        below, above = table.tail_masses()
        gap = table.nodes - x
        return 2 * table.mean(gap * jnp.where(gap > 0, above, -below))


def _normal_crps(q: dist.Normal, x: Array) -> Array:
    z = (x - q.loc) / q.scale
    rest = (2**0.5 * jnp.exp(-(z**2) / 2) - 1) / np.pi**0.5
    return q.scale * (z * (2 * normal_cdf(z) - 1) + rest)


def _laplace_crps(q: dist.Laplace, x: Array) -> Array:
    distance = jnp.abs(x - q.loc)
    return distance + q.scale * (jnp.exp(-distance / q.scale) - 0.75)


def _logistic_crps(q: dist.Logistic, x: Array) -> Array:
    z = (x - q.loc) / q.scale
    return q.scale * (2 * softplus(z) - z - 1)


def _log_normal_crps(q: dist.LogNormal, x: Array) -> Array:
    z = (jnp.log(x) - q.loc) / q.scale
    below = normal_cdf(z - q.scale) - normal_cdf(-q.scale / 2**0.5)
    return x * (2 * normal_cdf(z) - 1) - 2 * q.mean * below


def _poisson_crps(q: dist.Poisson, x: Array) -> Array:
    rate = 1.0 * q.rate
    error = (x - rate) * (2 * gammaincc(x + 1, rate) - 1) + 2 * rate * jnp.exp(q.log_prob(x))
    return error - rate * (i0e(2 * rate) + i1e(2 * rate))


_CRPS: dict[type, Callable[[Any, Array], Array]] = {
    dist.Exponential: lambda q, x: x + (2 * jnp.exp(-q.rate * x) - 1.5) / q.rate,
    dist.Laplace: _laplace_crps,
    dist.Logistic: _logistic_crps,
    dist.LogNormal: _log_normal_crps,
    dist.Normal: _normal_crps,
    dist.Poisson: _poisson_crps,
}
