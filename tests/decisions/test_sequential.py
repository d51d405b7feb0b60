import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import optimize, special, stats

from genbayes import rules, sequential_quote
from genbayes._scoring.unnormalized import Unnormalized

pytestmark = pytest.mark.slow

PAST = np.random.default_rng(0).gamma(2, size=1000)


def coin(log_odds):
    return dist.Bernoulli(logits=log_odds)


def normal(params):
    return dist.Normal(params["mean"], jnp.exp(params["log_sd"]))


@pytest.mark.parametrize("past", [[0, 0, 0], pd.Series([True] * 1000)])
def test_a_bernoulli_follows_the_rule_of_succession(past):
    quote = sequential_quote(coin, past, start=0)
    chance = (sum(past) + 1) / (len(past) + 2)
    np.testing.assert_allclose(np.exp(quote.log_prob([0, 1, 2])), [1 - chance, chance, 0])
    assert quote.enumerate_support().tolist() == [0, 1]


def test_a_normal_mean_widens_the_sd():
    quote = sequential_quote(lambda mean: dist.Normal(mean, 2), [1001, 1004], start=0)
    exact, y = stats.norm(1002.5, 2 * 3 / 2), np.array([950, 1000, 1003.3])
    np.testing.assert_allclose(quote.log_prob(y), exact.logpdf(y), rtol=1e-9)
    draws = jax.jit(lambda quote: quote.sample(jax.random.key(0), (5000,)))(quote)
    assert stats.kstest(draws, exact.cdf).pvalue > 1e-4


def test_a_poisson_matches_a_direct_sum():
    quote = sequential_quote(lambda a: dist.Poisson(jnp.exp(a)), [2, 0, 5], start=0)
    y = np.arange(100)
    exact = special.log_softmax(stats.poisson.logpmf(y, (7 + y) / 4))
    np.testing.assert_allclose(quote.log_prob(y), exact, rtol=1e-9)


def test_the_rule_chooses_the_estimate():
    def log_quote(y):
        def total(loc):
            slope = np.tanh((np.append(PAST[:5], y) - loc) / 2)
            return np.sum(slope**2 - 0.5)

        return stats.logistic.logpdf(y, optimize.minimize_scalar(total, bounds=(-2, 5)).x)

    quote = sequential_quote(dist.Logistic, PAST[:5], start=1, rule=rules.Hyvarinen())
    difference = np.diff(quote.log_prob([1, 4]))[0]
    assert difference == pytest.approx(log_quote(4) - log_quote(1), abs=1e-5)


def test_a_local_rule_differentiates_through_the_estimate():
    # The 1/|y| tail that makes the integral diverge starts at exp(−500) of the peak.
    quote = sequential_quote(normal, PAST, start={"mean": 0, "log_sd": 0})
    assert isinstance(quote, Unnormalized)

    def log_quote(y):
        outcomes = np.append(PAST, y)
        return stats.norm.logpdf(y, outcomes.mean(), outcomes.std())

    low, middle, high = map(log_quote, [29.99, 30, 30.01])
    exact = (low - 2 * middle + high) / 0.01**2 + ((high - low) / 0.02) ** 2 / 2
    assert jax.jit(lambda y: rules.Hyvarinen()(quote, y))(30.0) == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "past", "finite"),
    [
        # Tails of 1/y, of 1/(y log y) towards 0, and of 1/y².
        (lambda a: dist.Geometric(logits=a), PAST.round(), False),
        (lambda a: dist.Gamma(jnp.exp(a)), PAST, False),
        (dist.Cauchy, PAST[:20], True),
    ],
)
def test_divergence_is_told_from_a_heavy_tail(family, past, finite):
    assert isinstance(sequential_quote(family, past, start=0), dist.Distribution) == finite


@pytest.mark.parametrize(
    ("family", "past", "error", "message"),
    [
        (coin, [], ValueError, "at least one outcome"),
        (coin, [1, 2], ValueError, "outside the support"),
        (dist.Normal, [1, np.nan], ValueError, "outside the support"),
        (dist.Laplace, [1, 2, 4], ValueError, "no smooth minimum"),
        (lambda a: dist.Normal(a * np.ones(2)), [1, 2], TypeError, "no batch"),
        (lambda a: Unnormalized(jnp.cos, support=constraints.real), [1], TypeError, "not cancel"),
    ],
)
def test_bad_input_is_named(family, past, error, message):
    with pytest.raises(error, match=message):
        sequential_quote(family, past, start=0)
