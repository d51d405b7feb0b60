import re

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import genbayes as gb
from tests.assertions import assert_within_mcse
from tests.models import poisson, prequential, toy, toy_posterior

Y = np.random.default_rng(0).normal(1, size=40)


def test_at_eta_one_the_total_is_minus_the_log_marginal_likelihood():
    found = prequential(toy, Y, eta=1)
    assert len(found.pointwise) == 40
    assert_within_mcse(
        found.total, -stats.multivariate_normal.logpdf(Y, cov=np.eye(40) + 1), found.mcse
    )


@pytest.mark.parametrize("variant", ["predictive", "randomized", "in-model"])
def test_each_variant_has_its_closed_form(variant):
    mean, sd = np.array([toy_posterior(Y[:t], 0.4) for t in range(3, 40)]).T
    exact = {
        "predictive": -stats.norm.logpdf(Y[3:], mean, np.hypot(sd, 1)),
        "randomized": -stats.norm.logpdf(Y[3:], mean) + sd**2 / 2,
        "in-model": -stats.norm.logpdf(Y[3:], mean),
    }[variant]
    found = prequential(toy, Y, eta=0.4, variant=variant, start=3)
    assert_within_mcse(found.total, exact.sum(), found.mcse)
    assert_within_mcse(found.pointwise, exact, found.mcse)


def test_a_local_rule_needs_no_normaliser_and_no_proper_prior():
    def model(x):
        mean = numpyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        q = gb.Unnormalized(lambda x: mean * x - x**2 / 2, support=constraints.real)
        gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)

    found = prequential(model, Y, eta=1)
    exact = sum(((Y[t] - Y[:t].mean()) ** 2 + 1 / t) / 2 - 1 for t in range(20, 40))
    assert found.start == 20
    assert_within_mcse(found.total, exact, found.mcse)
    with pytest.raises(ValueError, match="start"):
        prequential(model, Y, eta=1, start=0)
    with pytest.raises(ValueError, match=r"\['randomized', 'in-model'\]"):
        prequential(model, Y, eta=1, variant="predictive")


def test_a_selector_of_one_rate_is_accepted_but_sandwich_is_not():
    assert prequential(toy, Y, eta=gb.Coarsened(40)).eta == 0.5
    with pytest.raises(ValueError, match="Sandwich"):
        prequential(toy, Y, eta=gb.Sandwich())


def test_a_sites_scale_is_a_weight_on_the_posterior_and_on_the_cost():
    mean, sd = np.array([toy_posterior(Y[:t], 0.5) for t in range(40)]).T
    found = prequential(gb.tempered(toy, 0.5), Y, eta=1)
    exact = -0.5 * stats.norm.logpdf(Y, mean, np.hypot(sd, 1)).sum()
    assert_within_mcse(found.total, exact, found.mcse)
    assert found.notices == ()


def test_a_total_that_is_noise_says_so_and_its_cures_work():
    X, y = np.eye(2)[1 * (np.arange(40) >= 10)], np.random.default_rng(0).poisson(3, 40)
    (notice,) = prequential(poisson, X, y, eta=1, variant="randomized").notices
    assert "swamped" in notice
    assert "variant='predictive'" in notice
    start = int(re.search(r"start=(\d+)", notice)[1])
    assert start > 10
    for cure in ({"variant": "randomized", "start": start}, {"variant": "predictive"}):
        cured = prequential(poisson, X, y, eta=1, **cure)
        assert cured.notices == ()
        assert cured.mcse < 1


def test_the_selectors_notices_are_kept():
    # With noise ten times the model's, the prior mean predicts better than the posterior's.
    found = prequential(toy, np.tile([10, -10], 20), eta=gb.SafeBayes([1, 0.01], shuffles=0))
    assert "bottom of its grid" in repr(found)
