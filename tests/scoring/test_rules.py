"""The values of rules, against other packages, closed forms and each other."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scoringrules
from numpyro.distributions import constraints
from scipy import integrate, special, stats

from genbayes import families, rules
from genbayes._scoring.exponential_family import ExponentialFamily
from genbayes._scoring.unnormalized import Unnormalized
from tests.assertions import assert_within_mcse
from tests.scoring.compiling import compiled, quick_jit

pytestmark = pytest.mark.slow

REALS = np.array([0.1, 0.45, 0.9])
COUNTS = np.array([0, 2, 5])
BITS = np.array([[0, 1, 1], [1, 0, 1], [0, 0, 0]])


def mixture(weights, loc, scale):
    components = dist.Normal(np.array(loc), np.array(scale))
    return dist.MixtureSameFamily(dist.Categorical(np.array(weights)), components)


def thrice(row):
    return np.tile(row, (3, 1))


@pytest.mark.parametrize(
    ("q", "name", "arguments", "x"),
    [
        (lambda: dist.Normal(0.3, 2.0), "normal", (0.3, 2.0), REALS),
        (lambda: dist.Laplace(0.3, 2.0), "laplace", (0.3, 2.0), REALS),
        (lambda: dist.Logistic(0.3, 2.0), "logistic", (0.3, 2.0), REALS),
        (lambda: dist.LogNormal(0.3, 0.7), "lognormal", (0.3, 0.7), REALS),
        (lambda: dist.Exponential(2.0), "exponential", (2.0,), REALS),
        (lambda: dist.StudentT(1.5, 0.3, 2.0), "t", (1.5, 0.3, 2.0), 100 * REALS**4),
        (lambda: dist.Gamma(0.7, 2.0), "gamma", (0.7, 2.0), REALS),
        (lambda: dist.Poisson(2.5), "poisson", (2.5,), COUNTS),
        (lambda: dist.GeometricProbs(0.4), "negbinom", (1.0, 0.4), COUNTS),
        (
            lambda: mixture([0.3, 0.7], [-20.0, 1.0], [0.1, 3.0]),
            "mixnorm",
            (thrice([-20.0, 1.0]), thrice([0.1, 3.0]), thrice([0.3, 0.7])),
            REALS,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_crps_and_log_agree_with_scoringrules(q, name, arguments, x):
    crps, log = compiled(lambda: (rules.CRPS()(q(), x), rules.Log()(q(), x)))
    for value, prefix in [(crps, "crps"), (log, "logs")]:
        exact = getattr(scoringrules, f"{prefix}_{name}")(x, *arguments)
        np.testing.assert_allclose(value, exact, rtol=1e-7)


def test_brier_agrees_with_scoringrules():
    x = np.array([0, 1, 1])
    exact = scoringrules.brier_score(x, REALS)
    np.testing.assert_allclose(compiled(lambda: rules.Brier()(dist.Bernoulli(REALS), x)), exact)


def test_crps_by_quadrature_has_the_right_curvature():
    # The second derivative in the location is twice the density at the observation.
    curvature = quick_jit(jax.hessian(lambda loc: rules.CRPS()(dist.StudentT(4.0, loc), 0.7)))(0.2)
    assert curvature == pytest.approx(2 * stats.t(4).pdf(0.5), rel=1e-7)


def test_density_power_agrees_with_numerical_integration():
    cases = [
        (lambda: dist.Normal(0.3, 2.0), stats.norm(0.3, 2)),
        (lambda: dist.Normal(0.3, 2.0).expand([3]), stats.norm(0.3, 2)),
        (lambda: dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
        (lambda: dist.Cauchy(0.3, 2.0), stats.cauchy(0.3, 2)),
        (lambda: dist.StudentT(3.0, 0.3, 2.0), stats.t(3, 0.3, 2)),
        (lambda: dist.LogNormal(0.3, 0.7), stats.lognorm(0.7, scale=np.exp(0.3))),
        (lambda: dist.Exponential(2.0), stats.expon(scale=0.5)),
        (lambda: dist.Gamma(2.5, 2.0), stats.gamma(2.5, scale=0.5)),
        (lambda: dist.Beta(2.5, 1.5), stats.beta(2.5, 1.5)),
        (lambda: dist.VonMises(0.0, 2.0), stats.vonmises_line(2.0)),
        (lambda: dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    ]
    results = compiled(lambda: [rules.DensityPower(0.4)(q(), REALS) for q, _ in cases])
    for result, (_, q) in zip(results, cases, strict=True):
        integral = integrate.quad(lambda x, q=q: q.pdf(x) ** 1.4, *q.support())[0]
        np.testing.assert_allclose(result, integral / 1.4 - q.pdf(REALS) ** 0.4 / 0.4, rtol=1e-7)


def test_density_power_agrees_with_a_sum_over_the_outcomes():
    p, x = np.array([0.2, 0.8]), np.array([0, 1, 1])
    quotes = [
        lambda: dist.Bernoulli(logits=np.log(4)),
        lambda: dist.Bernoulli(0.8),
        lambda: dist.Categorical(logits=np.log(p) + 3),
        lambda: dist.Categorical(p),
    ]
    for result in compiled(lambda: [rules.DensityPower(0.4)(q(), x) for q in quotes]):
        np.testing.assert_allclose(result, np.sum(p**1.4) / 1.4 - p[x] ** 0.4 / 0.4)


def test_spherical_for_vectors_and_counts():
    x, scale, rule = np.array([0.2, -1.0]), np.array([0.5, 2.0]), rules.Spherical()
    independent, joint, counts = compiled(
        lambda: (
            rule(dist.Normal(0.0, scale).to_event(1), x),
            rule(dist.MultivariateNormal(np.zeros(2), np.diag(scale**2)), x),
            rule(dist.Poisson(2.5), COUNTS),
        )
    )
    exact = -np.prod(stats.norm(0, scale).pdf(x) * (2 * np.pi**0.5 * scale) ** 0.5)
    np.testing.assert_allclose([independent, joint], exact)
    mass = stats.poisson(2.5).pmf(np.arange(60))
    np.testing.assert_allclose(counts, -mass[COUNTS] / np.linalg.norm(mass))


def test_an_infinite_power_integral_is_nan():
    scores = compiled(
        lambda: [rules.Brier()(q, 1.0) for q in (dist.Gamma(0.3, 1.0), dist.Weibull(1.0, 0.3))]
    )
    assert np.isnan(scores).all()


def shannon(q):
    return -(q * jnp.log(q / q.sum())).sum()


def matching(x, q, dq):
    return -(dq**2) / (2 * q)


def bits():
    support = constraints.independent(constraints.boolean, 1)
    return Unnormalized(lambda x: 0.4 * x[0] - 1.1 * x[1] * x[2], support=support)


def plane():
    return Unnormalized(lambda x: x[0] * x[1] - (x**4).sum(), support=constraints.real_vector)


@pytest.mark.parametrize(
    ("derived", "named", "q", "x"),
    [
        (rules.FromEntropy(shannon), rules.Log(), lambda: dist.Binomial(COUNTS + 1, 0.3), COUNTS),
        (rules.FromEntropy(shannon), rules.Log(), lambda: dist.Poisson(2.5), COUNTS),
        (
            rules.FromEntropy(lambda q: (1 - q @ q) / 2),
            rules.Brier(),
            lambda: dist.Categorical(np.arange(6) / 15),
            COUNTS,
        ),
        (rules.FromLocalEntropy(matching), rules.Hyvarinen(), dist.Normal, 1000 * REALS),
        (rules.FromLocalEntropy(matching), rules.Hyvarinen(), plane, BITS[:, 1:] - 0.3),
        (
            rules.FromLocalEntropy(lambda x, q, dq: -q * jnp.log(jnp.cosh(dq / q))),
            rules.LogCosh(),
            dist.Gumbel,
            REALS,
        ),
        (rules.FromCliques(shannon), rules.Pseudolikelihood(), bits, BITS),
        (
            rules.FromCliques(lambda q: 2 * jnp.sqrt(q[0] * q[1])),
            rules.ProbabilityFlow(),
            lambda: dist.Poisson(2.5),
            COUNTS,
        ),
        (rules.Conditional(lambda q, x: -q.log_prob(x)), rules.Pseudolikelihood(), bits, BITS),
        (rules.Conditional(rules.Count()), rules.Count(), bits, BITS),
        (rules.Pseudolikelihood(), rules.Log(), lambda: dist.Binomial(COUNTS + 1, 0.3), COUNTS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_one_rule_reproduces_another(derived, named, q, x):
    np.testing.assert_allclose(*compiled(lambda: (derived(q(), x), named(q(), x))), rtol=1e-9)


def test_fourth_order_rule_for_a_normal():
    # With r = q″/q = x² − 1, the rule is r² − 2r″.
    rule = rules.FromLocalEntropy(lambda x, q, dq, ddq: -(ddq**2) / q, order=2)
    np.testing.assert_allclose(
        compiled(lambda: rule(dist.Normal(), REALS)), (REALS**2 - 1) ** 2 - 4
    )


def test_default_weights_at_a_boundary():
    half_line, interval = compiled(
        lambda: [
            rules.Hyvarinen()(Unnormalized(lambda x: -3 * x, support=support), REALS)
            for support in (constraints.positive, constraints.interval(0, 2))
        ]
    )
    np.testing.assert_allclose(half_line, 4.5 * REALS**2 - 6 * REALS)
    root = REALS * (2 - REALS) / 2
    np.testing.assert_allclose(interval, 4.5 * root**2 - 6 * root * (1 - REALS))


def test_count_has_the_gradient_of_the_poisson_likelihood_even_at_zero():
    slopes = quick_jit(jax.jacrev(lambda rate: rules.Count()(dist.Poisson(rate), COUNTS)))(2.5)
    np.testing.assert_allclose(slopes, 1 - COUNTS / 2.5)


def test_pseudolikelihood_is_smooth_at_even_odds():
    def score(field):
        return rules.Pseudolikelihood()(families.Ising(0.0, field, []), [1]).sum()

    assert quick_jit(lambda h: (jax.grad(score)(h), jax.hessian(score)(h)))(0.0) == (-1, 1)


def test_entropy_and_divergence_in_one_dimension():
    def p():
        return dist.Normal(0.0, 1.0)

    results = compiled(
        lambda: [
            rules.Log().divergence(p(), dist.Normal(1.0, 2.0)),
            rules.Hyvarinen().divergence(p(), dist.Normal(1.0, 2.0)),
            rules.CRPS().entropy(p()),
            rules.Log().entropy(dist.Poisson(2.5)),
            rules.Brier().divergence(p(), dist.Normal(0.7, 0.01)),
        ]
    )
    overlap = stats.norm(0, np.hypot(1, 0.01)).pdf(0.7)
    brier = 101 / (4 * np.pi**0.5) - overlap
    exact = [np.log(2) - 0.25, 0.3125, np.pi**-0.5, stats.poisson(2.5).entropy(), brier]
    np.testing.assert_allclose(results, exact, rtol=1e-7)


def test_entropy_by_enumeration_and_divergence_by_draws():
    entropy, divergence = compiled(
        lambda: (
            rules.Pseudolikelihood().entropy(families.Ising(0.5, 0.0, [(0, 1)])),
            rules.Log().divergence(*(dist.Normal(np.full(4, m)).to_event(1) for m in (0.0, 1.0))),
        )
    )
    assert entropy == pytest.approx(2 * stats.bernoulli(special.expit(1)).entropy())
    # The log ratio is 2 − Σx, with standard deviation 2.
    assert_within_mcse(divergence, 2.0, 2 / np.sqrt(4000))


def test_given_and_exponential_family_make_a_regression():
    design, beta = np.array([[1.0, 0.5], [1.0, -1.0], [1.0, 2.0]]), np.array([0.3, 0.8])
    x, real = np.stack([REALS, -REALS]), constraints.real
    quotes = [
        Unnormalized(lambda x, row: -((x - row @ beta) ** 2) / 2, support=real, given=(design,)),
        ExponentialFamily(
            lambda x: x, (design @ beta)[:, None], support=real, log_base=lambda x: -(x**2) / 2
        ),
        dist.Normal(design @ beta),
    ]
    for scores in compiled(lambda: [rules.Hyvarinen()(q, x) for q in quotes]):
        np.testing.assert_allclose(scores, (x - design @ beta) ** 2 / 2 - 1)


def test_a_long_vector():
    x = np.linspace(-1, 1, 300)
    q = Unnormalized(lambda x: -(x**4).sum(), support=constraints.real_vector)
    assert compiled(lambda: rules.Hyvarinen()(q, x)) == pytest.approx(np.sum(8 * x**6 - 12 * x**2))


def test_unit_vectors_made_in_single_precision():
    x = np.float32([[1, 2, 3]]) / np.float32(14**0.5)
    score = compiled(lambda: rules.Hyvarinen()(families.FisherBingham([0, 0, 2.0]), x))
    np.testing.assert_allclose(score, 2 * (1 - 9 / 14) - 4 * 3 / 14**0.5, rtol=1e-6)


def test_a_sum_of_rules():
    q = dist.Normal(np.zeros(3)).to_event(1)
    rule = np.float64(2) * sum([rules.Log(), 0.25 * rules.Hyvarinen()])
    exact = -2 * stats.norm.logpdf(REALS).sum() + 0.5 * (REALS**2 / 2 - 1).sum()
    assert compiled(lambda: rule(q, REALS)) == pytest.approx(exact)
    assert repr(rule) == "0.5 * Hyvarinen() + 2.0 * Log()"


def test_repr_tells_settings_apart_and_nothing_else():
    def weighted(power):
        return rules.Hyvarinen(lambda x: x**power)

    assert repr(weighted(1)) == repr(weighted(1)) != repr(weighted(2))
    assert repr(rules.Hyvarinen(lambda x: x)) != repr(rules.Hyvarinen(lambda x: x * x))
    assert (
        repr(rules.Conditional(rules.DensityPower(1))) == "Conditional(rule=DensityPower(beta=1.0))"
    )
    assert repr(rules.Pseudolikelihood()) == "Pseudolikelihood()"
