"""Jackknife errors and their degrees of freedom, against other programs and direct formulas."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import genbayes as gb
from benchmarks import designs
from benchmarks.designs import groups_of, with_intercept
from tests.intervals import assert_same_intervals, calibrated, interval, one_way
from tests.models import line_data, regression
from tests.references import RAND_CASES

pytestmark = pytest.mark.slow

# The power of (I − leverage) that each correction divides a unit's residuals by.
POWERS = {"unbiased": 0.5, "jackknife": 1}
# Passage times of light, measured by Newcomb in 1882, as given by Stigler (1977), "Do robust
# estimators work with real data?". They are nanoseconds above 24,800.
NEWCOMB = np.concatenate(
    [
        [28, -44, 29, 30, 24, 28, 37, 32, 36, 27, 26, 28, 29, 26, 27, 22, 23, 20, 25, 25, 36, 23],
        [31, 32, 24, 27, 33, 16, 24, 29, 36, 21, 28, 26, 27, 27, 32, 25, 28, 24, 40, 21, 31, 32],
        [28, 26, 30, 27, 26, 24, 32, 29, 34, -2, 25, 19, 36, 29, 30, 22, 28, 33, 39, 25, 16, 23],
    ]
)


@pytest.mark.parametrize(
    ("correction", "error", "df"),
    [("stata", 0.150056, None), ("unbiased", 0.161827, 4.66148), ("jackknife", 0.183784, 4.29026)],
)
def test_grunfeld_matches_clubsandwich(correction, error, df):
    panel = sm.datasets.grunfeld.load_pandas().data
    X, y = with_intercept(np.log(panel.value)), np.log(panel.invest)
    found = gb.estimate(regression, X, y, dependence=gb.Clusters(panel.firm), correction=correction)
    assert found.params["beta"][1] == pytest.approx(0.995890, rel=1e-5)
    assert found.std_errors["beta"][1] == pytest.approx(error, rel=1e-5)
    assert df is None or found.df["beta"][1] == pytest.approx(df, rel=1e-5)


@pytest.mark.parametrize("data", ["small", "RAND"])
@pytest.mark.parametrize(
    ("options", "cov_type"),
    [
        ({"correction": "none"}, "HC0"),
        ({"correction": "stata"}, "HC1"),
        ({"correction": "unbiased"}, "HC2"),
        ({"correction": "jackknife"}, "HC3"),
        ({}, "HC3"),
    ],
)
def test_independent_rows_match_statsmodels(data, options, cov_type):
    X, y = line_data(0, 30) if data == "small" else RAND_CASES["least squares"][1:3]
    exact = sm.OLS(y, X).fit(cov_type=cov_type).bse
    found = gb.estimate(regression, X, y, **options)
    np.testing.assert_allclose(found.std_errors["beta"], exact, rtol=1e-5)


def bell_mccaffrey(X, labels, power):
    """Each coefficient's degrees of freedom, and the bias of its variance, by n × n matrices."""
    rows = np.linalg.pinv(X)
    residual_maker = np.eye(len(X)) - X @ rows
    values, vectors = np.linalg.eigh(residual_maker * (labels[:, None] == labels))
    adjusted = rows @ (vectors * values**-power) @ vectors.T
    for row, weights in zip(rows, adjusted, strict=True):
        columns = residual_maker @ (weights[:, None] * np.eye(labels.max() + 1)[labels])
        # Under independent normal noise, the variance estimate is this quadratic form.
        form = columns @ columns.T
        yield np.trace(form) ** 2 / np.sum(form**2), np.trace(form) / (row @ row)


@pytest.mark.parametrize("correction", POWERS)
@pytest.mark.parametrize("sizes", [[1] * 30, [12, 6, 4, 3, 2, 2, 1]], ids=["rows", "clusters"])
def test_degrees_of_freedom_are_bell_and_mccaffreys(sizes, correction):
    (X, y), labels = line_data(0, 30), groups_of(sizes)
    clusters = gb.Clusters(labels) if max(sizes) > 1 else None
    df, bias = np.transpose(list(bell_mccaffrey(X, labels, POWERS[correction])))
    found = gb.estimate(regression, X, y, dependence=clusters, correction=correction)
    table = found.summary()
    np.testing.assert_allclose(found.df["beta"], df, rtol=1e-5)
    np.testing.assert_allclose(table["df"], df, rtol=1e-5)
    half_length = stats.t.ppf(0.975, df) * table["std_error"] / np.sqrt(bias)
    np.testing.assert_allclose(table["97.5%"] - table["estimate"], half_length, rtol=1e-4)
    np.testing.assert_allclose(table["estimate"] - table["2.5%"], half_length, rtol=1e-4)


@pytest.mark.parametrize("correction", ["jackknife", "unbiased", "stata", "none"])
def test_counts_are_repeated_rows(correction):
    X, y = line_data(0, 15)
    counts = np.tile([0, 1, 2, 3, 4], 3)
    counted = gb.estimate(regression, X, y, counts=counts, correction=correction)
    repeated = gb.estimate(regression, X.repeat(counts, 0), y.repeat(counts), correction=correction)
    np.testing.assert_allclose(counted.summary(), repeated.summary(), rtol=1e-5)


def test_an_outlier_is_refitted_because_a_newton_step_would_be_wild():
    # The refits give 1.33 for the error of the mean, and Newton steps would give 3.39.
    assert gb.estimate(designs.normal, NEWCOMB).std_errors["mu"] == pytest.approx(1.33, abs=0.01)


@pytest.mark.parametrize(
    ("sizes", "rows_per_cluster"),
    [([3, 8, 49], 1), ([4, 4, 4], 1), ([20, 380], 10)],
    ids=["unbalanced", "balanced", "two treated clusters"],
)
def test_a_linear_recoding_changes_no_interval(sizes, rows_per_cluster):
    rng, levels = np.random.default_rng(0), groups_of(sizes)
    labels = np.arange(len(levels)) // rows_per_cluster
    y = levels + (1 + levels) * designs.shared_noise(rng, labels)
    clusters = gb.Clusters(labels) if rows_per_cluster > 1 else None
    plain, recoded = (
        calibrated(one_way, levels, y, coding, dependence=clusters, num_samples=2000)
        for coding in (np.eye(len(sizes)), rng.normal(size=(len(sizes), len(sizes))))
    )
    assert_same_intervals(plain, recoded, "derived")


def test_a_higher_level_widens_more_when_clusters_are_few():
    args, _, clusters = designs.few_clusters(np.random.default_rng(0), [5] * 6)
    df = gb.estimate(regression, *args, dependence=clusters).df["beta"][1]
    usual, strict = (
        calibrated(regression, *args, eta=eta, dependence=clusters, num_samples=4000)
        for eta in (gb.Sandwich(), gb.Sandwich(level=0.99))
    )
    ratio = np.ptp(interval(strict, "beta")[:, 1]) / np.ptp(interval(usual, "beta")[:, 1])
    stretch = stats.t.ppf([0.975, 0.995], df) / stats.norm.ppf([0.975, 0.995])
    assert ratio > 1.05
    assert ratio == pytest.approx(stretch[1] / stretch[0], rel=0.15)


@pytest.mark.parametrize("level", [0, 1, 95, -0.5, np.nan])
def test_a_level_outside_zero_and_one_is_refused(level):
    with pytest.raises(ValueError, match="level"):
        gb.Sandwich(level=level)


def test_an_unknown_correction_lists_the_choices():
    with pytest.raises(ValueError, match="jackknife"):
        gb.estimate(regression, *line_data(0, 30), correction="HC3")
