"""Designs in which a width could be borrowed from the wrong place, and the advice that they get."""

import re
from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.signal import lfilter

import genbayes as gb
from benchmarks import designs
from benchmarks.designs import groups_of, with_intercept
from tests.assertions import assert_within_mcse
from tests.intervals import calibrated, interval
from tests.models import coefficients, regression, toy

pytestmark = pytest.mark.slow

MEDIAN = gb.losses.Pinball(0.5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def about(topic, result):
    return [notice for notice in result.notices if topic in notice]


def advised_rate(notice):
    return float(re.search(r"eta=([\d.e+-]+\d|\d)", notice)[1])


@pytest.mark.parametrize("counts", [[0, 50, 30, 20], [0, 0, 60, 40], [1, 50, 30, 19]], ids=str)
def test_a_right_model_of_a_rare_category_keeps_its_exact_posterior(counts):
    def shares(y):
        numpyro.sample(
            "y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(np.ones(4)))), obs=y
        )

    result = calibrated(shares, np.repeat(np.arange(4), counts))
    exact = stats.beta(np.add(counts, 1), 103 - np.array(counts))
    np.testing.assert_allclose(interval(result, "p")[1], exact.ppf(0.975), rtol=0.25)


def test_a_ridge_on_the_controls_does_not_narrow_a_free_coefficient(rng):
    is_noisy = np.arange(120) < 8
    X = np.column_stack([with_intercept(is_noisy), rng.normal(size=(120, 30))])
    y = X[:, 2:] @ rng.normal(0, 0.2, 30) + np.where(is_noisy, 3, 1) * rng.normal(size=120)
    result = calibrated(regression, X, y, model_kwargs={"prior_sd": [100] * 2 + [0.2] * 30})
    assert result.get_samples()["beta"][:, 1].std() > 0.9 * 3 / np.sqrt(8)
    assert result.selection["width_from"].values[1] == "its own"
    assert "Only the shared rate sets the width of" in str(result)


@pytest.mark.parametrize(("treated", "notices"), [(1, 1), (4, 0)])
def test_one_treated_cluster_is_noticed_among_fixed_effects(rng, treated, notices):
    firm, year = np.divmod(np.arange(120), 10)
    X = np.column_stack([(firm < treated) & (year > 4), np.eye(12)[firm]])
    found = gb.estimate(regression, X, rng.normal(size=120), dependence=gb.Clusters(firm))
    assert len(about("One cluster alone informs beta[0]", found)) == len(found.notices) == notices


def test_a_random_effect_for_each_cluster_measures_the_luck_of_a_treated_one(rng):
    def with_effects(X, labels, y):
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([40]))
        gb.loss_factor("y", gb.losses.Squared(), X @ coefficients(X) + effects[labels], obs=y)

    (X, y, _), _, clusters = designs.treated_clusters(rng, 1, 40)
    result = calibrated(with_effects, X, groups_of([10] * 40), y, dependence=clusters)
    assert not about("One cluster alone", result)
    # The clusters' means have the variance ½ + ½ / 10.
    assert result.get_samples()["beta"][:, 1].std() == pytest.approx(0.55**0.5, rel=0.3)


def test_one_treated_item_is_noticed(rng):
    first, second = np.triu_indices(12, 1)
    X, y = with_intercept(first == 0), rng.normal(size=66)
    found = gb.estimate(regression, X, y, dependence=gb.Pairs(first, second))
    assert about("One item alone informs beta[1]", found)


def test_a_short_stretch_of_a_series_has_few_degrees_of_freedom(rng):
    X, y = with_intercept(np.arange(150) >= 140), lfilter([1], [1, -0.7], rng.normal(size=150))
    steady, step = gb.estimate(regression, X, y, dependence=gb.Serial()).df["beta"]
    assert steady == pytest.approx(np.ceil(0.4 * 150 ** (2 / 3)))
    assert step < 2


def test_a_level_whose_rows_agree_is_noticed_until_it_is_merged(rng):
    levels = groups_of([6, 30, 30])
    y = np.where(levels == 0, 1, rng.random(66) < 0.5)
    assert about("agree exactly", gb.estimate(regression, np.eye(3)[levels], y))
    assert not gb.estimate(regression, np.eye(2)[levels // 2], y).notices


def test_a_coarse_response_is_noticed_until_it_is_jittered(rng):
    X, y = np.ones((300, 1)), np.round(rng.normal(40.3, 3, 300))
    assert about("moves in jumps", gb.estimate(regression, X, y, MEDIAN))
    assert not gb.estimate(regression, X, y + rng.uniform(-0.5, 0.5, 300), MEDIAN).notices


def test_a_quantile_with_no_replicate_is_refused_and_its_advice_works(rng):
    X, y, loss = designs.extreme_quantile(rng).args
    with pytest.raises(ValueError, match=r"no replicate.*fix eta.*SafeBayes\(grid="):
        calibrated(regression, X, y, loss)
    assert calibrated(regression, X, y, loss, eta=gb.SafeBayes([1, 0.1])).eta > 0
    assert not gb.estimate(regression, X, y, gb.losses.Pinball(0.8)).notices


def test_a_rough_loss_is_mended_by_a_lower_rate_or_by_smoothing(rng):
    refit = partial(calibrated, designs.threshold, *designs.cut_off(rng).args[:2])
    (notice,) = about("narrower", refit(0.1))
    assert not about("narrower", refit(0.1, eta=advised_rate(notice)))
    assert not about("narrower", refit(15.0))


def test_the_rate_that_a_wide_posterior_is_sent_to_is_right(rng):
    y = rng.normal(size=400)
    (notice,) = calibrated(toy, y, eta=0.1).notices
    # The log of a variance from 96 refits has a standard error of √(2 / 96).
    assert_within_mcse(np.log(advised_rate(notice) * y.var()), 0, np.sqrt(2 / 96))
    assert not calibrated(toy, y, eta=advised_rate(notice)).notices


def test_a_verdict_on_a_few_rows_claims_nothing_about_width(rng):
    y = rng.normal(size=6)
    likelihood = calibrated(toy, y, eta=1, num_chains=4)
    assert "Verdict: sound" in str(likelihood)
    assert "width" not in str(likelihood)
    for result in (calibrated(toy, y), calibrated(regression, np.ones((6, 1)), y, eta=1)):
        assert about("could not be checked", result)
        assert "sound" not in str(result)


def test_loo_beside_a_bound_agrees_with_refits(rng):
    X, y = designs.near_bound(rng).args
    X, y = X[:60], y[:60]
    result = calibrated(designs.positive_slopes, X, y, num_chains=4)
    assert "adjustment" not in result.selection
    draws = result.get_samples()["beta"]
    in_sample = np.mean((y - draws @ X.T) ** 2, axis=0)
    # A refit is the estimate without the row, with the same covariance, cut at 0.
    covariance = gb.estimate(regression, X, y).godambe
    noise = rng.multivariate_normal(np.zeros(3), np.linalg.inv(covariance), 40_000)
    exact = []
    for row in range(60):
        refit = noise + np.linalg.lstsq(np.delete(X, row, 0), np.delete(y, row))[0]
        exact.append(np.mean((y[row] - refit[(refit > 0).all(1)] @ X[row]) ** 2))
    optimism = gb.loo(result).loss - in_sample.sum()
    assert optimism == pytest.approx(np.sum(exact) - in_sample.sum(), rel=0.3)


def test_ties_are_seen_beside_an_unknown_scale():
    def laplace(y):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample(
            "y", dist.Laplace(centre, numpyro.sample("scale", dist.HalfNormal(5))), obs=y
        )

    found = gb.estimate(laplace, np.random.default_rng(1).laplace(1, 2, 200).round())
    assert "rows are tied" in found.notices[0]
    # Without rounding, the median of 200 such values has an error of 0.14.
    assert found.std_errors["centre"] > 0.1
