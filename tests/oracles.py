"""A regression whose tempered posterior, and so whose Safe-Bayes totals, are known exactly."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import digamma

PRIOR_SHAPE, PRIOR_RATE = 1.0, 1 / 40


def conjugate_regression(X, y=None):
    variance = numpyro.sample("variance", dist.InverseGamma(PRIOR_SHAPE, PRIOR_RATE))
    sd = jnp.sqrt(variance)
    beta = numpyro.sample("beta", dist.Normal(0, sd).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ beta, sd), obs=y)


def exact_posterior(X, y, eta):
    """beta | variance ~ N(mean, variance · spread), and variance ~ InverseGamma(shape, rate)."""
    precision = np.eye(X.shape[1]) + eta * X.T @ X
    spread = np.linalg.inv(precision)
    mean = eta * spread @ X.T @ y
    rate = PRIOR_RATE + (eta * y @ y - mean @ precision @ mean) / 2
    return mean, spread, PRIOR_SHAPE + eta * len(y) / 2, rate


def exact_total(X, y, eta, variant, start):
    total = 0.0
    for t in range(start, len(y)):
        mean, spread, shape, rate = exact_posterior(X[:t], y[:t], eta)
        error = y[t] - X[t] @ mean
        if variant == "randomized":
            total += np.log(2 * np.pi * rate) - digamma(shape)
            total += shape * error**2 / rate + X[t] @ spread @ X[t]
        else:
            variance = rate / (shape - 1)
            total += np.log(2 * np.pi * variance) + error**2 / variance
    return total / 2


def regression_data(rng, rows, covariates, *, wrong):
    """Grünwald and van Ommen's data. In the wrong model, half of the rows are all zeros."""
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, covariates))])
    truth = np.zeros(covariates + 1)
    truth[1:5] = 0.1
    y = X @ truth + rng.normal(0, np.sqrt(1 / 20), rows)
    if wrong:
        easy = rng.random(rows) < 0.5
        X[easy, 1:], y[easy] = 0, 0
    return X, y, truth
