"""Independent proposals, on posteriors that are normal and on those that only look it."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from jax.experimental.ode import odeint
from scipy import stats
from scipy.special import log_expit

import genbayes as gb
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.metropolis import attempt, chains
from genbayes._sampling.metropolis.cubic import Cubic
from genbayes._sampling.metropolis.proposal import Proposal
from genbayes._sampling.nuts import kernel
from genbayes._sampling.search.guesses import find_guesses
from genbayes._sampling.search.starts import Starts
from tests.assertions import assert_moments, assert_within_mcse
from tests.models import (
    coefficients,
    draws_of,
    fit,
    line_data,
    logistic,
    regression,
    target_of,
    toy,
    toy_posterior,
)

METROPOLIS = "independent Metropolis"
RNG = np.random.default_rng(0)
Y = RNG.normal(size=200)


def sampler_of(result):
    return str(result).splitlines()[2].partition(", by ")[2]


def assert_tails(draws, grid, log_density):
    """The draws fall below the exact 1%, 50% and 99% points as often as they should."""
    density = np.exp(log_density - log_density.max())
    cumulative = (np.cumsum(density) - density / 2) / density.sum()
    for level in (0.01, 0.5, 0.99):
        below = 1.0 * (draws < np.interp(level, cumulative, grid))
        error = np.sqrt(level * (1 - level) / array_stats.ess(below, method="mean"))
        assert_within_mcse(below.mean(), level, error)


def test_the_proposals_follow_the_density_that_is_claimed_for_them():
    root = np.array([[2.0, 0, 0], [1, 0.5, 0], [-3, 1, 0.1]])
    proposal = Proposal(np.zeros(3), root, np.array([[0.1, 0, 0.05], [0.02, 0.2, 0]]), 0.2)
    u = proposal.draw(np.random.default_rng(0), 200_000)
    # Weighted to any normal, they must have its total mass of 1.
    for centre in [[0, 0, 0], [2, -1, 0], [-1, 2, 2]]:
        weights = np.exp(-np.sum((u - centre) ** 2, 1) / 2 - proposal.log_density(u))
        assert_within_mcse(weights.mean(), 1, stats.sem(weights))


def test_a_chain_turns_wide_proposals_into_the_target_and_knows_its_own_efficiency():
    rng = np.random.default_rng(0)

    def walk():
        z = 3 * rng.normal(size=(20_000, 1))
        proposed = chains.Proposed(z, -(z[:, 0] ** 2) / 18, -rng.exponential(size=len(z)))
        return chains.walk(proposed, z[:, 0] ** 2 / 2, 10_000)

    walks = [walk() for _ in range(4)]
    draws = np.stack([one.z[:, 0] for one in walks])
    assert_moments(draws, 0, 1)
    assert chains.efficiency(walks) == pytest.approx(array_stats.ess(draws) / 40_000, rel=0.15)


def test_thinning_grows_with_the_spread_of_the_weights():
    found = [chains.thinning_for(sd * Y) for sd in (0, 0.2, 0.5, 3)]
    assert found[0] == 1 < found[1] < found[2] <= chains.MAX_THINNING < found[3]


def test_a_cubic_is_recovered_from_its_gradients():
    a, b = np.random.default_rng(0).normal(size=(2, 4))

    def objective(z):
        return z @ z + (a @ z) ** 2 * (b @ z), 2 * z + 2 * (a @ z) * (b @ z) * a + (a @ z) ** 2 * b

    cubic = Cubic.through(objective, Proposal.around(b, np.tril(1 + np.outer(a, a) ** 2)))
    points = Y.reshape(-1, 4)
    np.testing.assert_allclose(cubic(points), [objective(z)[0] for z in points], atol=1e-9)


def test_a_normal_posterior_is_exact_and_compiles_no_nuts(monkeypatch):
    monkeypatch.setattr(kernel.Kernel, "run", None)
    result = fit(toy, Y, eta=0.5)
    assert sampler_of(result) == METROPOLIS
    assert "Verdict: sound. R-hat, ESS, the test for sticking" in str(fit(toy, Y, eta=1))
    assert_moments(draws_of(result, "theta"), *toy_posterior(Y, 0.5))
    assert result.summary()[["ess_bulk", "ess_tail"]].min(axis=None) > 0.7 * 4000
    statistics = result.to_arviz()["sample_stats"]
    assert {"diverging", "energy", "acceptance_rate", "n_steps", "step_size"} < set(statistics)
    exact = stats.norm(*toy_posterior(Y, 0.5)).logpdf(draws_of(result, "theta"))
    assert np.ptp(statistics["lp"].values - exact) < 1e-9


@pytest.mark.parametrize(
    "option",
    [
        {"sampler": "nuts"},
        {"target_accept_prob": 0.8},
        {"max_tree_depth": 10},
        {"dense_mass": True},
    ],
    ids=str,
)
def test_any_option_of_nuts_selects_it(option):
    assert sampler_of(fit(toy, Y, eta=1, **option)) == "NUTS"


def test_an_unknown_sampler_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"sampler.*auto.*nuts"):
        fit(toy, Y, eta=1, sampler="gibbs")


def test_an_executor_gives_the_same_draws_and_a_file_keeps_the_sampler(tmp_path):
    result = fit(regression, *line_data(0), eta=1)
    with ThreadPoolExecutor(1) as pool:
        pooled = fit(regression, *line_data(0), eta=1, executor=pool)
    assert np.array_equal(draws_of(pooled, "beta"), draws_of(result, "beta"))
    result.save(tmp_path / "fit.nc")
    assert sampler_of(gb.load(tmp_path / "fit.nc")) == METROPOLIS


@pytest.mark.slow
@pytest.mark.parametrize(("events", "rows"), [(1, 12), (4, 30), (30, 200)])
def test_a_rare_level_has_its_exact_tails_where_a_cubic_is_tried(events, rows, monkeypatch):
    monkeypatch.setattr(attempt, "_COSTLY", 0)
    rng, is_rare = np.random.default_rng(0), np.arange(5000) < rows
    X = np.c_[is_rare, ~is_rare, ~is_rare * rng.normal(size=len(is_rare))]
    y = np.where(is_rare, np.arange(len(X)) < events, rng.random(len(X)) < 0.4)
    result, grid = fit(logistic, X, y, eta=1), np.linspace(-60, 10, 20_001)
    exact = events * log_expit(grid) + (rows - events) * log_expit(-grid) - (grid / 100) ** 2 / 2
    assert_tails(draws_of(result, "beta")[..., 0], grid, exact)
    assert "cubic" not in sampler_of(result)


@pytest.mark.slow
@pytest.mark.parametrize("observed", [0.0, 3.0, 6.0])
def test_a_heavy_tailed_prior_has_its_exact_tails(observed):
    def model(y):
        theta = numpyro.sample("theta", dist.StudentT(2, 0, 1).expand([3]))
        numpyro.sample("y", dist.Normal(theta, np.array([5, 0.1, 0.1])), obs=y)

    result, grid = fit(model, np.full(3, observed), eta=1), np.linspace(-60, 60, 100_001)
    exact = stats.t(2).logpdf(grid) + stats.norm(observed, 5).logpdf(grid)
    assert_tails(draws_of(result, "theta")[..., 0], grid, exact)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "level"), [(9, 0.5), (40, 0.9), (200, 0.5)])
def test_a_kinked_loss_has_its_exact_tails(rows, level):
    result = fit(regression, np.ones((rows, 1)), Y[:rows], gb.losses.Pinball(level), eta=1)
    grid = np.linspace(-10, 15, 20_001)
    residuals = Y[:rows, None] - grid
    exact = -np.sum(residuals * (level - (residuals < 0)), 0) - (grid / 100) ** 2 / 2
    assert_tails(draws_of(result, "beta")[..., 0], grid, exact)
    assert sampler_of(result) == METROPOLIS


@pytest.mark.slow
def test_a_far_plateau_with_a_few_percent_of_the_mass_raises_a_notice():
    def model(y, prior_sd):
        q = dist.Normal(numpyro.sample("theta", dist.Normal(0, prior_sd)), 1)
        gb.score_factor("y", gb.rules.DensityPower(0.5), q, obs=y)

    def share(prior_sd):
        grid = np.linspace(-10, 10, 4001)
        loss = 0.3 * np.sum(gb.rules.DensityPower(0.5)(dist.Normal(grid[:, None]), Y[:30]), 1)
        flat = 0.3 * np.sum(gb.rules.DensityPower(0.5)(dist.Normal(1e3), Y[:30]))
        near = np.trapezoid(np.exp(flat - loss) * stats.norm(0, prior_sd).pdf(grid), grid)
        return 1 / (1 + near)

    wide, narrow = (fit(model, Y[:30], np.array(sd), eta=0.3) for sd in (1000.0, 10.0))
    assert share(10) < 0.005 < 0.02 < share(1000) < 0.2
    assert wide._findings.check("plateau")["share"] == pytest.approx(share(1000), rel=0.3)
    assert any("swamps" in notice for notice in wide.notices)
    assert not any("swamps" in notice for notice in narrow.notices)


@pytest.mark.slow
def test_a_second_mode_is_weighed_or_raises_a_notice():
    def model():
        theta = numpyro.sample("theta", dist.Normal(0.8, 1))
        numpyro.sample("y", dist.Normal(theta**2, 0.1), obs=jnp.ones(3))

    result = fit(model, eta=1)
    assert sampler_of(result) == "NUTS"
    assert any("R-hat" in notice for notice in result.notices)


@pytest.mark.slow
def test_on_large_data_a_cubic_stands_in_and_the_verdict_cites_its_error(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(30_000), rng.normal(size=30_000)]
    y = rng.random(len(X)) < 1 / (1 + np.exp(X @ [3, 1]))
    result = fit(logistic, X, y, eta=1)
    verdict = str(result).splitlines()[-1]
    assert "cubic" in sampler_of(result)
    assert "measured error" in verdict
    assert "R-hat" not in verdict
    # The claimed bound holds against the exact density at all of a thousand draws.
    beta, statistics = draws_of(result, "beta")[0], result._record.statistics
    exact = [np.sum(log_expit((2 * y - 1) * (X @ b))) - b @ b / 2e4 for b in beta]
    error = np.std(statistics["lp"][0] - exact) * np.sqrt(4000)
    assert error < statistics["approximation_error"].max() < 0.25

    monkeypatch.setattr(attempt, "MAX_ERROR", error)
    evaluated = fit(logistic, X, y, eta=1)
    assert sampler_of(evaluated) == METROPOLIS
    assert not evaluated._record.statistics["approximation_error"].any()


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_second_mode_in_rows_that_the_sketch_misses_is_found():
    def model(is_level, y):
        roots = numpyro.sample("roots", dist.Normal(0.3, 3).expand([2]))
        numpyro.sample("y", dist.Normal(jnp.where(is_level, roots[0] ** 2, roots[1])), obs=y)

    is_level = np.arange(70_000) // 10 == 3
    y = 4 * is_level + np.random.default_rng(0).normal(size=70_000)
    target = target_of(model, is_level, y)
    assert not target.sketch(np.ones(70_000))[is_level].any()
    assert find_guesses(target, np.ones(70_000), np.ones(2))
    starts = Starts(target, np.outer([1, -1], np.ones(2)))
    found = starts.find_modes(Weighting(np.ones(70_000)))
    assert sorted(round(mode.z[0]) for mode in found) == [-2, 2]


@pytest.mark.slow
def test_a_sketch_of_very_many_rows_leads_to_the_exact_estimate():
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    # The sketch all but misses the last level.
    X = np.c_[np.ones(200_000), rng.normal(size=200_000), np.arange(200_000) < 12]
    y = 1 * (rng.random(len(X)) < 1 / (1 + np.exp(X @ [0.5, 1, 0])))
    ours, theirs = gb.estimate(logistic, X, y, correction="none"), sm.Logit(y, X)
    theirs = theirs.fit(disp=0, cov_type="HC0")
    np.testing.assert_allclose(ours.params["beta"], theirs.params, rtol=1e-5)
    np.testing.assert_allclose(ours.std_errors["beta"], theirs.bse, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("eta", [1, gb.Sandwich()], ids=repr)
def test_the_spike_of_a_prior_is_weighed_or_raises_a_notice(eta):
    def model(y):
        halves = dist.Categorical(np.full(2, 0.5))
        prior = dist.MixtureSameFamily(halves, dist.Normal(0, np.array([1e-4, 1])))
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", prior), 1), obs=y)

    # The mean is 2.5 errors from 0, which leaves about two fifths of the mass in the spike.
    result = fit(model, Y - Y.mean() + 2.5 / 200**0.5, eta=eta)
    assert np.mean(abs(draws_of(result, "theta")) < 1e-3) > 0.2
    assert any("R-hat" in notice for notice in result.notices)


@pytest.mark.slow
@pytest.mark.parametrize("sites", [["y"], ["y", "wall"]])
def test_a_cubic_does_not_step_over_a_wall_across_the_short_axis(sites, monkeypatch):
    def model(X, y, cap):
        beta = coefficients(X)
        numpyro.factor("wall", -1e3 * jnp.maximum(beta.sum() - cap, 0))
        numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)

    monkeypatch.setattr(attempt, "_COSTLY", 0)
    X = 1 + np.outer(Y[::-1], [0.05, -0.05])
    cap = np.linalg.lstsq(X, Y)[0].sum() + 2 / 200**0.5
    for key in range(5):
        result = fit(model, X, Y, np.array(cap), eta=1, data_sites=sites, rng_key=key)
        assert draws_of(result, "beta").sum(-1).max() < cap + 0.02


@pytest.mark.slow
def test_a_solver_is_never_run_far_from_the_data():
    def decay(times, y):
        rate = numpyro.sample("rate", dist.LogNormal())
        path = odeint(lambda x, t, rate: -rate * x, 10.0, times, rate, rtol=1e-4, atol=1e-4)
        numpyro.sample("y", dist.Normal(path, 0.3), obs=y)

    times = np.arange(6.0)
    result = fit(decay, times, 10 * np.exp(-times / 2), eta=1, num_samples=200, num_chains=1)
    assert result._record.engine.__name__ == "Nuts"
    assert draws_of(result, "rate").mean() == pytest.approx(0.5, abs=0.02)
