"""The designs of the gauntlet: regular, small, lopsided, hierarchical and hopeless ones.

Within a design, every data set has arrays of the same shapes, so its fits share compiled code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import brentq
from scipy.signal import lfilter
from scipy.special import expit
from scipy.stats import norm

import genbayes as gb
from tests.models import coefficients, logistic, poisson, regression

LINE = np.array([1.0, 2.0])
SHIFT = np.array([1.0, 0.5])
UNEQUAL_SIZES = [100, 50, 25, 15, 10, 8, 6, 5, 4, 3, 2, 2]
# The hinge loss is least where the margins m ~ N(0.5, 1) below 1 / slope have mean 0.
HINGE_SLOPE = 1 / (0.5 + brentq(lambda cut: 0.5 * norm.cdf(cut) - norm.pdf(cut), 0, 3))


class Sample(NamedTuple):
    """The model's arguments, and the true value of each watched entry, by its printed label."""

    args: tuple
    truth: dict[str, float]
    dependence: Any = None


class Design(NamedTuple):
    """A model, and `simulate(rng)`, which gives a `Sample`.

    Where no method can calibrate the intervals, a fit should only avoid being called sound.
    """

    model: Callable
    simulate: Callable[[np.random.Generator], Sample]
    can_calibrate: bool = True


def with_intercept(x):
    return np.column_stack([np.ones(len(x)), x])


def each(values):
    return {f"beta[{j}]": value for j, value in enumerate(values)}


def slope(value):
    return {"beta[1]": value}


def groups_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def shared_noise(rng, labels):
    """Standard normal values that have correlation 0.5 within a cluster."""
    return (rng.normal(size=len(labels)) + rng.normal(size=labels.max() + 1)[labels]) / np.sqrt(2)


# The models.


def normal(y):
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 10))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def normal_by_score(x):
    mean = numpyro.sample("mean", dist.Normal(0, 100))
    sd = numpyro.sample("sd", dist.LogNormal(0, 10))
    gb.score_factor("x", gb.rules.Hyvarinen(), dist.Normal(mean, sd), obs=x)


def binomial(X, successes):
    numpyro.sample("y", dist.Binomial(100, logits=X @ coefficients(X)), obs=successes)


def positive_slopes(X, y):
    beta = numpyro.sample("beta", dist.HalfNormal(np.full(X.shape[1], 10.0)))
    gb.loss_factor("y", gb.losses.Squared(), X @ beta, obs=y)


def non_centred(labels, y, groups=30):
    a, tau = numpyro.sample("a", dist.Normal(0, 100)), numpyro.sample("tau", dist.HalfNormal(10))
    u = numpyro.sample("u", dist.Normal(np.zeros(groups), 1))
    means = numpyro.deterministic("means", a + tau * u)
    gb.loss_factor("y", gb.losses.Squared(), means[labels], obs=y)


def centred(labels, x, y, groups=30):
    a, tau = numpyro.sample("a", dist.Normal(0, 100)), numpyro.sample("tau", dist.HalfNormal(10))
    means = numpyro.sample("means", dist.Normal(a, tau).expand([groups]))
    b = numpyro.sample("slope", dist.Normal(0, 100))
    gb.loss_factor("y", gb.losses.Squared(), means[labels] + b * x, obs=y)


def smoothed_zero_one(margin, obs):
    return jax.nn.sigmoid(-obs * margin)


def threshold(x, y, bandwidth):
    cut = numpyro.sample("cut", dist.Normal(120, 50))
    gb.loss_factor("y", smoothed_zero_one, (x - cut) / bandwidth, obs=y)


# Eight problems that are regular at large n.


def heteroscedastic(rng, n, level):
    x = rng.uniform(0, 2, n)
    y = with_intercept(x) @ LINE + (1 + x) * rng.normal(size=n)
    return Sample((with_intercept(x), y, gb.losses.Pinball(level)), each(LINE + norm.ppf(level)))


def overdispersed(rng, n):
    X = with_intercept(rng.uniform(-1, 1, n))
    return Sample((X, rng.poisson(np.exp(X @ SHIFT) * rng.gamma(2, 1 / 2, n))), each(SHIFT))


def clustered(rng, n):
    """Clusters of 5, within which both the covariate and the error have correlation 0.5."""
    labels = np.arange(n) // 5
    x, error = rng.normal(size=(2, n)) + rng.normal(size=(2, n // 5))[:, labels]
    X = with_intercept(x)
    return Sample((X, X @ LINE + error), each(LINE), gb.Clusters(labels))


def autoregressive(rng, n):
    x, error = lfilter([1], [1, -0.5], rng.normal(size=(2, n + 50)))[:, 50:]
    return Sample((with_intercept(x), with_intercept(x) @ LINE + error), each(LINE), gb.Serial())


def ranking(rng, n):
    """Each of n / 2 cases is ranked against 10 of n / 2 controls, under the logistic loss."""
    half = n // 2
    items = rng.normal(size=(n, 2)) + np.outer(np.arange(n) < half, SHIFT)
    case = np.repeat(np.arange(half), 10)
    control = half + (case + np.tile(np.arange(10), half)) % half
    args = items[case] - items[control], np.ones(len(case)), gb.losses.Logistic()
    return Sample(args, each(SHIFT), gb.Pairs(case, control))


def two_classes(rng, n):
    labels = rng.choice([-1, 1], n)
    X = with_intercept(0.5 * labels + rng.normal(size=n))
    return Sample((X, labels, gb.losses.Hinge()), each([0, HINGE_SLOPE]))


def logistic_values(rng, n):
    return Sample((rng.logistic(size=n),), {"mean": 0, "sd": np.pi / np.sqrt(3)})


# Small and lopsided samples.


def few_clusters(rng, sizes, loss=gb.losses.Squared()):  # noqa: B008
    labels = groups_of(sizes)
    X = with_intercept(shared_noise(rng, labels))
    y = X @ LINE + shared_noise(rng, labels)
    return Sample((X, y, loss), slope(LINE[1]), gb.Clusters(labels))


def treated_clusters(rng, treated, clusters, loss=gb.losses.Squared()):  # noqa: B008
    labels = groups_of([10] * clusters)
    X = with_intercept(labels < treated)
    y = X @ LINE + shared_noise(rng, labels)
    return Sample((X, y, loss), slope(LINE[1]), gb.Clusters(labels))


def skewed_covariate(rng):
    x = rng.lognormal(size=40)
    X = with_intercept(x)
    return Sample((X, X @ LINE + x * rng.normal(size=40)), slope(LINE[1]))


def far_point(rng):
    X = with_intercept(np.append(rng.normal(size=299), 100))
    return Sample((X, X @ LINE + rng.normal(size=300)), slope(LINE[1]))


def overdispersed_slope(rng):
    """Counts on a normal covariate, so that a few rows have high leverage."""
    X = with_intercept(rng.normal(size=50))
    return Sample((X, rng.poisson(np.exp(X @ SHIFT) * rng.gamma(2, 1 / 2, 50))), slope(SHIFT[1]))


def clustered_outcomes(rng):
    """A normal copula joins a cluster's outcomes, so each one is still exactly logistic."""
    labels = groups_of([20] * 12)
    X = with_intercept(shared_noise(rng, labels))
    y = norm.cdf(shared_noise(rng, labels)) < expit(X @ [0, 0.5])
    return Sample((X, 1.0 * y), slope(0.5), gb.Clusters(labels))


def four_doses(rng):
    X = with_intercept(np.arange(4))
    return Sample((X, rng.binomial(100, expit(X @ [-1.4, 0.6]))), slope(0.6))


def firm_effects(rng, firms, rows):
    """Each firm has its own effect, and its covariate and errors are autoregressive."""
    labels = groups_of([rows] * firms)
    x, error = lfilter([1], [1, -0.5], rng.normal(size=(2, firms, rows))).reshape(2, -1)
    X = np.column_stack([with_intercept(x), np.eye(firms)[labels, 1:]])
    y = LINE[1] * x + rng.normal(size=firms)[labels] + error
    return Sample((X, y), slope(LINE[1]), gb.Clusters(labels))


def rare_level(rng):
    """The baseline level has 2 of the 100 rows, and three times the noise of the rest."""
    is_common = np.arange(100) >= 2
    X = with_intercept(is_common)
    return Sample((X, X @ LINE + np.where(is_common, 1, 3) * rng.normal(size=100)), slope(LINE[1]))


def heavy_tails(rng):
    return Sample((rng.standard_t(5, 50),), {"mu": 0})


def skewed_values(rng, log_sd):
    return Sample((rng.lognormal(0, log_sd, 50),), {"mu": np.exp(log_sd**2 / 2)})


def near_bound(rng):
    """The first slope has a standard error of 0.071, so it is 0.7 errors above its bound."""
    X, beta = rng.normal(size=(500, 3)), np.array([0.05, 0.5, 1.0])
    y = X @ beta + 0.8 * np.sqrt(1 + X[:, 0] ** 2) * rng.normal(size=500)
    return Sample((X, y), each(beta))


# Hierarchies. Shrunken intervals cover on average over the group means, so these are drawn anew.


def noisy_groups(rng):
    labels, means = groups_of([20] * 30), 1 + rng.normal(size=30)
    y = means[labels] + 10 * rng.normal(size=600)
    truth = {"a": 1, "means[0]": means[0], "means[1]": means[1]}
    return Sample((labels, y), truth, gb.Clusters(labels))


def groups_with_slope(rng):
    labels, means, x = groups_of([20] * 30), 1 + rng.normal(size=30), rng.normal(size=600)
    y = means[labels] + 2 * x + np.sqrt(1 + 2 * x**2) * rng.normal(size=600)
    return Sample((labels, x, y), {"slope": 2, "means[0]": means[0], "means[1]": means[1]})


# Designs that no method can calibrate.


def extreme_quantile(rng):
    args = np.ones((100, 1)), rng.lognormal(size=100), gb.losses.Pinball(0.999)
    return Sample(args, each([np.exp(norm.ppf(0.999))]))


def cut_off(rng):
    """Readings like those of blood glucose. The classes mirror each other about the best cut."""
    y = rng.choice([-1.0, 1.0], 500)
    return Sample((125 + 15 * y + 28 * rng.normal(size=500), y, 0.5), {"cut": 125})


_REGULAR = {
    "median": (regression, partial(heteroscedastic, level=0.5)),
    "0.9-quantile": (regression, partial(heteroscedastic, level=0.9)),
    "overdispersed": (poisson, overdispersed),
    "clustered": (regression, clustered),
    "autoregressive": (regression, autoregressive),
    "AUC": (regression, ranking),
    "hinge": (regression, two_classes),
    "Hyvarinen": (normal_by_score, logistic_values),
}
DESIGNS = {
    "10-clusters": Design(regression, partial(few_clusters, sizes=[5] * 10)),
    "unequal-clusters": Design(regression, partial(few_clusters, sizes=UNEQUAL_SIZES)),
    "3-treated-of-20": Design(regression, partial(treated_clusters, treated=3, clusters=20)),
    "2-treated-of-40": Design(regression, partial(treated_clusters, treated=2, clusters=40)),
    "skewed-covariate": Design(regression, skewed_covariate),
    "far-point": Design(regression, far_point),
    "poisson-leverage": Design(poisson, overdispersed_slope),
    "logistic-12-clusters": Design(logistic, clustered_outcomes),
    "4-binomial-rows": Design(binomial, four_doses),
    "median-10-clusters": Design(
        regression, partial(few_clusters, sizes=[20] * 10, loss=gb.losses.Pinball(0.5))
    ),
    "12-firm-effects": Design(regression, partial(firm_effects, firms=12, rows=10)),
    **{
        f"{prefix}-{name}": Design(model, partial(simulate, n=n))
        for prefix, n in [("small", 50), ("regular", 500)]
        for name, (model, simulate) in _REGULAR.items()
    },
    "normal-on-t5": Design(normal, heavy_tails),
    "normal-on-lognormal": Design(normal, partial(skewed_values, log_sd=1.0)),
    "normal-on-milder-lognormal": Design(normal, partial(skewed_values, log_sd=0.5)),
    "rare-level": Design(regression, rare_level),
    "hierarchy-clustered": Design(non_centred, noisy_groups),
    "hierarchy-with-slope": Design(centred, groups_with_slope),
    "near-bound": Design(positive_slopes, near_bound),
    "1-treated-of-40": Design(
        regression, partial(treated_clusters, treated=1, clusters=40), can_calibrate=False
    ),
    "0.999-quantile": Design(regression, extreme_quantile, can_calibrate=False),
    "rough-threshold": Design(threshold, cut_off, can_calibrate=False),
}
