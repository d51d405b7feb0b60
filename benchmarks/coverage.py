"""How often 95% intervals cover, for each way of choosing eta."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import brentq
from scipy.signal import lfilter
from scipy.stats import norm

import genbayes as gb
from benchmarks.study import Scenario, main
from tests.models import poisson, regression

LINE = np.array([1.0, 2.0])
SHIFT = np.array([1.0, 0.5])


def with_intercept(x):
    return np.column_stack([np.ones(len(x)), x])


def heteroscedastic(level, rng, n):
    x = rng.uniform(0, 2, n)
    y = with_intercept(x) @ LINE + (1 + x) * rng.normal(size=n)
    return (with_intercept(x), y, gb.losses.Pinball(level)), {}


def overdispersed(rng, n):
    X = with_intercept(rng.uniform(-1, 1, n))
    return (X, rng.poisson(np.exp(X @ SHIFT) * rng.gamma(2, 1 / 2, n))), {}


def clustered(rng, n):
    """Clusters of 5, within which both the covariate and the error have correlation 0.5."""
    labels = np.arange(n) // 5
    x, error = rng.normal(size=(2, n)) + rng.normal(size=(2, n // 5))[:, labels]
    return (with_intercept(x), with_intercept(x) @ LINE + error), {
        "dependence": gb.Clusters(labels)
    }


def autoregressive(rng, n):
    x, error = lfilter([1], [1, -0.5], rng.normal(size=(2, n + 50)))[:, 50:]
    return (with_intercept(x), with_intercept(x) @ LINE + error), {"dependence": gb.Serial()}


def ranking(rng, n):
    """Each of n / 2 cases is ranked against 10 of n / 2 controls, under the logistic loss."""
    half = n // 2
    items = rng.normal(size=(n, 2)) + np.outer(np.arange(n) < half, SHIFT)
    case = np.repeat(np.arange(half), 10)
    control = half + (case + np.tile(np.arange(10), half)) % half
    args = items[case] - items[control], np.ones(len(case)), gb.losses.Logistic()
    return args, {"dependence": gb.Pairs(case, control)}


def two_classes(rng, n):
    labels = rng.choice([-1, 1], n)
    return (with_intercept(0.5 * labels + rng.normal(size=n)), labels, gb.losses.Hinge()), {}


def normal_by_score(x):
    mean = numpyro.sample("mean", dist.Normal(0, 100))
    sd = numpyro.sample("sd", dist.LogNormal(0, 10))
    gb.score_factor("x", gb.rules.Hyvarinen(), dist.Normal(mean, sd), obs=x)


# The hinge loss is least where the margins m ~ N(0.5, 1) below 1 / slope have mean 0.
HINGE_SLOPE = 1 / (0.5 + brentq(lambda cut: 0.5 * norm.cdf(cut) - norm.pdf(cut), 0, 3))
SCENARIOS = {
    "median": Scenario(regression, partial(heteroscedastic, 0.5), {"beta": LINE}),
    "0.9-quantile": Scenario(
        regression, partial(heteroscedastic, 0.9), {"beta": LINE + norm.ppf(0.9)}
    ),
    "overdispersed": Scenario(poisson, overdispersed, {"beta": SHIFT}),
    "clustered": Scenario(regression, clustered, {"beta": LINE}),
    "AR(0.5)": Scenario(regression, autoregressive, {"beta": LINE}),
    "AUC": Scenario(regression, ranking, {"beta": SHIFT}),
    "hinge": Scenario(regression, two_classes, {"beta": np.array([0, HINGE_SLOPE])}),
    "Hyvarinen": Scenario(
        normal_by_score,
        lambda rng, n: ((rng.logistic(size=n),), {}),
        {"mean": 0, "sd": np.pi / np.sqrt(3)},
    ),
}
RATES = {
    "Sandwich": gb.Sandwich(),
    "InformationMatching": gb.InformationMatching(),
    "Coverage": gb.Coverage(),
    "eta=1": 1,
}

if __name__ == "__main__":
    main(__doc__, SCENARIOS, [500, 50], RATES, datasets=500)
