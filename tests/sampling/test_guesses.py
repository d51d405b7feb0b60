"""A loss with several minima, or a flat one, is fitted where the bulk of the data are."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer import init_to_value
from scipy import optimize, stats
from scipy.special import softmax

import genbayes as gb
from genbayes._model.centres import residuals_of
from genbayes._sampling.search.guesses import find_guesses
from tests.assertions import assert_moments
from tests.models import draws_of, fit, line_data, logistic, prequential, regression, target_of

pytestmark = pytest.mark.slow

ROBUST = gb.rules.DensityPower(0.5)


def contaminated(bulk, outliers=25):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.normal(bulk, 2, 500 - outliers), rng.normal(0, 1, outliers)])


def location(y, prior):
    a = numpyro.sample("a", dist.Normal(prior[0], prior[1]))
    gb.score_factor("y", ROBUST, dist.Normal(a, 2), obs=y)


def flat_location(y):
    a = numpyro.sample("a", dist.ImproperUniform(constraints.real, (), ()))
    gb.score_factor("y", ROBUST, dist.Normal(a, 2), obs=y)


def losses_on(grid, y):
    """The total density power score of N(a, 2) at each a, less a constant."""
    return -2 * np.sqrt(stats.norm.pdf(y, grid[:, None], 2)).sum(1)


def exact_moments(y, prior, bulk):
    grid = np.linspace(bulk - 2, bulk + 2, 2001)
    weights = softmax(stats.norm.logpdf(grid, *prior) - losses_on(grid, y))
    return weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2)


@pytest.mark.parametrize(
    ("bulk", "prior"), [(50, (50, 30)), (50, (0, 100)), (5000, (0, 1000)), (5000, (0, 1e9))]
)
def test_the_posterior_is_on_the_bulk_and_not_on_outliers_near_zero(bulk, prior):
    y = contaminated(bulk)
    result = fit(location, y, np.array(prior, float), eta=1)
    assert_moments(draws_of(result, "a"), *exact_moments(y, prior, bulk))


@pytest.mark.parametrize("outliers", [0, 25, 200])
@pytest.mark.parametrize("bulk", [50, 5000, -1e9])
def test_the_estimate_is_the_lowest_minimum_whatever_the_prior(bulk, outliers):
    y, grid = contaminated(bulk, outliers), bulk + np.linspace(-1, 1, 2001)
    exact = grid[np.argmin(losses_on(grid, y))]
    for found in (gb.estimate(location, y, np.array([0.0, 100])), gb.estimate(flat_location, y)):
        assert found.params["a"] == pytest.approx(exact, abs=1e-3, rel=0)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_basin_is_found_however_narrow_or_wide(unit):
    def model(y, scale):
        a = numpyro.sample("a", dist.ImproperUniform(constraints.real, (), ()))
        gb.score_factor("y", ROBUST, dist.Normal(a, scale), obs=y)

    y = contaminated(50)
    plain, found = (gb.estimate(model, u * y, np.full(500, 2.0 * u)).summary() for u in (1, unit))
    np.testing.assert_allclose(found / [unit, unit, 1, unit, unit], plain, rtol=1e-4)


def test_a_selector_calibrates_the_right_minimum():
    y, prior = contaminated(5000), np.array([0.0, 1000])
    found = gb.estimate(location, y, prior)
    draws = draws_of(fit(location, y, prior, eta=gb.Sandwich()), "a")
    assert_moments(draws, found.params["a"], found.std_errors["a"])


def test_a_sequence_of_posteriors_leaves_the_outliers_that_came_first():
    y = contaminated(50)[::-1]
    found = prequential(location, y, np.array([0.0, 100]), eta=1)
    # At the outliers a row of the bulk scores +0.34, and at the bulk it scores −0.39 on average.
    assert np.mean(np.asarray(found.pointwise)[-200:]) < -0.3


def test_an_init_strategy_still_picks_the_minimum():
    start = init_to_value(values={"a": 0.0})
    found = gb.estimate(location, contaminated(50), np.array([50.0, 30]), init_strategy=start)
    assert abs(found.params["a"]) < 1


def biweight(prediction, obs):
    return 1 - jnp.maximum(1 - ((obs - prediction) / 5) ** 2, 0) ** 3


def biweight_line(X, y):
    regression(X, y, biweight, prior_sd=1e4)


def cauchy_line(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1e4).expand([2]))
    numpyro.sample("y", dist.Cauchy(X @ beta, 1), obs=y)


def line_with_unknown_scale(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1e4).expand([2]))
    scale = numpyro.sample("scale", dist.HalfNormal(10))
    gb.score_factor("y", ROBUST, dist.Normal(X @ beta, scale), obs=y)


@pytest.mark.parametrize(
    ("model", "total", "extra"),
    [
        (biweight_line, lambda r: np.sum(1 - np.maximum(1 - (r / 5) ** 2, 0) ** 3), []),
        (cauchy_line, lambda r: np.sum(np.log1p(r**2)), []),
        (
            line_with_unknown_scale,
            lambda r, s: np.sum(
                (2 * np.pi * s**2) ** -0.25 / 1.5**1.5 - 2 * np.sqrt(stats.norm.pdf(r, 0, s))
            ),
            [1],
        ),
    ],
)
def test_a_cluster_of_outliers_with_extreme_covariates_does_not_capture_a_line(model, total, extra):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300), rng.normal(size=300) + 15 * (np.arange(300) < 60)])
    y = np.where(np.arange(300) < 60, 0, X @ [5000, 300]) + rng.normal(size=300)
    exact = optimize.minimize(lambda p: total(y - X @ p[:2], *p[2:]), [5000, 300, *extra]).x
    np.testing.assert_allclose(
        gb.estimate(model, X, y).params["beta"], exact[:2], atol=1e-3, rtol=0
    )


def test_a_shallow_score_of_counts_under_a_log_link():
    def model(y):
        rate = jnp.exp(numpyro.sample("log_rate", dist.Normal(0, 10)))
        gb.score_factor("y", gb.rules.Brier(), dist.Poisson(rate), obs=y)

    y = np.random.default_rng(0).poisson(np.repeat([5000, 1], [270, 30]))
    rates, counts = np.arange(4950, 5050, 0.5)[:, None], np.arange(4500, 5500)
    squares = np.sum(stats.poisson.pmf(counts, rates) ** 2, axis=1)
    exact = rates[np.argmin(squares / 2 - stats.poisson.pmf(y, rates).mean(1))]
    assert abs(np.exp(gb.estimate(model, y).params["log_rate"]) - exact) < 0.5


def test_a_robust_hierarchy_starts_at_its_data():
    def model(group, y):
        mean = numpyro.sample("mean", dist.Normal(0, 100))
        spread = numpyro.sample("spread", dist.HalfNormal(2))
        effects = numpyro.sample("effects", dist.Normal().expand([10]))
        gb.score_factor("y", ROBUST, dist.Normal(mean + spread * effects[group], 2), obs=y)

    result = fit(model, np.arange(500) % 10, contaminated(50), eta=1, num_samples=200)
    assert np.all(abs(result.get_samples()["mean"] - 50) < 3)


def test_the_prior_gives_the_starts_where_the_loss_is_undefined_near_zero():
    def model(y):
        a = numpyro.sample("a", dist.Normal(100, 10))
        gb.loss_factor("y", gb.losses.Squared(), jnp.log(a - 50), obs=y)

    y = np.random.default_rng(0).normal(4, 1, 100)
    assert gb.estimate(model, y).params["a"] == pytest.approx(50 + np.exp(y.mean()))


@pytest.mark.usefixtures("float64")
def test_a_convex_loss_pays_for_no_guesses():
    X, y = line_data(0)
    for target in (target_of(regression, X, y), target_of(logistic, X, y > 1)):
        assert find_guesses(target, np.ones(target.num_rows), np.ones(2)) == ()


ROBUST = gb.rules.DensityPower(0.5)


def vague(name):
    return numpyro.sample(name, dist.Normal(0, 100))


@pytest.mark.parametrize("by_counts", [True, False])
def test_the_bulk_of_the_data_may_be_a_few_heavy_rows(by_counts):
    def model(y, weight):
        gb.score_factor("y", ROBUST, dist.Normal(vague("a"), 2), obs=y, weight=weight)

    y = np.r_[np.arange(47.0, 54), np.linspace(-3, 3, 25)]
    heavy = np.r_[20, 50, 100, 135, 100, 50, 20, np.ones(25)]
    weight, counts = (np.ones(32), heavy) if by_counts else (heavy, None)
    assert gb.estimate(model, y, weight, counts=counts).params["a"] == pytest.approx(50)


@pytest.mark.parametrize("key", range(3))
def test_a_robust_curve_is_found_from_any_start(key):
    def decay(t, y):
        mean = 10 * vague("a") * jnp.exp(-numpyro.sample("rate", dist.HalfNormal(1)) * t)
        gb.score_factor("y", ROBUST, dist.Normal(mean, 2), obs=y)

    rng = np.random.default_rng(key)
    t = rng.uniform(0, 100, 200)
    y = 500 * np.exp(-0.02 * t) * (np.arange(200) >= 20) + rng.normal(0, 2, 200)
    found = gb.estimate(decay, t, y, rng_key=key)
    assert abs(found.params["rate"] - 0.02) < 4 * found.std_errors["rate"] < 1e-3


def test_a_loss_that_hides_its_prediction_finds_the_bulk():
    def model(x, y):
        numpyro.factor("y", -biweight(vague("a") + vague("b") * x, y))

    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    found = gb.estimate(model, x, (50 + 30 * x) * (np.arange(200) >= 20) + noise, data_sites="y")
    assert abs(found.params["b"] - 30) < 4 * found.std_errors["b"] < 1


def test_a_convex_site_does_not_hide_a_flat_one():
    def model(y):
        gb.loss_factor("far", biweight, vague("a"), obs=50 + y)
        gb.loss_factor("near", gb.losses.Squared(), vague("b"), obs=y)

    assert gb.estimate(model, np.linspace(-1, 1, 20)).params["a"] == pytest.approx(50)


def test_flat_priors_leave_a_robust_scale_free_of_its_units():
    def model(y):
        supports = dist.constraints.real, dist.constraints.positive
        a, s = (numpyro.sample(str(c), dist.ImproperUniform(c, (), ())) for c in supports)
        gb.score_factor("y", ROBUST, dist.Normal(a, s), obs=y)

    y = np.random.default_rng(0).normal(30, 5, 60)
    small, large = (gb.estimate(model, unit * y).summary() for unit in (1, 1e5))
    np.testing.assert_allclose(large, small * [1e5, 1e5, 1, 1e5, 1e5], rtol=1e-3)


def test_a_deep_mode_within_one_sd_of_a_vague_priors_own_is_found():
    def model(y):
        q = dist.Normal(numpyro.sample("theta", dist.Normal(0, 1000)))
        gb.score_factor("y", gb.rules.DensityPower(0.5), q, obs=y)

    y = np.random.default_rng(0).normal(50, 1, 300)
    draws = fit(model, y, eta=1).get_samples()["theta"]
    assert abs(draws - y.mean()).max() < 1


@pytest.mark.usefixtures("float64")
def test_an_extended_likelihood_is_centred_by_its_base_and_not_by_an_integral():
    def model(y):
        base = dist.Normal(numpyro.sample("a", dist.Normal(0, 10)), 1)
        numpyro.sample("y", gb.ExtendedLikelihood(base, gb.losses.Pinball(0.9), 3.0), obs=y)

    y = np.arange(5.0)
    residuals, slopes = residuals_of(target_of(model, y), np.ones(5))(np.array([2.0]))
    np.testing.assert_allclose(np.sort(residuals), y - 2)
    np.testing.assert_allclose(slopes, 1)
