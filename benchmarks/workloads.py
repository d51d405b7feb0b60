"""Posteriors to time, each written for genbayes and by hand for the other samplers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import genbayes as gb
from tests.models import coefficients, logistic, regression

UPPER = np.triu_indices(6)


class Workload(NamedTuple):
    ours: Callable
    by_hand: Callable
    data: Callable


def correlated(rng, rows, columns):
    """Covariates with correlation 0.7, and their linear predictor."""
    X = np.sqrt(0.3) * rng.normal(size=(rows, columns)) + np.sqrt(0.7) * rng.normal(size=(rows, 1))
    return X, X @ rng.normal(size=columns) / np.sqrt(columns)


def binary_data(rows, columns, rng):
    X, linear = correlated(rng, rows, columns)
    return X, 1 * (linear + rng.logistic(size=rows) > 0)


def quantile_data(rng):
    X, linear = correlated(rng, 1000, 5)
    return X, linear + rng.standard_t(3, 1000)


def quantile_by_hand(X, y):
    residual = y - X @ coefficients(X)
    numpyro.factor("y", -jnp.sum(residual * (0.8 - (residual < 0))))


def hyvarinen_by_hand(log_density, x):
    def score(x):
        slope, curvature = jax.grad(log_density)(x), jax.hessian(log_density)(x)
        return jnp.trace(jnp.atleast_2d(curvature)) + jnp.sum(slope**2) / 2

    numpyro.factor("x", -jnp.sum(jax.vmap(score)(x)))


def hyvarinen(log_density, x):
    q = gb.Unnormalized(log_density, support=constraints.real)
    gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)


def heavy_tailed(score, x):
    location = numpyro.sample("location", dist.Normal(0, 10))
    scale, power = (numpyro.sample(name, dist.LogNormal(0, 0.5)) for name in ("scale", "power"))
    score(lambda x: -power * jnp.log1p(((x - location) / scale) ** 2), x)


def hierarchy(group, x, y, groups=96):
    mean, slope = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mean", "slope"))
    spread, noise = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "noise"))
    raw = numpyro.sample("raw", dist.Normal().expand([groups]))
    numpyro.sample("y", dist.Normal(mean + spread * raw[group] + slope * x, noise), obs=y)


def grouped_data(rng, groups=96, rows=1000):
    group, x = rng.integers(groups, size=rows), rng.normal(size=rows)
    return group, x, 0.7 * rng.normal(size=groups)[group] + x + rng.normal(size=rows)


def normal_statistics(x):
    return jnp.concatenate([x, x[UPPER[0]] * x[UPPER[1]]])


def natural_parameter():
    return numpyro.sample("natural", dist.Normal(0, 10).expand([27]))


def family(x):
    q = gb.ExponentialFamily(
        normal_statistics, natural_parameter(), support=constraints.real_vector
    )
    gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)


def family_by_hand(x):
    natural = natural_parameter()
    hyvarinen_by_hand(lambda x: natural @ normal_statistics(x), x)


WORKLOADS = {
    "small-logistic": Workload(logistic, logistic, partial(binary_data, 300, 5)),
    "large-logistic": Workload(logistic, logistic, partial(binary_data, 10_000, 20)),
    "huge-logistic": Workload(logistic, logistic, partial(binary_data, 100_000, 10)),
    "quantile": Workload(
        partial(regression, loss=gb.losses.Pinball(0.8)), quantile_by_hand, quantile_data
    ),
    "unnormalized": Workload(
        partial(heavy_tailed, hyvarinen),
        partial(heavy_tailed, hyvarinen_by_hand),
        lambda rng: (rng.standard_t(4, 2000),),
    ),
    "hierarchy": Workload(hierarchy, hierarchy, grouped_data),
    "family": Workload(family, family_by_hand, lambda rng: (correlated(rng, 20_000, 6)[0],)),
}
