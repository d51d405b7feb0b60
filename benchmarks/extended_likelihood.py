"""Grünwald's question: does a likelihood extended by a loss predict better under that loss?

The noise is exponential, so its mean and median differ. Each posterior predicts with its mean
line, and is scored by how far its exact expected loss on a new row exceeds the least possible.
"""

import sys

import numpy as np
import numpyro
import numpyro.distributions as dist

import genbayes as gb
from tests.models import coefficients, fit, regression

LINE = np.array([1.0, 2.0])
DATA_SETS = 100
NEW_X = np.polynomial.hermite_e.hermegauss(60)


def normal(X, y):
    sd = numpyro.sample("sd", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(X @ coefficients(X), sd), obs=y)


def absolute(X, y):
    regression(X, y, gb.losses.Absolute())


def extended(X, y):
    base = dist.Normal(X @ coefficients(X), numpyro.sample("sd", dist.HalfNormal(10)))
    weight = numpyro.sample("weight", dist.HalfNormal(5))
    numpyro.sample("y", gb.ExtendedLikelihood(base, gb.losses.Absolute(), weight), obs=y)


def excess_losses(beta):
    x, weights = NEW_X
    shift = (beta - LINE) @ [np.ones_like(x), x]
    absolute_loss = np.where(shift > 0, shift - 1 + 2 * np.exp(-abs(shift)), 1 - shift)
    return np.average([absolute_loss - np.log(2), (shift - 1) ** 2], axis=1, weights=weights)


def run(model, eta, size, seed):
    rng = np.random.default_rng([size, seed])
    X = np.column_stack([np.ones(size), rng.normal(size=size)])
    y = X @ LINE + rng.exponential(size=size)
    if eta == "SafeBayes":
        # The upper half of the default grid, which halves the time.
        top = fit(model, X, y, eta=gb.InformationMatching()).eta if model is absolute else 1
        eta = gb.SafeBayes(top * 0.5 ** np.arange(4))
    result = fit(model, X, y, eta=eta, rng_key=seed, num_chains=1, num_warmup=200)
    return *excess_losses(result.get_samples()["beta"].mean(0)), result.eta


if __name__ == "__main__":
    print("| n | model | eta | absolute × 1000 | squared × 1000 | median eta |\n|" + "---|" * 6)
    for size in map(int, sys.argv[1:] or [30, 100, 1000]):
        for model in (normal, absolute, extended):
            for eta in (1, "SafeBayes"):
                *losses, rates = np.transpose([run(model, eta, size, s) for s in range(DATA_SETS)])
                cells = [
                    f"{1e3 * x.mean():.1f} ± {1e3 * x.std() / DATA_SETS**0.5:.1f}" for x in losses
                ]
                row = [size, model.__name__, eta, *cells, f"{np.median(rates):.2f}"]
                print("|", " | ".join(map(str, row)), "|", flush=True)
