import numpy as np
import pytest
import statsmodels.api as sm
from scipy.stats import norm

import genbayes as gb
from genbayes._rates import bootstrap
from tests.assertions import assert_within_mcse
from tests.models import fit, line_data, regression

pytestmark = pytest.mark.slow


def test_information_matching_has_its_two_closed_forms():
    X, y = line_data(0)
    sensitivity = 2 * X.T @ X
    covariance = sm.OLS(y, X).fit(cov_type="HC3").cov_params()
    result = fit(regression, X, y, eta=gb.InformationMatching())
    assert result.eta == pytest.approx(2 / np.trace(sensitivity @ covariance))
    np.testing.assert_allclose(result.selection["sensitivity"], sensitivity)
    trace = np.trace(np.linalg.inv(covariance)) / np.trace(sensitivity)
    assert fit(regression, X, y, eta=gb.InformationMatching("trace")).eta == pytest.approx(trace)


@pytest.mark.parametrize("selector", [gb.InformationMatching(), gb.Coverage()])
def test_the_rate_for_a_median_tends_to_the_known_value(selector):
    def rate(seed):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(2000), rng.normal(size=2000)])
        options = {"eta": selector, "rng_key": seed, "num_samples": 1, "num_warmup": 0}
        return fit(regression, X, rng.normal(0, 2, 2000), gb.losses.Pinball(0.5), **options).eta

    logs = np.log([rate(seed) for seed in range(8)])
    assert_within_mcse(logs.mean(), np.log(0.798), logs.std(ddof=1) / 8**0.5)


def exact_bootstrap_rate(y, level):
    """A mean's resampled posteriors are normal, so the rate follows from one quantile."""
    means = np.random.default_rng(0).choice(y, (100_000, len(y))).mean(1)
    reach = np.quantile(abs(means - y.mean()), level)
    return (norm.ppf((1 + level) / 2) / reach) ** 2 / (2 * len(y))


@pytest.mark.parametrize("own_chains", [False, True])
def test_coverage_finds_the_exact_bootstrap_rate(own_chains, monkeypatch):
    if own_chains:
        monkeypatch.setattr(bootstrap, "_POOL_DRAWS", 40)
        monkeypatch.setattr(bootstrap, "_MAX_SHIFT_ERROR", 0)
    y = np.random.default_rng(0).exponential(size=200)
    result = fit(regression, np.ones((200, 1)), y, eta=gb.Coverage(level=0.8))
    # With 200 replicates, the log of the squared 80% point has a standard error of 0.126.
    assert_within_mcse(np.log(result.eta), np.log(exact_bootstrap_rate(y, 0.8)), 0.126)
    assert result.selection["coverage"].sel(eta=result.eta) >= 0.8


def test_coverage_resamples_clusters_whole():
    X, y = line_data(0, 50)
    single = fit(regression, X, y, eta=gb.Coverage())
    copies = gb.Clusters(np.repeat(np.arange(50), 4))
    fourfold = fit(
        regression, np.repeat(X, 4, 0), np.repeat(y, 4), eta=gb.Coverage(), dependence=copies
    )
    assert_within_mcse(np.log(single.eta / fourfold.eta), np.log(4), 0.14)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gb.Coverage(95),
        lambda: gb.Coverage(replicates=5),
        lambda: gb.Coarsened(0),
        lambda: gb.InformationMatching("other"),
    ],
)
def test_a_bad_option_is_refused(make):
    with pytest.raises(ValueError, match="must"):
        make()


def test_newton_steps_give_the_coverage_of_each_replicates_own_posterior(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(5000), rng.normal(size=5000)]
    y = X.sum(1) + rng.standard_t(5, 5000) * abs(X[:, 1])
    shifted = fit(regression, X, y, gb.losses.Huber(1.0), eta=gb.Coverage())
    monkeypatch.setattr(bootstrap, "_MAX_SHIFT_ERROR", 0)
    exact = fit(regression, X, y, gb.losses.Huber(1.0), eta=gb.Coverage())
    assert exact.selection.shift_error == 0 < shifted.selection.shift_error
    # Both have the same replicates. The search ends within 5%, and each pool adds about as much.
    assert shifted.eta == pytest.approx(exact.eta, rel=0.2)
