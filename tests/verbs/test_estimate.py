import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from scipy.optimize import linprog

import genbayes as gb
from tests.assertions import assert_within_mcse
from tests.models import line_data, logistic, regression
from tests.references import RAND_CASES, dependence_of, statsmodels_errors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["independent", "clusters", "serial"])
@pytest.mark.parametrize("case", RAND_CASES)
def test_standard_errors_are_statsmodels_on_the_rand_data(case, kind):
    model, X, y, _ = RAND_CASES[case]
    params, errors = statsmodels_errors(case, kind)
    found = gb.estimate(model, X, y, dependence=dependence_of(kind), correction="stata")
    np.testing.assert_allclose(found.params["beta"], params, rtol=1e-5)
    np.testing.assert_allclose(found.std_errors["beta"], errors, rtol=1e-4)
    np.testing.assert_allclose(np.diag(np.linalg.inv(found.godambe)), errors**2, rtol=1e-3)


def test_grunfeld_matches_statas_clustered_errors():
    panel = sm.datasets.grunfeld.load_pandas().data.query("firm != 'American Steel'")
    X = sm.add_constant(panel[["value", "capital"]])
    found = gb.estimate(
        regression, X, panel.invest, dependence=gb.Clusters(panel.firm), correction="stata"
    )
    np.testing.assert_allclose(found.params["beta"][1:], [0.115562, 0.230678], atol=1e-6)
    np.testing.assert_allclose(found.std_errors["beta"][1:], [0.0158943, 0.0849671], atol=1e-7)


@pytest.mark.parametrize(
    ("level", "exact"), [(0.5, [81.48233, 0.5601805]), (0.75, [62.39648, 0.6440143])]
)
def test_engel_quantile_regression(level, exact):
    engel = sm.datasets.engel.load_pandas().data
    found = gb.estimate(
        regression, sm.add_constant(engel.income), engel.foodexp, gb.losses.Pinball(level)
    )
    np.testing.assert_allclose(found.params["beta"], exact, rtol=1e-5)


def test_a_kinked_minimum_in_many_dimensions_is_the_linear_programs():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 12)), rng.standard_t(2, 300)
    exact = -linprog(-y, A_eq=X.T, b_eq=np.zeros(12), bounds=(-1, 1)).eqlin.marginals
    found = gb.estimate(regression, X, y, gb.losses.Absolute())
    np.testing.assert_allclose(found.params["beta"], exact, atol=1e-5)


def test_constrained_parameters_get_errors_on_their_own_scale():
    def model(y):
        shares = numpyro.sample("shares", dist.Dirichlet(np.full(3, 50.0)))
        numpyro.sample("y", dist.Categorical(shares), obs=y)

    counts = np.array([10, 30, 60])
    found, shares = gb.estimate(model, [0, 1, 2], counts=counts, correction="stata"), counts / 100
    np.testing.assert_allclose(found.params["shares"], shares, rtol=1e-6)
    np.testing.assert_allclose(
        found.std_errors["shares"], np.sqrt(shares * (1 - shares) / 98), rtol=1e-5
    )


def test_counts_are_repeated_rows_but_weights_are_not():
    X, y = line_data(0)
    counts = np.random.default_rng(0).integers(0, 4, len(y)) * 100
    repeated = sm.OLS(np.repeat(y, counts), np.repeat(X, counts, 0)).fit(cov_type="HC3")
    counted = gb.estimate(regression, X, y, counts=counts)
    weighted = gb.estimate(regression, X, y, model_kwargs={"weight": counts})
    np.testing.assert_allclose(counted.std_errors["beta"], repeated.bse, rtol=1e-6)
    np.testing.assert_allclose(weighted.params["beta"], repeated.params, rtol=1e-6)
    assert np.all(weighted.std_errors["beta"] > 10 * repeated.bse)


X, Y = line_data(0)
RARE = np.column_stack([X[:, 0], X[:, 1] > 0.5])


@pytest.mark.parametrize(
    ("model", "args", "dependence", "message"),
    [
        (regression, (np.ones((200, 2)), Y), None, r"do not identify \['beta'\].*Sandwich"),
        (regression, (X[:1], Y[:1]), None, "one row cannot"),
        (regression, (X, X @ [1, 2]), None, "exactly"),
        (regression, (X, Y, lambda act, obs: act * obs), None, "unbounded below"),
        (regression, (X, Y), gb.Clusters(np.zeros(200)), r"one cluster cannot.*fix eta"),
        (regression, (np.eye(5), Y[:5]), None, r"exactly.*fix eta"),
        (logistic, (X, X[:, 1] > 0), None, r"infinity.*fix eta"),
        (
            logistic,
            (RARE, (RARE[:, 1] > 0) | (np.arange(200) % 2 == 0)),
            None,
            r"infinity.*fix eta",
        ),
    ],
)
def test_no_estimate_gives_the_cause_and_a_way_out(model, args, dependence, message):
    with pytest.raises(ValueError, match=message):
        gb.estimate(model, *args, dependence=dependence)


def test_an_estimate_on_a_boundary_names_its_site():
    def model(y):
        extra = numpyro.sample("extra", dist.Exponential())
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 9 + extra), obs=y)

    with pytest.raises(ValueError, match=r"'extra'.*boundary"):
        gb.estimate(model, Y)


def test_a_row_of_many_observations_is_corrected_like_a_cluster():
    def model(y):
        means = numpyro.sample("means", dist.Normal().expand([20]))
        numpyro.sample("y", dist.Normal(means).to_event(1), obs=y)

    y = np.random.default_rng(0).normal(size=(30, 20))
    exact = y.std(0, ddof=1) / np.sqrt(30) * np.sqrt(599 / 580)
    np.testing.assert_allclose(
        gb.estimate(model, y, correction="stata").std_errors["means"], exact, rtol=1e-6
    )


def test_a_rounded_response_gets_the_error_of_an_unrounded_one():
    def error(seed):
        y = np.round(np.random.default_rng(seed).normal(40.3, 5, 300))
        found = gb.estimate(regression, np.ones((300, 1)), y, gb.losses.Pinball(0.5))
        return found.std_errors["beta"].item()

    logs = np.log([error(seed) for seed in range(12)])
    assert_within_mcse(logs.mean(), np.log(5 * np.sqrt(np.pi / 600)), logs.std(ddof=1) / 12**0.5)
    assert logs.std() < 0.25
    with pytest.raises(ValueError, match="70% of the rows are tied"):
        gb.estimate(regression, np.ones((300, 1)), np.arange(300) < 90, gb.losses.Pinball(0.5))
