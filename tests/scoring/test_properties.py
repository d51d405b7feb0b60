"""What makes a rule fit for inference, checked by exact sums and fine grids."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from genbayes import rules
from genbayes._scoring.unnormalized import Unnormalized
from tests.scoring.compiling import quick_jit

pytestmark = pytest.mark.slow

TRUTH = np.array([0.6, 1.3])


def legendre(low, high, size=80):
    points, weights = np.polynomial.legendre.leggauss(size)
    return low + (high - low) * (points + 1) / 2, weights * (high - low) / 2


def product(first, second):
    points = np.array(list(itertools.product(first[0], second[0])))
    return points, np.outer(first[1], second[1]).ravel()


def sphere():
    points, area = product(legendre(-1, 1, 30), circle(30))
    height, angle = points.T
    radius = np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], -1), area


def circle(size=80):
    return legendre(-np.pi, np.pi, size)


def simplex():
    points, area = product(legendre(0, 1, 40), legendre(0, 1, 40))
    a, b = points.T
    return np.stack([a, (1 - a) * b, (1 - a) * (1 - b)], -1), area * (1 - a)


def states(levels, size):
    points = np.array(list(itertools.product(range(levels), repeat=size)))
    return points, np.ones(len(points))


def vectors(entry):
    return constraints.independent(entry, 1)


def bell(x, a, b):
    return a * x - b * x**2 / 2


def chain(x, a, b):
    return a * x.sum() - b * (x[1:] * x[:-1]).sum() / 2


def dispersed(x, a, b):
    return a * x - b * gammaln(x + 1)


# A support, points and weights that integrate over it, and a log density with two parameters.
SPACES = {
    "line": (constraints.real, legendre(-9, 9, 400), bell),
    "half-line": (constraints.greater_than(-0.5), legendre(-0.5, 10), bell),
    "lower half-line": (constraints.less_than(1.0), legendre(-10, 1), bell),
    "interval": (constraints.interval(-1, 2), legendre(-1, 2), bell),
    "circle": (constraints.circular, circle(), lambda x, a, b: b * jnp.cos(x - a)),
    "plane": (
        constraints.real_vector,
        product(legendre(-9, 9, 60), legendre(-9, 9, 60)),
        lambda x, a, b: a * x[0] * x[1] - b * x @ x / 2,
    ),
    "strip": (
        vectors(constraints.interval(np.array([0, -1]), np.array([np.inf, 2]))),
        product(legendre(0, 11, 50), legendre(-1, 2, 30)),
        lambda x, a, b: a * x[0] * x[1] - b * x @ x / 2,
    ),
    "sphere": (constraints.sphere, sphere(), lambda x, a, b: a * x[0] + b * x[0] * x[2]),
    "simplex": (constraints.simplex, simplex(), lambda x, a, b: a * x[0] + b * x[1] * x[2]),
    "bits": (vectors(constraints.boolean), states(2, 4), chain),
    "categories": (vectors(constraints.integer_interval(0, 2)), states(3, 3), chain),
    "counts": (constraints.nonnegative_integer, (np.arange(40), np.ones(40)), dispersed),
    "positive counts": (constraints.positive_integer, (np.arange(1, 41), np.ones(40)), dispersed),
    "count pairs": (
        vectors(constraints.nonnegative_integer),
        states(20, 2),
        lambda x, a, b: dispersed(x, a, b).sum() - 0.1 * x[0] * x[1],
    ),
}


def hellinger(q):
    return jnp.sqrt(q).sum() ** 2


LOCAL = [
    *((rules.Hyvarinen(), space) for space in list(SPACES)[:9]),
    (rules.Hyvarinen(lambda x: x + 0.5), "half-line"),
    (rules.Hyvarinen(lambda x: 1 + x @ x), "plane"),
    (rules.LogCosh(), "line"),
    (rules.LogCosh(), "circle"),
    (rules.Hyvarinen() + 2 * rules.LogCosh(), "line"),
    (rules.FromLocalEntropy(lambda x, q, dq, ddq: -(ddq**2) / q, order=2), "line"),
    (rules.FromLocalEntropy(lambda x, q, dq: -(x + 0.5) * dq**2 / q), "half-line"),
    (rules.Conditional(rules.Hyvarinen()), "strip"),
    (rules.Pseudolikelihood(), "bits"),
    (rules.Pseudolikelihood(), "categories"),
    (rules.RatioMatching(), "bits"),
    (rules.Conditional(rules.CRPS()), "categories"),
    (rules.Count(), "counts"),
    (rules.Count(), "positive counts"),
    (rules.Count(), "count pairs"),
    (rules.Count(), "categories"),
    (rules.DiscreteFisher(), "counts"),
    (rules.DiscreteFisher(), "categories"),
    (rules.ProbabilityFlow(), "count pairs"),
    (rules.ProbabilityFlow(), "categories"),
    (rules.FromCliques(hellinger), "categories"),
    (rules.FromCliques(hellinger), "counts"),
]

MODELS = {
    "normal": (dist.Normal, legendre(-12, 13, 200)),
    "gumbel": (dist.Gumbel, legendre(-5, 45, 200)),
    "beta-binomial": (lambda a, b: dist.BetaBinomial(a, b, 4), (np.arange(5), np.ones(5))),
}
NORMALIZED = [
    (rules.Log(), "normal"),
    (rules.Brier(), "beta-binomial"),
    (rules.Spherical(), "normal"),
    (rules.DensityPower(0.5), "gumbel"),
    (rules.CRPS(), "gumbel"),
    (rules.FromEntropy(lambda q: jnp.sqrt(q).sum()), "beta-binomial"),
    (0.5 * rules.Log() + rules.Hyvarinen(), "gumbel"),
]


def check_inference(score, log_density, volumes):
    """`score` and `log_density` map (a, b, a constant added to log q) to a value at each point."""
    step = 1e-4
    nearby = TRUTH + step * np.concatenate([np.eye(2), -np.eye(2)])
    rivals = TRUTH * np.random.default_rng(0).uniform(0.7, 1.3, (8, 2))
    parameters = np.pad(np.vstack([TRUTH, TRUTH, nearby, rivals]), ((0, 0), (0, 1)))
    parameters[1, 2] = 1000.0

    def both(theta):
        values = jnp.stack([score(*theta), log_density(*theta)])
        return values, values

    slopes, values = map(
        np.asarray, quick_jit(jax.vmap(jax.jacfwd(both, has_aux=True)))(parameters)
    )
    scores, gradients = values[:, 0], slopes[:, 0, :, :2]
    p = volumes * np.exp(values[0, 1])
    p /= p.sum()

    assert np.all(scores[6:] @ p > scores[0] @ p), "not proper"
    np.testing.assert_allclose(scores[1], scores[0], rtol=1e-9, atol=1e-9, err_msg="not local")
    variability = np.einsum("n,ni,nj->ij", p, gradients[0], gradients[0])
    assert np.all(np.abs(p @ gradients[0]) < 1e-7 * np.sqrt(np.diag(variability))), "biased"
    sensitivity = p @ (gradients[2:4] - gradients[4:6]) / (2 * step)
    godambe = sensitivity @ np.linalg.solve(variability, sensitivity.T)
    fisher = np.cov(slopes[0, 1, :, :2].T, aweights=p, ddof=0)
    efficiency = np.linalg.eigvals(np.linalg.solve(fisher, godambe)).real
    assert np.all((efficiency > 0) & (efficiency < 1 + 1e-6))
    return efficiency


@pytest.mark.parametrize(("rule", "space"), LOCAL, ids=str)
def test_local_rule_is_proper_local_unbiased_and_no_better_than_fisher(rule, space):
    support, (x, volumes), log_density = SPACES[space]

    def q(a, b, constant):
        return Unnormalized(lambda x: log_density(x, a, b) + constant, support=support)

    check_inference(lambda *t: rule(q(*t), x), lambda *t: q(*t).log_density(x), volumes)


@pytest.mark.parametrize(("rule", "model"), NORMALIZED, ids=str)
def test_normalized_rule_is_proper_unbiased_and_no_better_than_fisher(rule, model):
    q, (x, volumes) = MODELS[model]
    efficiency = check_inference(
        lambda a, b, _: rule(q(a, b), x), lambda a, b, _: q(a, b).log_prob(x), volumes
    )
    assert np.allclose(efficiency, 1) == (rule == rules.Log())


def test_the_checks_catch_a_score_that_ignores_the_boundary():
    _, (x, volumes), _ = SPACES["half-line"]

    def q(a, b, _):
        return Unnormalized(lambda x: bell(x, a, b), support=constraints.real)

    with pytest.raises(AssertionError, match=r"not proper|biased"):
        check_inference(
            lambda *t: rules.Hyvarinen()(q(*t), x), lambda *t: q(*t).log_density(x), volumes
        )
