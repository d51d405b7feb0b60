"""A model and simulated data for every loss, rule and family, at any number of observations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

import genbayes as gb
from genbayes import families, losses, rules


class Case(NamedTuple):
    """`data(rng, n)` gives the arguments of `model`."""

    model: Callable
    data: Callable


def real(name, *shape):
    return numpyro.sample(name, dist.Normal(0, 1).expand(shape))


def positive(name):
    return numpyro.sample(name, dist.LogNormal(0, 0.5))


def linear(X):
    return X @ real("beta", X.shape[1])


def rows_with(outcome, rng, n):
    X = rng.normal(size=(n, 4))
    return X, outcome(rng, X @ [0.5, -0.3, 0.2, 0.0])


measurements = partial(rows_with, lambda rng, mean: mean + rng.standard_t(6, len(mean)))
labels = partial(rows_with, lambda rng, mean: rng.binomial(1, expit(mean)))
counts = partial(rows_with, lambda rng, mean: rng.poisson(np.exp(mean)))


def by_loss(loss, X, y):
    gb.loss_factor("y", loss, linear(X), obs=y)


def by_rule(rule, quote, *args):
    gb.score_factor("y", rule, quote(*args[:-1]), obs=args[-1])


def by_likelihood(quote, X, y):
    numpyro.sample("y", quote(X), obs=y)


def normal(X):
    return dist.Normal(linear(X), positive("sd"))


def coin(X):
    return dist.Bernoulli(logits=linear(X))


def poisson(X):
    return dist.Poisson(jnp.exp(linear(X)))


def extended(X):
    return gb.ExtendedLikelihood(normal(X), losses.Absolute(), positive("weight"))


def grid(n):
    return families.lattice(*[round(n**0.5)] * 2)


def ising(n):
    return families.Ising(real("coupling"), real("field"), grid(n))


def potts(n):
    return families.Potts(real("coupling"), jnp.append(real("field", 2), 0), grid(n))


def gaussian_field(n):
    return families.GaussianField(real("coupling"), positive("precision"), grid(n))


def gaussian_graph():
    precision = jnp.diag(jnp.exp(real("log_diagonal", 4))) + jnp.diag(real("links", 3), 1)
    return families.GaussianGraphical(0.0, precision)


def network(size):
    return families.ERGM(size, edges=real("edges"), gwesp=real("gwesp"))


def one_field(family, rng, n):
    """Simulated in 32 bits, so that it compiles nothing that a fit would use."""
    return n, np.asarray(jax.jit(family(grid(n)).sample)(jax.random.key(rng.integers(1000))))


def one_network(rng, n):
    size = round((2 * n) ** 0.5)
    ties = np.triu(rng.random((size, size)) < size**-0.5, 1)
    return size, 1 * (ties | ties.T)


def directions(rng, n):
    x = rng.normal([1, 0, 0], [1, 1, 2], (n, 3))
    return (x / np.linalg.norm(x, axis=1, keepdims=True),)


def scored(rule, quote, data):
    return Case(partial(by_rule, rule, quote), data)


spins = partial(one_field, partial(families.Ising, 0.2, 0.0))
LOSSES = {
    type(loss).__name__: Case(partial(by_loss, loss), data)
    for loss, data in [
        (losses.Squared(), measurements),
        (losses.Absolute(), measurements),
        (losses.Pinball(0.9), measurements),
        (losses.Expectile(0.8), measurements),
        (losses.Huber(1.0), measurements),
        (losses.Logistic(), labels),
        (losses.Hinge(), labels),
    ]
}
RULES = {
    type(rule).__name__: scored(rule, quote, data)
    for rule, quote, data in [
        (rules.Log(), normal, measurements),
        (rules.Brier(), coin, labels),
        (rules.Spherical(), coin, labels),
        (rules.CRPS(), normal, measurements),
        (rules.DensityPower(0.3), normal, measurements),
        (rules.Hyvarinen(), normal, measurements),
        (rules.LogCosh(), normal, measurements),
        (rules.Pseudolikelihood(), ising, spins),
        (rules.RatioMatching(), ising, spins),
        (rules.Conditional(rules.Spherical()), ising, spins),
        (rules.Count(), poisson, counts),
        (rules.DiscreteFisher(), poisson, counts),
        (rules.ProbabilityFlow(), poisson, counts),
        (rules.FromEntropy(lambda q: (1 - jnp.sum(q**2)) / 2), coin, labels),
        (rules.FromLocalEntropy(lambda x, q, dq: -(dq**2) / (2 * q)), normal, measurements),
        (rules.FromCliques(lambda q: -jnp.sum(q * jnp.log(q / q.sum()))), ising, spins),
    ]
}
# Ising stands under Pseudolikelihood.
FAMILIES = {
    "Potts": scored(
        rules.Pseudolikelihood(),
        potts,
        partial(one_field, partial(families.Potts, 0.4, np.zeros(3))),
    ),
    "GaussianField": scored(
        rules.Hyvarinen(),
        gaussian_field,
        partial(one_field, partial(families.GaussianField, 0.2, 1.0)),
    ),
    "GaussianGraphical": scored(
        rules.Hyvarinen(), gaussian_graph, lambda rng, n: (rng.normal(size=(n, 4)),)
    ),
    "ConwayMaxwellPoisson": scored(
        rules.Count(),
        lambda X: families.ConwayMaxwellPoisson(jnp.exp(linear(X)), positive("dispersion")),
        counts,
    ),
    "ERGM": scored(rules.Pseudolikelihood(), network, one_network),
    "FisherBingham": scored(
        rules.Hyvarinen(),
        lambda: families.FisherBingham(real("linear", 3), jnp.diag(jnp.append(real("axes", 2), 0))),
        directions,
    ),
    "Overdispersed": scored(
        rules.Count(), lambda X: families.Overdispersed(poisson(X), positive("dispersion")), counts
    ),
    "ExtendedLikelihood": Case(partial(by_likelihood, extended), measurements),
}
