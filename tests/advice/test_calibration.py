"""The advice of the selectors and of the estimate, followed on the same input."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.signal import lfilter

import genbayes as gb
from tests.advice.following import assert_cured, brief, cases, says
from tests.models import regression

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=40)
ONES = np.ones((40, 1))
SQUARED, MEDIAN = gb.losses.Squared(), gb.losses.Pinball(0.5)
WAY_OUT = {"eta": 1}, {"eta": gb.SafeBayes([1, 0.25], shuffles=0)}
calibrated = partial(brief, eta=gb.Sandwich())


def mean_of(y, loss=SQUARED, X=ONES, prior_sd=100.0, **options):
    return calibrated(regression, X, y, loss, 1.0, prior_sd, **options)


def one_vector(has_rows=False, **options):
    def model():
        q = dist.Normal(numpyro.sample("theta", dist.Normal()))
        numpyro.sample("y", q if has_rows else q.expand([40]).to_event(1), obs=Y)

    return calibrated(model, **options)


def undefined(prior=dist.Normal(0, 10), floor=-np.inf, verb=gb.estimate):  # noqa: B008
    def model():
        def loss(act, y):
            return (y - act) ** 2 + 0 * jnp.log(jnp.maximum(3 - act, floor))

        gb.loss_factor("y", loss, numpyro.sample("theta", prior), obs=Y + 5)

    return verb(model)


def collinear(X, verb=gb.estimate):
    return verb(regression, X, Y)


REFUSALS = {
    "ties": (
        partial(mean_of, y=1.0 * (np.arange(40) < 12), loss=MEDIAN),
        "tied on a kink.*smooth loss or a discrete likelihood.*fix eta.*SafeBayes",
        {"loss": SQUARED},
        *WAY_OUT,
    ),
    "the last digits": (
        partial(mean_of, y=1e15 + Y, prior_sd=1e20),
        "standard error.*rounding.*Centre",
        {"y": (1e15 + Y) - 1e15},
    ),
    "an exact fit": (partial(mean_of, y=np.full(40, 2.0)), "exactly.*fix eta", *WAY_OUT),
    "one unit": (one_vector, "plate of rows; or fix eta", {"has_rows": True}, {"eta": 1}),
    "no rate": (
        partial(mean_of, Y[:2], X=Y[2:10].reshape(2, 4), prior_sd=1.0),
        "No learning rate matches.*fix eta.*SafeBayes",
        *WAY_OUT,
    ),
    "a redundant column": (
        partial(collinear, X=np.ones((40, 2))),
        "Remove what is redundant, or use gb.fit",
        {"X": ONES},
        {"verb": calibrated},
    ),
    "a nearly constant column": (
        partial(collinear, X=np.c_[ONES, 1e14 + np.arange(40)]),
        "centre it",
        {"X": np.c_[ONES, np.arange(40) - 19.5]},
    ),
    "a loss that turns NaN": (
        undefined,
        "Rewrite the loss.*priors whose supports.*fixed eta",
        {"floor": 1.0},
        {"prior": dist.Uniform(-3, 3), "verb": partial(brief, eta=1)},
    ),
    "no coverage": (
        partial(mean_of, Y + 50, prior_sd=0.01, eta=gb.Coverage(0.8, 10)),
        "No rate gives.*Change the prior, or use gb.Sandwich",
        {"prior_sd": 100.0},
        {"eta": gb.Sandwich()},
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)


def test_the_advice_on_one_kink_removes_the_notice():
    # The 0.9 quantile of a level with five rows is the greatest of them. Rounding decides on which
    # side of its kink the search ends, and from one side the error reaches the other four.
    X, noticed = np.eye(2)[1 * (np.arange(40) < 5)], 0
    for noise in np.random.default_rng(0).normal(size=(10, 35)):
        estimate = partial(gb.estimate, regression, X, np.r_[0, 1, 2, 3, 30, noise])
        found = estimate(gb.losses.Pinball(0.9))
        if says(found, "one kink.*nearer the middle.*Expectile"):
            noticed += 1
            for loss in (MEDIAN, gb.losses.Expectile(0.9)):
                assert not says(estimate(loss), "one kink|no replicate")
        else:
            assert found.summary().loc["beta[1]", "2.5%"] < 3
    assert noticed


def test_the_advice_on_noisy_totals_removes_the_notice():
    def chosen(rng_key, prior_sd=20.0, eta=gb.SafeBayes([1, 0.25], shuffles=0)):  # noqa: B008
        def model():
            theta = numpyro.sample("theta", dist.Normal(0, np.array([prior_sd])))
            numpyro.sample("y", dist.Normal(theta, 1), obs=100 * Y)

        return brief(model, eta=eta, rng_key=rng_key)

    # The two rates nearly tie under this prior, so noise decides whether the lower one leads.
    words = "too large to tell.*Narrow any vague priors, or fix eta"
    key = next(key for key in range(40) if says(chosen(key), words))
    for cured in (chosen(key, prior_sd=1.0), chosen(key, eta=1)):
        assert np.isfinite(cured.get_samples()["theta"]).all()
        assert not says(cured, "too large to tell")


def test_the_advice_on_several_modes_removes_the_notice():
    def root(prior=dist.Normal(0, 9), **options):  # noqa: B008
        def model():
            gb.loss_factor("y", SQUARED, numpyro.sample("root", prior) ** 2, obs=2 + Y)

        return calibrated(model, **options)

    words = "Sandwich describes only the best"
    assert says(root(), words)
    assert not says(root(eta=gb.InformationMatching()), words)
    assert not says(root(dist.HalfNormal(9)), words)


def test_the_advice_on_a_persistent_series_removes_the_notice():
    rng = np.random.default_rng(0)
    x, noise = lfilter([1], [1, -0.97], rng.normal(size=(2, 350)))[:, 200:]
    X, y = np.c_[np.ones(150), x], x + noise
    estimate, words = partial(gb.estimate, regression, dependence=gb.Serial()), "so persistent"
    assert says(estimate(X, y), words)
    assert not says(estimate(np.c_[X[1:], x[:-1], y[:-1]], y[1:]), words)
    assert not says(estimate(np.c_[np.ones(149), np.diff(x)], np.diff(y)), words)
