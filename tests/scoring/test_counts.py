"""Rules that sum over counts, against sums over every count with SciPy's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import genbayes as gb

pytestmark = pytest.mark.slow


def reference(mean, size):
    return stats.nbinom(size, size / (size + mean))


def every_count(q):
    return np.arange(q.ppf(1e-13), q.isf(1e-13) + 1)


def exact_crps(q, x):
    counts = np.arange(max(q.isf(1e-13), np.max(x)) + 1)
    cdf = np.cumsum(q.pmf(counts))
    below, above = np.cumsum(cdf**2), np.cumsum((1 - cdf[::-1]) ** 2)[::-1]
    return np.append(0, below)[x] + above[x]


@jax.jit
def scores(mean, size, x):
    def both(log_mean):
        q = dist.NegativeBinomial2(jnp.exp(log_mean), size)
        return gb.rules.CRPS()(q, x), gb.rules.Brier()(q, x)

    return jax.jvp(both, (jnp.log(mean),), (1.0,))


@pytest.mark.parametrize(
    ("mean", "size"), [(3, 2), (400, 10), (400, 0.3), (3000, 1e4), (2e4, 1), (1e5, 300)]
)
def test_scores_of_wide_negative_binomials_and_their_slopes(mean, size):
    q = reference(mean, size)
    x = np.append(q.ppf([0.01, 0.3, 0.5, 0.8, 0.999]), [0, 3 * q.isf(1e-6)]).astype(int)
    (crps, brier), (slope, _) = scores(1.0 * mean, 1.0 * size, x)
    np.testing.assert_allclose(crps, exact_crps(q, x), rtol=1e-5)
    squares = np.sum(q.pmf(every_count(q)) ** 2)
    np.testing.assert_allclose(brier - 0.5 + q.pmf(x), squares / 2, rtol=1e-4)
    after, before = (exact_crps(reference(mean * np.exp(h), size), x) for h in (1e-5, -1e-5))
    np.testing.assert_allclose(slope, (after - before) / 2e-5, atol=1e-4 * mean)


def test_a_long_finite_range():
    x = np.array([299_000, 300_000, 300_401])
    found = jax.jit(lambda: gb.rules.CRPS()(dist.Binomial(10**6, 0.3), x))()
    np.testing.assert_allclose(found, exact_crps(stats.binom(10**6, 0.3), x), rtol=1e-5)


def test_a_mode_that_falls_between_the_nodes_is_nan():
    def score():
        return gb.rules.CRPS()(dist.ZeroInflatedPoisson(0.3, 1e7), 0)

    assert np.isnan(jax.jit(score)())


def test_the_minimum_crps_estimate_of_counts_in_the_hundreds():
    def model(y):
        log_mean = numpyro.sample("log_mean", dist.Normal(0, 10))
        gb.score_factor("y", gb.rules.CRPS(), dist.NegativeBinomial2(jnp.exp(log_mean), 10), obs=y)

    y = reference(400, 10).rvs(100, random_state=0)
    exact = optimize.minimize_scalar(
        lambda m: exact_crps(reference(np.exp(m), 10), y).sum(), (5, 6)
    )
    assert gb.estimate(model, y).params["log_mean"] == pytest.approx(exact.x, abs=1e-4)
