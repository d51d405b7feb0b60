import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.signal import lfilter
from scipy.stats import zscore

import genbayes as gb
from genbayes._checks.convergence import convergence_notices, summarise
from genbayes._sampling.nuts.health import health
from tests.models import coefficients, fit, line_data, logistic, regression, toy

NOISE = np.random.default_rng(1).normal(size=(4, 1000))
Y = NOISE[0, :200]


def about(topic, notices):
    return [notice for notice in notices if topic in notice]


@pytest.mark.parametrize(
    ("topic", "draws", "divergences"),
    [
        ("diverged", NOISE, 1),
        ("R-hat", np.add(NOISE, [[0], [0], [0], [0.5]]), 0),
        ("ESS", np.repeat(NOISE[:, :50], 20, axis=1), 0),
        ("ESS", NOISE[:, :3], 0),
    ],
)
def test_each_sampler_notice_fires_and_stays_quiet(topic, draws, divergences):
    def notices(draws, divergences):
        statistics = dict.fromkeys(["energy", "acceptance_rate", "n_steps"], NOISE)
        statistics["diverging"] = np.arange(NOISE.size).reshape(NOISE.shape) < divergences
        return [*health(statistics).notices, *convergence_notices(summarise({"x": draws}))]

    assert about(topic, notices(draws, divergences))
    assert notices(NOISE, 0) == []


def test_an_uncalibrated_pinball_loss_names_sandwich():
    args = regression, line_data(0)[0], 100 * Y, gb.losses.Pinball(0.5)
    (notice,) = fit(*args, eta=1).notices
    assert "narrower" in notice
    assert "Sandwich" in notice
    assert fit(*args, eta=gb.Sandwich()).notices == []


def test_a_posterior_that_is_too_wide_is_noticed():
    assert about("wider", fit(toy, Y, eta=0.1).notices)
    assert fit(toy, Y, eta=1).notices == []


def test_the_width_check_has_its_closed_form():
    width = fit(toy, 3 * Y, eta=1)._findings.check("width")
    assert width["sampling_sd"].item() == pytest.approx(3 * Y.std(ddof=1) * 200**0.5 / 201, rel=0.2)


def test_a_prior_that_rightly_dominates_is_left_in_peace():
    X, _ = line_data(0)
    result = fit(regression, X, Y, eta=0.5, model_kwargs={"prior_sd": 0.01})
    assert np.all(
        result._findings.check("width")["sampling_sd"]
        < result._findings.check("width")["posterior_sd"] / 4
    )
    assert result.notices == []


def test_undeclared_serial_dependence_is_noticed():
    series = lfilter([1], [1, -0.7], Y)
    assert about("Neighbouring", fit(toy, series, eta=gb.Sandwich()).notices)
    assert fit(toy, series, eta=gb.Sandwich(), dependence=gb.Serial()).notices == []
    assert fit(toy, np.sort(Y), eta=1).notices == []


def test_a_choice_at_the_bottom_of_the_grid_is_noticed():
    trend = np.where(np.arange(200) < 100, 5.0, -5.0) * (np.arange(200) % 100 < 3) * 8
    selector = gb.SafeBayes([1, 0.01], start=3, shuffles=0)
    assert about("bottom", fit(toy, trend, eta=selector).notices)
    assert not about("bottom", fit(toy, Y + 3, eta=selector).notices)


def robust_normal(x, prior_scale):
    scales = np.full(2, prior_scale)
    mean = numpyro.sample("mean", dist.Normal(0, scales[:1]))
    sd = numpyro.sample("sd", dist.HalfNormal(scales[1:]))
    gb.score_factor("x", gb.rules.DensityPower(0.5), dist.Normal(mean, sd), obs=x)


def test_a_vague_prior_that_swamps_a_flat_score_is_noticed():
    assert about("swamps", fit(robust_normal, Y[:20], 100.0, eta=0.5).notices)
    assert not about("swamps", fit(robust_normal, Y[:20], 1.0, eta=2).notices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "dependence"),
    [(1, None), (4, gb.Clusters(np.arange(200_000) // 4)), (4, gb.Serial())],
    ids=["independent", "clusters", "serial"],
)
def test_on_very_many_rows_the_width_check_has_its_closed_form(shared, dependence):
    y = np.repeat(3 * np.random.default_rng(0).normal(size=200_000 // shared), shared)
    result = fit(toy, y, eta=1, dependence=dependence)
    # An sd from 24 refits, the fewest here, has a relative error of 0.15.
    ratio = result._findings.check("width")["ratio"].item()
    assert abs(np.log(ratio / (3 * shared**0.5))) < 4 * 0.15
    assert about("narrower", result.notices)
    assert not fit(toy, y, eta=1 / 9 / shared, dependence=dependence).notices


def unit_noise(X, y):
    numpyro.sample("y", dist.Normal(X @ coefficients(X)), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1, 3])
@pytest.mark.parametrize(("informing", "dependence"), [(12, None), (2000, gb.Serial())])
def test_among_very_many_rows_a_few_are_checked_as_well_as_all(informing, dependence, noise):
    is_level = np.arange(70_000) < informing
    y = np.random.default_rng(0).normal(size=70_000)
    y[is_level] = noise * zscore(y[is_level])
    result = fit(unit_noise, np.c_[~is_level, is_level] * 1.0, y, eta=1, dependence=dependence)
    assert len(result.notices) == len(about("narrower", result.notices)) == (noise > 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_rare_events_among_very_many_rows_raise_no_false_alarm(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(70_000), rng.normal(size=70_000), rng.random(70_000) < 0.3]
    y = X @ [-7, 0.5, 0.5] + rng.logistic(size=70_000) > 0
    assert not fit(logistic, X, y, eta=1).notices
