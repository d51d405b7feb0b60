"""Ways of writing one normal mean that go wrong by hand. Every verb must give the closed form."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import genbayes as gb
from tests.assertions import assert_moments, assert_within_mcse
from tests.models import draws_of, fit, prequential, toy

pytestmark = pytest.mark.slow

ETA, ROWS = 0.5, 20
Y = np.random.default_rng(0).normal(1, 1.5, ROWS)
KEPT, SCALE = np.arange(ROWS) % 5 != 2, np.linspace(0.5, 2, ROWS)
GLOBAL = Y.copy()


class Case(NamedTuple):
    """Observations `y`, each weighted by `scale` and repeated `copies` times."""

    model: Any
    y: np.ndarray = Y
    scale: np.ndarray = np.ones(ROWS)
    copies: np.ndarray = np.ones(ROWS, int)
    options: dict = {}  # noqa: RUF012

    def posterior(self, copies):
        precision = 1 + ETA * copies @ self.scale
        return ETA * copies @ (self.scale * self.y) / precision, precision**-0.5


def observe(theta, y):
    numpyro.sample("y", dist.Normal(theta), obs=y)


def standard_normal():
    return numpyro.sample("theta", dist.Normal())


def constrained():
    """A log-normal has a Jacobian, which must not be tempered."""
    positive = numpyro.sample("positive", dist.LogNormal())
    observe(numpyro.deterministic("theta", dist.transforms.ExpTransform().inv(positive)), Y)


def scaled_and_masked():
    theta = standard_normal()
    with handlers.scale(scale=SCALE), handlers.mask(mask=KEPT):
        observe(theta, np.where(KEPT, Y, np.nan))


def in_a_scoped_scan():
    theta = standard_normal()
    with handlers.scope(prefix="old"):
        scan(lambda carry, y: (carry, observe(theta, y)), 0, Y)


def with_a_factor_for_a_prior():
    theta = numpyro.sample("theta", dist.Normal(0, 2**0.5))
    numpyro.factor("prior", -(theta**2) / 4)
    observe(theta, Y)


def reads_a_global():
    toy(GLOBAL)


COUNTS = np.arange(ROWS) % 4
CASES = {
    "constrained": Case(constrained),
    "scaled and masked": Case(scaled_and_masked, scale=SCALE, copies=1 * KEPT),
    "in a scoped scan": Case(in_a_scoped_scan, options={"dependence": gb.Serial(lags=0)}),
    "a factor for a prior": Case(with_a_factor_for_a_prior, options={"data_sites": ["y"]}),
    "a changed global": Case(reads_a_global, y=Y + 1),
    "a frequency table": Case(partial(toy, Y), copies=COUNTS, options={"counts": COUNTS}),
    "sorted rows": Case(partial(toy, np.sort(Y)), y=np.sort(Y)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    if request.param == "a changed global":
        GLOBAL[:] = Y
        fit(reads_a_global, eta=ETA, num_samples=1)
        GLOBAL[:] = Y + 1
    return CASES[request.param]


def test_fit_and_loo(case):
    result = fit(case.model, eta=ETA, **case.options)
    assert_moments(draws_of(result, "theta"), *case.posterior(case.copies))
    assert not any("Neighbouring" in notice for notice in result.notices)

    used, found = np.flatnonzero(case.copies), gb.loo(result)
    mean, sd = np.transpose([case.posterior(case.copies - np.eye(ROWS)[row]) for row in used])
    exact = -stats.norm.logpdf(case.y[used], mean, np.hypot(1, sd))
    # To first order, each value's error is that of the posterior mean, times the loss's slope.
    mcse = (abs(case.y[used] - mean) + sd) * sd / np.sqrt(result.summary()["ess_bulk"].min())
    assert_within_mcse(found.pointwise[used] / case.scale[used], exact, mcse)
    assert found.loss == pytest.approx(case.copies @ found.pointwise)


def test_estimate_and_calibration(case):
    weights = case.copies * case.scale
    mean = weights @ case.y / weights.sum()
    leverage = case.scale / weights.sum()
    variability = case.copies @ (case.scale * (case.y - mean) / (1 - leverage)) ** 2
    found = gb.estimate(case.model, **case.options)
    assert found.params["theta"] == pytest.approx(mean)
    assert found.std_errors["theta"] == pytest.approx(variability**0.5 / weights.sum(), rel=1e-4)
    for selector in (gb.Sandwich(), gb.InformationMatching()):
        result = fit(case.model, eta=selector, num_samples=1, **case.options)
        assert result.eta == pytest.approx(weights.sum() / variability, rel=1e-4)


def test_prequential_and_safe_bayes(case):
    order, exact = np.repeat(np.arange(ROWS), case.copies), 0
    for step, row in enumerate(order):
        mean, sd = case.posterior(np.bincount(order[:step], minlength=ROWS))
        exact += case.scale[row] * (sd**2 / 2 - stats.norm.logpdf(case.y[row], mean))
    found = prequential(case.model, eta=ETA, variant="randomized", **case.options)
    assert_within_mcse(found.total, exact, found.mcse)
    selector = gb.SafeBayes([ETA], start=0, shuffles=0)
    evidence = fit(case.model, eta=selector, num_samples=1, **case.options).selection
    assert_within_mcse(evidence["loss"].item(), exact, evidence["mcse"].item())


@settings(max_examples=4)
@given(st.permutations(COUNTS.tolist()))
def test_a_count_is_a_repeated_row_in_every_verb(counts):
    def results(y, **options):
        sandwich = fit(toy, y, eta=gb.Sandwich(), num_samples=200, **options)
        selectors = gb.InformationMatching(), gb.Coarsened(5)
        evidence = fit(toy, y, eta=gb.SafeBayes([1, 0.5]), num_samples=1, **options).selection
        table = gb.compare({"a": sandwich, "b": fit(toy, y, eta=0.2, num_samples=200, **options)})
        return [
            *sandwich.get_samples()["theta"],
            *(fit(toy, y, eta=eta, num_samples=1, **options).eta for eta in selectors),
            *evidence["loss"].values,
            *table[["loss", "se", "difference_se"]].values.ravel(),
            *prequential(toy, y, eta=1, num_samples=64, **options).pointwise,
            *gb.estimate(toy, y, **options).summary().values.ravel(),
        ]

    np.testing.assert_allclose(results(Y, counts=counts), results(np.repeat(Y, counts)), atol=1e-4)


def test_the_bootstrap_resamples_the_copies_of_a_row():
    selector = gb.Coverage(0.8, replicates=500)
    counted = fit(toy, Y, eta=selector, counts=10 * COUNTS, num_samples=1)
    repeated = fit(toy, np.repeat(Y, 10 * COUNTS), eta=selector, num_samples=1)
    # Coverage has an error of 0.018, and falls by 0.225 for each unit of log eta.
    assert_within_mcse(np.log(counted.eta / repeated.eta), 0, 2**0.5 * 0.018 / 0.225)
