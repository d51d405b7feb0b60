"""Small and lopsided samples: intervals cover, a verdict is earned, and advice works."""

import re
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

import genbayes as gb
from benchmarks import designs
from benchmarks.designs import groups_of, with_intercept
from benchmarks.horseshoe import chain_of_items, sparse_couplings
from tests.assertions import assert_within_mcse
from tests.intervals import assert_same_intervals, calibrated, interval, one_way
from tests.models import coefficients, regression

pytestmark = pytest.mark.slow

DATASETS = 100
ON_SAMPLER = "effective sample size|R-hat|diverged"
MEDIAN = gb.losses.Pinball(0.5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def verdict(result):
    return next(line for line in str(result).splitlines() if line.startswith("Verdict:"))


def is_sound(result):
    return verdict(result).startswith("Verdict: sound")


def slope_ends(model, args, dependence=None):
    table = gb.estimate(model, *args, dependence=dependence).summary()
    return table.loc["beta[1]", ["2.5%", "97.5%"]].to_numpy(dtype=float)


def assert_slope_covered(name):
    """The estimate's interval covers at least 95% of the time, within Monte Carlo error."""
    design, covered = designs.DESIGNS[name], 0
    for seed in range(DATASETS):
        args, truth, dependence = design.simulate(np.random.default_rng(seed))
        low, high = slope_ends(design.model, args, dependence)
        covered += low <= truth["beta[1]"] <= high
    assert_within_mcse(min(covered / DATASETS, 0.95), 0.95, np.sqrt(0.95 * 0.05 / DATASETS))


def assert_slope_like_estimate(result, model, args, dependence=None, most=1.5):
    """A posterior widens in whole directions, so its interval may be up to a third longer."""
    ours, theirs = interval(result, "beta")[:, 1], slope_ends(model, args, dependence)
    assert 0.85 < np.ptp(ours) / np.ptp(theirs) < most
    assert abs(ours.mean() - theirs.mean()) < 0.1 * np.ptp(theirs)


def assert_right_or_flagged(model, *args, site, true_sd, **options):
    """The fit is refused with advice, has a notice on its width, or is not much too narrow."""
    try:
        result = calibrated(model, *args, **options)
    except ValueError as refusal:
        message = str(refusal)
    else:
        flags = [notice for notice in result.notices if not re.search(ON_SAMPLER, notice)]
        assert flags or result.get_samples()[site].std() > 0.75 * true_sd
        return
    assert re.search(r"\beta\b|gb\.", message), message


def normal_regression(X, y):
    numpyro.sample("y", dist.Normal(X @ coefficients(X), 1), obs=y)


def test_one_far_point(rng):
    args = designs.far_point(rng).args
    assert_slope_covered("far-point")
    assert_slope_like_estimate(calibrated(regression, *args), regression, args)


def test_a_right_likelihood_with_a_far_point_is_not_told_to_switch(rng):
    assert not calibrated(normal_regression, *designs.far_point(rng).args, eta=1).notices


def test_a_level_with_two_rows_gives_one_result_in_either_coding(rng):
    X, y = designs.rare_level(rng).args
    codings = np.array([[[1.0, 0], [1, 1]], [[1, 1], [1, 0]]])
    baseline, dummy = (calibrated(one_way, X[:, 1].astype(int), y, coding) for coding in codings)
    assert_same_intervals(baseline, dummy, "derived")
    assert verdict(baseline) == verdict(dummy)
    assert_slope_covered("rare-level")
    assert_slope_like_estimate(baseline, regression, (X, y))


def test_two_treated_clusters_get_wide_intervals(rng):
    args, _, clusters = designs.treated_clusters(rng, 2, 40)
    assert_slope_covered("2-treated-of-40")
    result = calibrated(regression, *args, dependence=clusters)
    assert_slope_like_estimate(result, regression, args, clusters)


@pytest.mark.parametrize("loss", [gb.losses.Squared(), MEDIAN], ids=repr)
def test_one_treated_cluster_gets_a_notice(rng, loss):
    args, _, clusters = designs.treated_clusters(rng, 1, 40, loss)
    notices = calibrated(regression, *args, dependence=clusters).notices
    assert any("beta[1]" in notice for notice in notices)


def test_four_binomial_rows():
    args = with_intercept(np.arange(4)), np.array([20, 31, 44, 60])
    result = calibrated(designs.binomial, *args)
    assert "width check" not in verdict(result) or not is_sound(result)
    assert_slope_covered("4-binomial-rows")
    # Each direction has about 1 degree of freedom, where t is 12.7, and the slope has 1.5.
    assert_slope_like_estimate(result, designs.binomial, args, most=12.7 / 6.0)


@pytest.mark.parametrize("seed", range(3))
def test_a_quantile_with_no_rows_beyond_it(seed):
    args = designs.extreme_quantile(np.random.default_rng(seed)).args
    assert_right_or_flagged(regression, *args, site="beta", true_sd=7.3)


def test_a_median_of_counts_with_many_zeros(rng):
    y = rng.negative_binomial(0.4, 0.08, 200)
    true_sd = np.median(rng.negative_binomial(0.4, 0.08, (4000, 200)), axis=1).std()
    assert_right_or_flagged(regression, np.ones((200, 1)), y, MEDIAN, site="beta", true_sd=true_sd)


@pytest.mark.parametrize("seed", range(5, 10))
def test_a_threshold_with_a_rough_loss(seed):
    rng = np.random.default_rng(seed)
    x, y, bandwidth = designs.cut_off(rng).args
    cuts = np.arange(90, 160, 0.1)
    losses = expit(-y[:, None] * (x[:, None] - cuts) / bandwidth)
    resamples = rng.multinomial(len(y), np.full(len(y), 1 / len(y)), 500)
    true_sd = cuts[np.argmin(resamples @ losses, axis=1)].std()
    assert_right_or_flagged(designs.threshold, x, y, bandwidth, site="cut", true_sd=true_sd)


@pytest.mark.parametrize("seed", [0, 4])
def test_a_slope_beside_its_bound(seed):
    X, y = designs.near_bound(np.random.default_rng(seed)).args
    # The residuals are rescaled so that least squares gives the first slope as 0.007 ± 0.076.
    rows = np.linalg.pinv(X)
    residuals = y - X @ rows @ y
    y = X @ [0.007, 0.5, 1] + residuals * 0.076 / np.linalg.norm(rows[0] * residuals)
    low, high = interval(calibrated(designs.positive_slopes, X, y), "beta")[:, 0]
    assert 0.001 < low < 0.006
    assert high == pytest.approx(0.176, rel=0.15)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_hierarchy_covers_its_group_means(rng, is_clustered):
    labels, means = groups_of([20] * 30), rng.normal(size=30)
    y = means[labels] + 10 * rng.normal(size=600)
    clusters = gb.Clusters(labels) if is_clustered else None
    result = calibrated(designs.non_centred, labels, y, dependence=clusters)
    low, high = interval(result, "means")
    assert 0.0025 < result.eta < 0.01
    assert np.sum((low < means) & (means < high)) >= 25


def test_firm_effects_do_not_block_a_slope_clustered_by_firm(rng):
    (X, y), _, clusters = designs.firm_effects(rng, 30, 20)
    x, within = (v.reshape(30, 20) - v.reshape(30, 20).mean(1)[:, None] for v in (X[:, 1], y))
    products, squares = np.sum(x * within, 1), np.sum(x**2, 1)
    refits = (products.sum() - products) / (squares.sum() - squares)
    error = np.linalg.norm(refits - products.sum() / squares.sum())
    found = gb.estimate(regression, X, y, dependence=clusters)
    assert found.std_errors["beta"][1] == pytest.approx(error, rel=0.05)
    result = calibrated(regression, X, y, dependence=clusters)
    assert_slope_like_estimate(result, regression, (X, y), clusters)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_two_way_fixed_effects_on_few_rows(rng, is_clustered):
    unit, period = np.divmod(np.arange(162), 6)
    x = rng.normal(size=162)
    X = np.column_stack([with_intercept(x), np.eye(27)[unit, 1:], np.eye(6)[period, 1:]])
    y = X @ rng.normal(size=33) + 0.1 * rng.normal(size=162)
    clusters = gb.Clusters(unit) if is_clustered else None
    result = calibrated(regression, X, y, dependence=clusters)
    assert_slope_like_estimate(result, regression, (X, y), clusters)


def quantile_curve(x, y):
    """A Gaussian process on (−1, 1), by the first 20 sines of its Hilbert-space expansion."""
    frequencies = np.pi * np.arange(1, 21) / 3
    amplitude = numpyro.sample("amplitude", dist.HalfNormal(2))
    length = numpyro.sample("length", dist.LogNormal(-1, 0.5))
    scales = amplitude * jnp.sqrt(length) * jnp.exp(-((length * frequencies) ** 2) / 4)
    weights = scales * numpyro.sample("raw", dist.Normal(np.zeros(20), 1))
    curve = numpyro.deterministic("curve", np.sin(np.outer(x + 1.5, frequencies)) @ weights)
    gb.loss_factor("y", gb.losses.Pinball(0.75), curve, obs=y)


def test_a_quantile_curve_with_twenty_bases(rng):
    x = np.linspace(-1, 1, 150)
    y = np.sin(3 * x) + 0.3 * rng.normal(size=150)
    low, high = interval(
        calibrated(quantile_curve, x, y, num_samples=300, max_tree_depth=6), "curve"
    )
    truth = np.sin(3 * x) + 0.3 * stats.norm.ppf(0.75)
    assert np.mean((low < truth) & (truth < high)) > 0.75
    assert np.median(high - low) < 0.6


def test_a_horseshoe_on_the_couplings_of_binary_items():
    spins, coupling = chain_of_items(4, 500)
    result = calibrated(sparse_couplings, spins, num_samples=300, max_tree_depth=6)
    draws = result.get_samples()["coupling"]
    assert np.all(abs(draws.mean(0) - coupling) < 4 * draws.std(0))
    # One coupling that is estimated from 500 rows has an error of about 0.05.
    np.testing.assert_allclose(draws.std(0)[coupling > 0], 0.05, rtol=0.4)


def test_a_panel_with_a_shock_in_each_period_under_serial(rng):
    y = np.repeat(rng.normal(size=60), 30) + rng.normal(size=1800)
    assert_right_or_flagged(
        regression, np.ones((1800, 1)), y, site="beta", true_sd=0.131, dependence=gb.Serial()
    )


@pytest.mark.parametrize("eta", [1, gb.Sandwich()], ids=repr)
def test_a_dummy_for_one_row_is_quiet(eta):
    rng = np.random.default_rng(2)
    X = np.column_stack([with_intercept(rng.normal(size=200)), np.arange(200) == 0])
    result = calibrated(normal_regression, X, X @ [1, 2, 3] + rng.normal(size=200), eta=eta)
    assert not result.notices
    assert result.get_samples()["beta"][:, 2].std() == pytest.approx(1, rel=0.25)


def test_a_coarsened_fit_is_not_told_that_it_is_wide(rng):
    X = with_intercept(rng.normal(size=300))
    y = X @ [1, 2] + rng.normal(size=300)
    assert not calibrated(normal_regression, X, y, eta=gb.Coarsened(20)).notices


def random_intercepts(labels, x, y):
    a, b = numpyro.sample("beta", dist.Normal(np.zeros(2), 5))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    u = numpyro.sample("u", dist.Normal(np.zeros(40), 1))
    numpyro.sample("y", dist.Bernoulli(logits=a + b * x + tau * u[labels]), obs=y)


def test_random_intercepts_sorted_by_group_are_quiet(rng):
    labels, x = groups_of([15] * 40), rng.normal(size=600)
    y = rng.random(600) < expit(0.5 * x + 2.5 * rng.normal(size=40)[labels])
    assert not calibrated(random_intercepts, labels, x, 1.0 * y, eta=1, num_chains=4).notices


def network(x, y, hidden):
    inner, bias, outer = numpyro.sample("weights", dist.Normal(np.zeros((3, hidden)), 1))
    offset = numpyro.sample("offset", dist.Normal(0, 1))
    prediction = offset + jnp.tanh(x[:, None] * inner + bias) @ outer
    gb.loss_factor("y", gb.losses.Squared(), prediction, obs=y)


def selectors_named(notices):
    pattern = r"gb\.(Sandwich|InformationMatching|Coverage|SafeBayes)\b"
    return list(dict.fromkeys(re.findall(pattern, " ".join(notices))))


def test_the_advice_for_a_neural_network_works(rng):
    x = rng.uniform(-2, 2, 100)
    y = np.sin(2 * x) + rng.normal(size=100)
    refit = partial(calibrated, network, x, y, 12, num_samples=500, max_tree_depth=7)
    # This rate is 100 times that of the noise, so the posterior is far too narrow.
    cures = selectors_named(refit(eta=50).notices)
    assert cures
    for cure in cures:
        result = refit(eta=getattr(gb, cure)())
        assert result.eta < 2
        assert cure not in selectors_named(result.notices)


def test_coverage_is_not_advised_for_many_parameters(rng):
    # One treated cluster provokes a notice on the width.
    labels = groups_of([5] * 400)
    X = np.column_stack([with_intercept(rng.normal(size=(2000, 59))), labels == 0])
    y = rng.normal(size=2000)
    notices = calibrated(regression, X, y, dependence=gb.Clusters(labels)).notices
    assert notices
    assert "Coverage" not in selectors_named(notices)
