import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy.special import digamma, polygamma

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA, draws_of, fit, line_data, regression, toy, toy_posterior
from tests.oracles import conjugate_regression, exact_posterior, regression_data

RATES = [0.1, 0.5, 1, 4]


@pytest.mark.parametrize("eta", RATES)
def test_normal_mean(eta):
    assert_moments(draws_of(fit(toy, TOY_DATA, eta=eta), "theta"), *toy_posterior(TOY_DATA, eta))


@pytest.mark.parametrize("eta", RATES)
def test_gamma_poisson(eta):
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)

    shape, rate = 2 + eta * 13, 1 + eta * 4
    result = fit(model, [0, 3, 4, 6], eta=eta)
    assert_moments(draws_of(result, "rate"), shape / rate, shape**0.5 / rate)


@pytest.mark.parametrize("eta", RATES)
def test_normal_inverse_gamma_regression(eta):
    X, y, _ = regression_data(np.random.default_rng(0), 80, 2, wrong=False)
    mean, spread, shape, rate = exact_posterior(X, y, eta)
    result = fit(conjugate_regression, X, y, eta=eta)
    assert_moments(draws_of(result, "beta"), mean, np.sqrt(np.diag(spread) * rate / (shape - 1)))
    log_variance = np.log(draws_of(result, "variance"))
    assert_moments(log_variance, np.log(rate) - digamma(shape), polygamma(1, shape) ** 0.5)


@pytest.mark.parametrize("eta", RATES)
def test_hyvarinen_posterior_of_a_normal_mean(eta):
    def model(x):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        q = gb.Unnormalized(lambda x: 7 * mean - (x - mean) ** 2 / 8, support=constraints.real)
        gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)

    # With sd 2, the score is (x − mean)² / (2 · 2⁴) plus a constant.
    assert_moments(
        draws_of(fit(model, TOY_DATA, eta=eta), "mean"), *toy_posterior(TOY_DATA, eta / 16)
    )


def test_obs_mask_imputes_what_is_missing():
    def model(y):
        theta = numpyro.sample("theta", dist.Normal(0, 1))
        with numpyro.plate("rows", 3):
            numpyro.sample("y", dist.Normal(theta, 1), obs=y, obs_mask=np.isfinite(y))

    result = fit(model, [1, np.nan, 3], eta=0.5)
    mean, sd = toy_posterior([1, 3], 0.5)
    assert_moments(draws_of(result, "y")[..., 1], mean, np.hypot(sd, 1))
    assert result.notices == []


def test_coarsened_sets_the_rate_from_the_number_of_rows():
    result = fit(toy, TOY_DATA, eta=gb.Coarsened(alpha=1))
    assert result.eta == 0.25
    assert_moments(draws_of(result, "theta"), *toy_posterior(TOY_DATA, 0.25))
    assert fit(toy, TOY_DATA, eta=gb.Coarsened(1), counts=[3, 3, 3]).eta == 0.1
    X, y = line_data(0)
    weights = {"weight": np.arange(200) < 9}
    assert fit(regression, X, y, eta=gb.Coarsened(1), model_kwargs=weights).eta == 0.1


def test_eta_has_no_default():
    with pytest.raises(TypeError, match=r"(?s)no default.*SafeBayes.*Sandwich.*Coarsened"):
        gb.fit(toy, TOY_DATA)
    with pytest.raises(TypeError, match=r"gb.Sandwich\(\)"):
        gb.fit(toy, TOY_DATA, eta=gb.Sandwich)


@pytest.mark.parametrize(
    "option",
    [
        {"eta": 0},
        {"num_samples": 0},
        {"num_warmup": -1},
        {"num_chains": 1.5},
        {"target_accept_prob": 1},
        {"max_tree_depth": 0},
        {"dense_mass": "yes"},
        {"dims": {"nowhere": ["a"]}},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fit(toy, TOY_DATA, **{"eta": 1, **option})
