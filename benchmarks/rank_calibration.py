"""Simulation-based calibration: the rank of a true parameter among its draws must be uniform."""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive
from scipy.stats import chisquare

from tests.models import fit

DATA_SETS, RANKS, BINS = 300, 100, 10
X = np.random.default_rng(0).normal(size=(20, 3))


def regression(y=None):
    beta = numpyro.sample("beta", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("sd", dist.LogNormal())), obs=y)


def hierarchy(y=None):
    mean, spread = (
        numpyro.sample("mean", dist.Normal()),
        numpyro.sample("spread", dist.HalfNormal()),
    )
    effects = mean + spread * numpyro.sample("raw", dist.Normal().expand([5]))
    numpyro.sample("y", dist.Poisson(jax.numpy.exp(effects[np.arange(20) % 5])), obs=y)


def simplex_and_correlation(y=None):
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
    numpyro.sample("y", dist.MultivariateNormal(3 * shares, scale_tril=factor).expand([8]), obs=y)


def p_values(model):
    """Of a chi-squared test of uniform ranks, for each entry of each parameter that can vary."""
    prior = jax.device_get(Predictive(model, num_samples=DATA_SETS)(jax.random.key(0)))
    ranks = []
    for seed, y in enumerate(prior.pop("y")):
        draws = fit(model, y, eta=1, rng_key=seed, num_chains=1, num_samples=990).get_samples()
        below = [
            np.sum(draws[name][::10] < truth[seed], 0).ravel() for name, truth in prior.items()
        ]
        ranks.append(np.concatenate(below))
    varies = np.concatenate([truth.std(0).ravel() > 0 for truth in prior.values()])
    bins = np.transpose(ranks)[varies] * BINS // RANKS
    return [chisquare(np.bincount(entry, minlength=BINS)).pvalue for entry in bins]


if __name__ == "__main__":
    found = []
    for model in (regression, hierarchy, simplex_and_correlation):
        found += (values := p_values(model))
        print(f"{model.__name__}: p-values {np.round(values, 2)}", flush=True)
    sys.exit(int(min(found) < 0.01 / len(found)))
