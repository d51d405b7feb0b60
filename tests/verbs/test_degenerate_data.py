"""Data that leave the loss without a proper minimum: a right answer, or a named cause."""

from functools import partial

import numpy as np
import pytest
from scipy.special import log_expit, softmax

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import coefficients, draws_of, fit, line_data, logistic, regression

pytestmark = pytest.mark.slow

X, Y = line_data(0, 40)
WIDE = np.random.default_rng(0).normal(size=(5, 8))
CONSTANT = np.column_stack([X, np.full(40, 3.0)])
CALIBRATING = {
    "estimate": gb.estimate,
    **{repr(eta): partial(fit, eta=eta) for eta in (gb.Sandwich(), gb.Coverage())},
    "InformationMatching": partial(fit, eta=gb.InformationMatching()),
}


def concave(X, y):
    gb.loss_factor("y", lambda act, obs: -((act - obs) ** 2), X @ coefficients(X), obs=y)


@pytest.mark.parametrize("X", [X[:1], WIDE, CONSTANT], ids=["one row", "wide", "constant column"])
def test_the_prior_still_gives_the_exact_posterior(X):
    y = Y[: len(X)]
    covariance = np.linalg.inv(X.T @ X + np.eye(X.shape[1]) / 100**2)
    result = fit(regression, X, y, eta=0.5)
    assert_moments(draws_of(result, "beta"), covariance @ X.T @ y, np.diag(covariance) ** 0.5)
    assert np.isfinite(gb.loo(result).loss)


def test_a_constant_column_leaves_the_slope_calibrated():
    plain = gb.estimate(regression, X, Y).std_errors["beta"][1]
    result = fit(regression, CONSTANT, Y, eta=gb.Sandwich())
    assert result.get_samples()["beta"][:, 1].std() == pytest.approx(plain, rel=0.15)


def test_perfect_separation_gives_the_posterior_of_a_grid_and_a_finite_loo():
    labels, grid = X[:, 1] > 0, np.stack(np.mgrid[-60:60:0.25, 0:600:1], -1).reshape(-1, 2)
    log_likelihood = log_expit((2 * labels - 1) * (grid @ X.T)).sum(1)
    weights = softmax(log_likelihood - np.sum(grid**2, 1) / (2 * 100**2))
    mean = weights @ grid
    result = fit(logistic, X, labels, eta=1)
    assert_moments(draws_of(result, "beta"), mean, np.sqrt(weights @ (grid - mean) ** 2))
    assert np.isfinite(gb.loo(result).pointwise).all()


@pytest.mark.parametrize("calibrate", CALIBRATING.values(), ids=CALIBRATING)
@pytest.mark.parametrize(
    ("model", "X", "y", "cause"),
    [
        (regression, X[:0], Y[:0], "no rows"),
        (regression, X[:1], Y[:1], "one row cannot"),
        (regression, WIDE, Y[:5], "more (parameters )?than (the )?rows"),
        (logistic, X, X[:, 1] > 0, "separation"),
        (concave, X, Y, "unbounded below"),
    ],
)
def test_calibration_names_the_cause(calibrate, model, X, y, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(model, X, y)


def test_a_loss_that_is_unbounded_below_is_refused(verb):
    with pytest.raises(ValueError, match=r"without bound|unbounded below"):
        verb(concave, X, Y)


def test_it_is_refused_where_there_are_too_many_parameters_to_seek_a_mode():
    X = np.random.default_rng(0).normal(size=(40, 201))
    with pytest.raises(ValueError, match="improper"):
        fit(concave, X, Y, eta=1, num_chains=2, num_warmup=100, num_samples=100, max_tree_depth=6)
