import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import genbayes as gb
from genbayes._model.weighting.adjustments import CurvatureAdjustment
from tests.assertions import assert_moments, assert_within_mcse
from tests.models import draws_of, fit, line_data, logistic, regression
from tests.references import RAND_CASES, dependence_of, statsmodels_errors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "kind"),
    [("least squares", "serial"), ("logistic", "clusters"), ("poisson", "independent")],
)
def test_posterior_sds_are_statsmodels_robust_errors(case, kind):
    model, X, y, _ = RAND_CASES[case]
    result = fit(model, X, y, eta=gb.Sandwich(), dependence=dependence_of(kind), num_chains=2)
    np.testing.assert_allclose(result.summary()["sd"], statsmodels_errors(case, kind)[1], rtol=0.1)


def test_the_prior_is_untouched():
    X, y = line_data(0)
    robust = sm.OLS(y, X).fit(cov_type="HC3")
    godambe = np.linalg.inv(robust.cov_params())
    covariance = np.linalg.inv(godambe + np.eye(2) / 0.2**2)
    result = fit(regression, X, y, eta=gb.Sandwich(), model_kwargs={"prior_sd": 0.2})
    mean = covariance @ godambe @ robust.params
    assert_moments(draws_of(result, "beta"), mean, np.diag(covariance) ** 0.5)


def test_engels_median_slope():
    engel = sm.datasets.engel.load_pandas().data
    X, loss = sm.add_constant(engel.income), gb.losses.Pinball(0.5)
    options = {"model_kwargs": {"prior_sd": 1e3}, "num_samples": 20_000}
    result = fit(regression, X, engel.foodexp, loss, eta=gb.Sandwich(), **options)
    # The reference is a standard error, which the posterior then widens as a t interval would.
    error, df = (result.selection[name].values[1] for name in ("std_error", "df"))
    assert error == pytest.approx(0.031, rel=0.1)
    widened = error * stats.t.ppf(0.975, df) / stats.norm.ppf(0.975)
    assert result.summary()["sd"].iloc[1] == pytest.approx(widened, rel=0.05)


@pytest.mark.parametrize("eta", [gb.Sandwich(), gb.InformationMatching(), gb.Coverage()])
@pytest.mark.parametrize("loss", [gb.losses.Squared(), gb.losses.Pinball(0.8)])
def test_units_change_no_interval(loss, eta):
    X, y = line_data(0)

    def interval(covariate=1.0, response=1.0, weight=1.0):
        unit = response / np.array([1, covariate])
        options = {"loss": loss, "weight": weight, "prior_sd": 100 * unit}
        result = fit(regression, X * [1, covariate], response * y, eta=eta, model_kwargs=options)
        draws, ends = draws_of(result, "beta") / unit, (0.025, 0.975)
        errors = [array_stats.mcse(draws, 0, 1, method="quantile", prob=end) for end in ends]
        return np.quantile(draws, ends, axis=(0, 1)), errors

    base, base_error = interval()
    for change in ({"covariate": 1e4}, {"response": 1e-5}, {"weight": 1e6}, {"weight": 1e-6}):
        ends, error = interval(**change)
        assert_within_mcse(ends, base, np.hypot(error, base_error))


def hierarchy(group, x, y, centred, noise=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    with numpyro.plate("groups", 30):
        if centred:
            effect = numpyro.sample("effect", dist.Normal(mean, spread))
        else:
            effect = mean + spread * numpyro.sample("raw", dist.Normal())
    sd = numpyro.sample("noise", dist.HalfNormal(2)) if noise is None else np.full(len(y), noise)
    numpyro.sample("y", dist.Normal(effect[group] + slope * x, sd), obs=y)


def grouped_data():
    rng, group = np.random.default_rng(0), np.arange(300) % 30
    x = rng.normal(size=300)
    return group, x, rng.normal(size=30)[group] + x + rng.normal(size=300)


@pytest.mark.parametrize("centred", [True, False])
def test_a_right_hierarchy_keeps_its_widths(centred):
    bayes, sandwich = (fit(hierarchy, *grouped_data(), centred, eta=e) for e in (1, gb.Sandwich()))
    assert np.mean(sandwich.summary()["sd"] / bayes.summary()["sd"]) == pytest.approx(1, abs=0.1)
    assert not any("spread, so" in notice for notice in bayes.notices + sandwich.notices)


@given(st.permutations([True] * 2 + [False] * 3))
def test_an_adjustment_of_a_few_coordinates_is_the_full_one(block):
    rng, full = np.random.default_rng(0), np.eye(5)
    full[np.ix_(block, block)] = matrix = rng.normal(size=(2, 2))
    centre, z = rng.normal(size=(2, 5))
    adjustment = CurvatureAdjustment(centre, matrix, (np.eye(5)[block].T, np.eye(5)[block]))
    np.testing.assert_allclose(adjustment(z), centre + full @ (z - centre))
    np.testing.assert_allclose(adjustment.pull_back(z), z @ full)


def test_a_hierarchy_with_the_wrong_noise_is_mended():
    bayes = fit(hierarchy, *grouped_data(), True, 1.0, eta=1)
    sandwich = fit(hierarchy, *grouped_data(), True, 1 / 3, eta=gb.Sandwich())
    assert np.mean(sandwich.summary()["sd"] / bayes.summary()["sd"]) == pytest.approx(1, abs=0.1)


def test_pairs_give_the_jackknife_error_of_a_u_statistic():
    x = np.random.default_rng(0).normal(size=60)
    first, second = np.triu_indices(60, 1)
    gaps = (x[first] + x[second] > 0) * 1.0
    jackknife = [gaps[(first != i) & (second != i)].mean() for i in range(60)]
    pairs = gb.Pairs(first, second)
    result = fit(regression, np.ones((len(gaps), 1)), gaps, eta=gb.Sandwich(), dependence=pairs)
    assert result.summary()["sd"].item() == pytest.approx(np.std(jackknife) * 59**0.5, rel=0.1)
    undeclared = fit(regression, np.ones((len(gaps), 1)), gaps, eta=gb.Sandwich())
    assert any("Neighbouring" in notice for notice in undeclared.notices)
    assert result.notices == []


def test_the_way_out_of_each_refusal_works():
    X, y = line_data(0)
    one = gb.Clusters(np.zeros(200))
    with pytest.raises(ValueError, match="fix eta"):
        fit(regression, X, y, eta=gb.Sandwich(), dependence=one)
    assert fit(regression, X, y, eta=1, dependence=one).eta == 1
    with pytest.raises(ValueError, match=r"separation.*SafeBayes\(grid="):
        fit(logistic, X, X[:, 1] > 0, eta=gb.Sandwich())
    assert fit(logistic, X, X[:, 1] > 0, eta=gb.SafeBayes([1, 0.1])).eta == 1


@pytest.mark.parametrize("treated", [25, 6])
def test_a_rare_level_gets_the_t_interval_of_its_own_rows(treated):
    X = np.column_stack([np.ones(200), np.arange(200) % 33 < treated / 6])
    y = np.random.default_rng(0).normal(size=200) * (1 + 3 * X[:, 1])
    result, own = fit(regression, X, y, eta=gb.Sandwich()), y[X[:, 1] > 0]
    widening = stats.t.ppf(0.975, len(own) - 1) / stats.norm.ppf(0.975)
    assert_moments(draws_of(result, "beta").sum(-1), own.mean(), widening * stats.sem(own))
    assert result.notices == []


def test_a_loss_that_can_interpolate_has_no_calibration_but_a_grid_that_follows_its_units():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(8, 20)), rng.normal(size=8)
    tops = []
    for unit in (0.01, 100):
        options = {"model_kwargs": {"prior_sd": unit}}
        with pytest.raises(ValueError, match="more parameters than rows"):
            fit(regression, X, unit * y, eta=gb.Sandwich(), **options)
        chosen = fit(regression, X, unit * y, eta=gb.SafeBayes(), **options)
        tops.append(unit**2 * chosen.selection.eta.max())
    # The grid spans a factor of 128, and the units one of 10⁸.
    assert 1 / 4 < tops[0] / tops[1] < 4


def test_only_one_of_two_modes_is_described_and_that_is_said():
    def model(y):
        gb.loss_factor(
            "y", gb.losses.Squared(), numpyro.sample("root", dist.Normal(0, 9)) ** 2, obs=y
        )

    result = fit(
        model, 2 + np.random.default_rng(0).normal(size=200), eta=gb.Sandwich(), num_chains=8
    )
    assert abs(result.summary().loc["root", "mean"]) == pytest.approx(2**0.5, abs=0.1)
    (notice,) = result.notices
    assert "several modes" in notice
