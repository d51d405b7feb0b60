"""A minimum, its errors and its posterior follow the data through any units and offsets."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from numpyro.distributions import constraints
from scipy.optimize import linprog

import genbayes as gb
from genbayes._sampling.search.convergence import proved_minimum
from tests.assertions import assert_moments
from tests.models import draws_of, fit, regression

pytestmark = pytest.mark.slow

ROWS = 300
SQUARED, MEDIAN = gb.losses.Squared(), gb.losses.Pinball(0.5)
VAGUE = {"prior_sd": 1e40}


def with_intercept(x):
    return np.column_stack([np.ones(ROWS), x])


def exact_minimum(loss, X, y):
    if loss is SQUARED:
        return np.linalg.lstsq(X, y)[0]
    return -linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=(-1, 1)).eqlin.marginals


class Recoded:
    """A regression whose two covariates and response are each multiplied and then shifted."""

    def __init__(self, seed, units, offsets):
        rng, units, offsets = np.random.default_rng(seed), np.array(units), np.array(offsets)
        x = rng.normal(size=(ROWS, 2))
        columns = np.column_stack([x, 1 + x @ [0.5, -1] + rng.normal(size=ROWS)]) * units + offsets
        self.data = with_intercept(columns[:, :2]), columns[:, 2]
        # The plain data are what is left after rounding, so that both fits have the same rows.
        plain = (columns - offsets) / units
        self.plain = with_intercept(plain[:, :2]), plain[:, 2]
        self.units, self.offsets = units, offsets

    def recode(self, beta):
        """The coefficients for the recoded data, less the response's offset."""
        slopes = beta[..., 1:] / self.units[:2]
        intercept = beta[..., :1] - slopes @ self.offsets[:2, None]
        return self.units[2] * np.concatenate([intercept, slopes], axis=-1)

    def less_offset(self, beta):
        return beta - [self.offsets[2], 0, 0]

    def errors(self, covariance):
        return np.linalg.norm(self.recode(np.linalg.cholesky(covariance).T), axis=0)


def assert_estimate_follows(case, loss):
    found = gb.estimate(regression, *case.data, loss)
    if loss is SQUARED:
        covariance = sm.OLS(*case.plain[::-1]).fit(cov_type="HC3").cov_params()
    else:
        covariance = np.linalg.inv(gb.estimate(regression, *case.plain, loss).godambe)
    errors, exact = case.errors(covariance), case.recode(exact_minimum(loss, *case.plain))
    # Rounding blurs the loss by this many nats. Only a smooth one has slopes that see through that.
    blur = np.finfo(float).eps * np.sqrt(ROWS) * abs(case.offsets / case.units).sum()
    tolerance = 1e-3 + (blur if loss is SQUARED else 2 * np.sqrt(blur))
    assert np.all(abs(case.less_offset(found.params["beta"]) - exact) < tolerance * errors)
    # The curvature of a kinked loss is measured on a cloud, which turns with the coordinates.
    np.testing.assert_allclose(found.std_errors["beta"], errors, 0.01 if loss is SQUARED else 0.15)


AWKWARD = {
    "timestamps": ([9, 1, 1], [1.7e9, 0, 0]),
    "response near 1e12": ([1, 1, 1], [0, 0, 1e12]),
    "covariate near 1e14": ([1e14, 1, 1], [1e14, 0, 0]),
    "tiny and huge": ([1e-12, 1e15, 1e-12], [0, 0, 0]),
}


@pytest.mark.parametrize("loss", [SQUARED, MEDIAN], ids=repr)
@pytest.mark.parametrize("case", AWKWARD)
def test_the_estimate_in_awkward_units(case, loss):
    for seed in range(4):
        assert_estimate_follows(Recoded(seed, *AWKWARD[case]), loss)


@pytest.mark.parametrize("loss", [SQUARED, MEDIAN], ids=repr)
def test_the_estimate_follows_any_shift_and_scale_that_floats_can_hold(loss):
    rng = np.random.default_rng(0)
    for seed in range(20):
        units = 10 ** rng.uniform(-12, 15, 3)
        ratios = 10 ** rng.uniform(-3, 15, 3) * rng.choice([-1, 0, 1], 3)
        offsets = np.clip(units * ratios, -1e15, 1e15)
        try:
            assert_estimate_follows(Recoded(seed, units, offsets), loss)
        except ValueError as error:
            # Only data that keep fewer than five digits of their spread may be refused.
            if abs(offsets / units).max() < 1e11 or "centre" not in str(error).lower():
                raise


@pytest.mark.parametrize("case", AWKWARD)
def test_the_posterior_at_a_fixed_rate(case):
    case = Recoded(0, *AWKWARD[case])
    X, y = case.plain
    result = fit(regression, *case.data, eta=0.5 / case.units[2] ** 2, model_kwargs=VAGUE)
    exact = case.recode(exact_minimum(SQUARED, X, y)), case.errors(np.linalg.inv(X.T @ X))
    assert_whitened_moments(case.less_offset(draws_of(result, "beta")), *exact)
    assert result.summary()["r_hat"].max() < 1.01


@pytest.mark.parametrize("case", AWKWARD)
def test_the_calibrated_posterior(case):
    case = Recoded(0, *AWKWARD[case])
    result = fit(regression, *case.data, eta=gb.Sandwich(), model_kwargs=VAGUE)
    plain = sm.OLS(*case.plain[::-1]).fit(cov_type="HC3")
    exact = case.recode(plain.params), case.errors(plain.cov_params())
    assert_whitened_moments(case.less_offset(draws_of(result, "beta")), *exact)
    assert not result.notices


def assert_whitened_moments(draws, mean, sd):
    assert_moments((draws - mean) / sd, 0, 1)


@pytest.mark.parametrize("offsets", [[0, 0, 1e15], [1e14, 0, 0]])
def test_what_floats_cannot_hold_is_refused_and_centring_mends_it(offsets):
    case = Recoded(0, [1, 1, 1], offsets)
    with pytest.raises(ValueError, match=r"(?i)centre"):
        gb.estimate(regression, *case.data)
    with pytest.raises(ValueError, match=r"(?i)centre"):
        fit(regression, *case.data, eta=1, model_kwargs=VAGUE)
    assert np.all(gb.estimate(regression, *case.plain).std_errors["beta"] < 0.1)


def test_a_rate_too_high_for_the_units_of_the_loss_is_refused():
    with pytest.raises(ValueError, match=r"rounding.*lower eta"):
        fit(regression, *Recoded(0, [1, 1, 1e10], [0, 0, 0]).data, eta=1, model_kwargs=VAGUE)


def test_one_vast_outlier_does_not_make_the_other_rows_look_tied():
    X, y = Recoded(0, [1, 1, 1], [0, 0, 0]).data
    near, far = (gb.estimate(regression, X, np.r_[top, y[1:]], MEDIAN) for top in (1e2, 1e12))
    assert np.all(abs(far.params["beta"] - near.params["beta"]) < 0.1 * near.std_errors["beta"])
    np.testing.assert_allclose(far.std_errors["beta"], near.std_errors["beta"], rtol=0.15)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e15, 0), (1, 1e9)])
def test_a_score_with_an_unknown_scale(unit, offset):
    def model(y):
        mean = numpyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        scale = numpyro.sample("scale", dist.ImproperUniform(constraints.positive, (), ()))
        gb.score_factor("y", gb.rules.Hyvarinen(), dist.Normal(mean, scale), obs=y)

    y = offset + unit * np.random.default_rng(0).normal(size=ROWS)
    found = gb.estimate(model, y)
    assert abs(found.params["mean"] - y.mean()) < 1e-4 * unit
    np.testing.assert_allclose(found.params["scale"], y.std(), rtol=1e-4)


def test_the_proof_holds_on_a_kink_and_fails_on_a_slope():
    def cone(z):
        return np.sum(abs(z)), np.where(z < 0, -1.0, 2.0)

    assert np.all(abs(proved_minimum(cone, np.zeros(5), np.eye(5))) < 0.05)
    assert proved_minimum(cone, np.full(5, 100.0), np.eye(5)) is None


def test_a_loss_that_turns_nan_is_named_and_not_blamed_on_separation():
    def model(y):
        a = numpyro.sample("a", dist.Normal(0, 10))
        gb.loss_factor("y", lambda a, y: (y - a) ** 2 + 0 * jnp.log(3 - a), a, obs=y)

    y = np.random.default_rng(0).normal(5, 1, ROWS)
    with pytest.raises(ValueError, match=r"loss at \['y'\] is NaN or infinite.*a = 3") as caught:
        gb.estimate(model, y)
    assert "separation" not in str(caught.value)
    assert any("NaN or infinite" in n for n in fit(model, y, eta=1, num_samples=200).notices)
