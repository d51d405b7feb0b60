import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, special, stats

from genbayes import bayes_act, losses, rules

pytestmark = pytest.mark.slow

DRAWS = np.random.default_rng(0).gamma(2, size=(101, 3))


def linex(act, y):
    return jnp.exp(y - act) - (y - act)


def absolute(act, y):
    return jnp.abs(y - act)


@pytest.mark.parametrize(
    ("loss", "q", "exact"),
    [
        (losses.Squared(), dist.LogNormal(0, 1), np.exp(0.5)),
        (losses.Squared(), dist.Categorical(np.array([0.2, 0.3, 0.5])), 1.3),
        (losses.Squared(), dist.Normal(np.arange(2.0), 1).to_event(1), [0, 1]),
        (losses.Absolute(), dist.Cauchy(3, 2).expand((2,)), [3, 3]),
        (losses.Absolute(), dist.Exponential(2), np.log(2) / 2),
        (losses.Pinball(np.array([0.1, 0.9])), dist.Normal(1, 2), stats.norm.ppf([0.1, 0.9], 1, 2)),
        (
            losses.Pinball(0.9),
            dist.Poisson(np.array([0.1, 20, 900])),
            stats.poisson.ppf(0.9, [0.1, 20, 900]),
        ),
        (
            losses.Pinball(np.array([1e-6, 0.5, 0.999])),
            dist.Gamma(np.array([[0.2], [50]]), 1e-3),
            stats.gamma.ppf([1e-6, 0.5, 0.999], [[0.2], [50]], scale=1e3),
        ),
        (losses.Absolute(), dist.Levy(1, 2), stats.levy.median(1, 2)),
        (losses.Logistic(), dist.Bernoulli(0.8), special.logit(0.8)),
        (losses.Logistic(), dist.Bernoulli(logits=800.0), 800),
        (losses.Hinge(), dist.Bernoulli(np.array([0.4, 0.7])), [-1, 1]),
        (linex, dist.Normal(np.array([0.0, 50.0]), 2), [2, 52]),
        (lambda act, y: act != y, dist.Binomial(10, 0.27), 2),
    ],
)
def test_acts_under_a_distribution(loss, q, exact):
    act = bayes_act(loss, q)
    assert act.shape == np.shape(exact)
    np.testing.assert_allclose(act, exact, rtol=1e-7)


@pytest.mark.parametrize(
    ("loss", "psi"),
    [
        (losses.Expectile(0.8), lambda r: r * abs(0.8 - (r < 0))),
        (losses.Huber(0.5), lambda r: np.clip(r, -0.5, 0.5)),
    ],
)
def test_convex_losses_solve_their_estimating_equations(loss, psi):
    on_draws = [optimize.brentq(lambda a, y=y: psi(y - a).sum(), 0, 9) for y in DRAWS.T]
    np.testing.assert_allclose(bayes_act(loss, DRAWS), on_draws, rtol=1e-10)
    act = bayes_act(loss, dist.Gumbel(1, 2))
    kinks = act + np.array([-0.5, 0, 0.5])
    balance = stats.gumbel_r(1, 2).expect(lambda y: psi(y - act), lb=-9, ub=60, points=kinks)
    assert balance == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("loss", "exact"),
    [
        (losses.Squared(), DRAWS.mean(0)),
        (losses.Absolute(), np.median(DRAWS, axis=0)),
        (losses.Pinball(0.333), np.quantile(DRAWS, 0.333, axis=0, method="inverted_cdf")),
        (linex, special.logsumexp(DRAWS, axis=0, b=1 / 101)),
    ],
)
def test_acts_under_draws(loss, exact):
    np.testing.assert_allclose(bayes_act(loss, DRAWS), exact, rtol=1e-12)


def test_an_act_may_be_far_from_the_scale_of_the_outcomes():
    act = bayes_act(lambda log_rate, y: jnp.exp(log_rate) - y * log_rate, 1e6 + DRAWS)
    np.testing.assert_allclose(act, np.log(1e6 + DRAWS.mean(0)), rtol=1e-7)


def test_a_loss_with_two_minima_gets_the_lower():
    draws = np.concatenate([np.linspace(-1, 1, 40), np.linspace(9, 11, 35), np.full(30, 30.0)])
    act = bayes_act(lambda act, y: -jnp.exp(-((y - act) ** 2) / 4), draws)
    assert act == pytest.approx(0, abs=1e-6)


@pytest.mark.usefixtures("float64")
class TestGradients:
    def test_a_numerical_quantile_at_the_centre_of_a_density(self):
        def quantile(level, scale):
            return bayes_act(losses.Pinball(level), dist.StudentT(4, 1, scale))

        slopes = jax.jit(jax.grad(quantile, (0, 1)))(0.5, 2.0)
        np.testing.assert_allclose(slopes, [2 / stats.t.pdf(0, 4), 0], atol=1e-6)

    def test_a_loss_with_a_kink_under_a_density(self):
        median = jax.value_and_grad(lambda rate: bayes_act(absolute, dist.Exponential(rate)))
        np.testing.assert_allclose(jax.jit(median)(2.0), np.log(2) / np.array([2, -4]), rtol=1e-6)

    def test_a_loss_with_a_kink_under_draws(self):
        draws = DRAWS[:, 0]
        slopes = jax.jit(jax.grad(lambda draws: bayes_act(absolute, draws)))(draws)
        np.testing.assert_array_equal(slopes, draws == np.median(draws))

    def test_a_parameter_that_the_loss_closes_over(self):
        def act(shift):
            return bayes_act(lambda act, y: (act - y * shift) ** 2, DRAWS[:, 0])

        assert jax.grad(act)(3.0) == pytest.approx(DRAWS[:, 0].mean())


def test_single_precision_under_jit():
    act = jax.jit(lambda shape: bayes_act(losses.Pinball(0.9), dist.Gamma(shape)))(3.0)
    assert act.dtype == np.float32
    assert act == pytest.approx(stats.gamma.ppf(0.9, 3), rel=1e-5)


def test_draws_of_any_kind_agree():
    labels = np.array([[1, 0], [1, 0], [1, 1], [0, 0]])
    for draws in [labels.tolist(), labels > 0, labels.astype(np.uint8), pd.DataFrame(labels)]:
        np.testing.assert_allclose(bayes_act(losses.Logistic(), draws), np.log([3, 1 / 3]))
    assert bayes_act(losses.Absolute(), pd.Series([4, 1, 2, 9], dtype="Int64")) == 3
    assert bayes_act(losses.Squared(), [1e9, 1e9 + 1]) == 1e9 + 0.5


@pytest.mark.parametrize(
    ("loss", "q", "error", "message"),
    [
        (losses.Squared(), [], ValueError, "at least one draw"),
        (losses.Squared(), [1, np.nan], ValueError, r"NaN or infinity, first at index \[1\]"),
        (losses.Squared(), {"y": DRAWS}, TypeError, "one site"),
        (losses.Squared(), dist.Cauchy(), ValueError, "may be infinite"),
        (losses.Squared, DRAWS, TypeError, "parentheses"),
        (rules.Log(), DRAWS, TypeError, "q itself"),
        (losses.Hinge(), [1, 2], ValueError, "labels"),
        (losses.Hinge(), dist.Poisson(1.0), ValueError, "labels"),
        (lambda act, y: jnp.sum((act - y) ** 2), DRAWS, ValueError, "one value for each"),
        (lambda act, y: act * y, DRAWS, ValueError, "no minimum"),
        (lambda act, y: 1.0 * (abs(y - act) > 0.3), dist.Gumbel(), ValueError, "pass draws"),
    ],
)
def test_bad_input_is_named(loss, q, error, message):
    with pytest.raises(error, match=message):
        bayes_act(loss, q)
