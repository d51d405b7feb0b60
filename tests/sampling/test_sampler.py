from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import init_to_value
from scipy import stats

import genbayes as gb
from genbayes._checks.width import width_notices
from genbayes._sampling.nuts import kernel
from genbayes._sampling.search.whitening import refined_root
from tests.assertions import assert_moments
from tests.models import TOY_DATA, draws_of, fit, line_data, regression, toy

pytestmark = pytest.mark.slow
by_nuts = partial(fit, sampler="nuts")


def test_one_rescaling_whitens_a_normal_from_draws_that_do_not_follow_it():
    rng = np.random.default_rng(0)
    root = np.array([[1e3, 0], [0.9e-2, 0.4e-2]])
    u = rng.uniform(size=(2, 5000, 2)) * [500, 0.02]
    scale = refined_root(np.eye(2), u, u @ np.linalg.inv(root @ root.T))
    np.testing.assert_allclose(scale @ scale.T, root @ root.T, rtol=0.03)


def test_whitening_makes_a_badly_scaled_posterior_cheap():
    X, y = line_data(0)
    X[:, 1] = 2000 + X[:, 1] / 100
    result = by_nuts(regression, X, y, eta=0.5, model_kwargs={"prior_sd": 1e8})
    covariance = np.linalg.inv(X.T @ X)
    assert_moments(draws_of(result, "beta"), np.linalg.lstsq(X, y)[0], np.diag(covariance) ** 0.5)
    assert result._record.statistics["n_steps"].mean() < 7


def test_chains_do_not_start_down_the_neck_of_a_funnel():
    def funnel():
        log_variance = numpyro.sample("log_variance", dist.Normal(0, 1.5))
        x = numpyro.sample("x", dist.Normal(0, jnp.exp(log_variance / 2)).expand([9]))
        numpyro.sample("y", dist.Normal(x[0], 1e4), obs=0.0)

    # The mode has log_variance = -10, which is almost 7 sds out.
    result = fit(funnel, eta=1, num_samples=3000, target_accept_prob=0.95)
    assert_moments(draws_of(result, "log_variance"), 0, 1.5)


def two_modes():
    theta = numpyro.sample("theta", dist.Normal())
    numpyro.sample("y", dist.Normal(theta**2, 0.05), obs=TOY_DATA)


def test_chains_keep_to_their_own_modes_so_that_r_hat_tells():
    assert any("R-hat" in notice for notice in fit(two_modes, eta=1, num_chains=8).notices)


@pytest.mark.parametrize("side", [-1, 1])
def test_an_init_strategy_picks_the_mode(side):
    result = fit(two_modes, eta=1, init_strategy=init_to_value(values={"theta": side}))
    assert np.all(np.sign(result.get_samples()["theta"]) == side)


def test_nuts_options_take_effect():
    def statistics(**options):
        return fit(toy, TOY_DATA, eta=1, **options)._record.statistics

    assert statistics(target_accept_prob=0.99)["acceptance_rate"].mean() > 0.98
    assert statistics(target_accept_prob=0.5)["acceptance_rate"].mean() < 0.8
    assert statistics(max_tree_depth=1)["n_steps"].max() == 1


def test_warm_up_shortens_the_step_only_if_it_meets_divergences():
    def funnel():
        scale = numpyro.sample("scale", dist.HalfCauchy())
        effect = numpyro.sample("effect", dist.Normal(0, scale).expand([3]))
        numpyro.sample("y", dist.Normal(effect, 3), obs=TOY_DATA)

    assert fit(funnel, eta=1, num_samples=1)._posterior.draws.warm_start.accept_prob >= 0.95
    assert (
        by_nuts(toy, TOY_DATA, eta=1, num_samples=1)._posterior.draws.warm_start.accept_prob == 0.8
    )


def test_draws_depend_on_the_key_and_not_on_where_calls_end(monkeypatch):
    def draws(key):
        X, y = line_data(0)
        return by_nuts(regression, X, y, eta=1, rng_key=key, num_samples=200).get_samples()["beta"]

    first = draws(1)
    monkeypatch.setattr(kernel, "_SECONDS_PER_CALL", 1e-4)
    np.testing.assert_array_equal(draws(1), first)
    assert not np.any(draws(2) == first)


def test_many_parameters_need_no_dense_matrix():
    sd = np.geomspace(1e-2, 1e2, 1000)
    y = np.random.default_rng(0).normal(0, 2**0.5, 1000)

    def model():
        theta = numpyro.sample("theta", dist.Normal(0, sd))
        numpyro.sample("y", dist.Normal(theta, sd), obs=y * sd)

    result = fit(model, eta=1, num_chains=2, num_samples=300, num_warmup=200)
    assert result._posterior.draws.cov_root.ndim == 1
    assert not width_notices(result._findings.check("width"), result._record)
    whitened = (draws_of(result, "theta") / sd - y / 2) * 2**0.5
    assert_moments(np.sum(whitened**2, axis=2), *np.array(stats.chi2.stats(1000)) ** [1, 0.5])


def test_a_wide_matrix_of_covariates_gets_a_dense_scale(monkeypatch):
    monkeypatch.setattr("genbayes._sampling.nuts.engine.MAX_DENSE_SIZE", 1)
    assert by_nuts(regression, *line_data(0), eta=1)._posterior.draws.cov_root.ndim == 2


def test_an_improper_score_posterior_is_an_error():
    def model(x):
        scale = numpyro.sample("scale", dist.LogNormal())
        q = dist.Normal(numpyro.sample("mean", dist.Normal()), scale)
        gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)

    with pytest.raises(ValueError, match=r"improper.*'x'"):
        fit(model, np.full(40, 1.5), eta=1)
    assert (
        fit(model, np.random.default_rng(0).normal(size=40), eta=1).summary()["r_hat"].max() < 1.01
    )
