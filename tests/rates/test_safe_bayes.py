import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import genbayes as gb
from genbayes._rates.safe_bayes import _doubts
from genbayes._sampling.nuts.engine import Nuts
from genbayes._sampling.nuts.following import NutsFollower
from tests.advice.following import says
from tests.assertions import assert_within_mcse
from tests.models import coefficients, fit, line_data, prequential, regression, toy, toy_posterior
from tests.oracles import conjugate_regression, exact_total, regression_data

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=40)


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("variant", ["randomized", "in-model"])
def test_totals_match_the_exact_oracle(variant, wrong):
    X, y, _ = regression_data(np.random.default_rng(0), 80, 2, wrong=wrong)
    # The in-model variant averages the variance, whose own variance is finite if eta · start > 2.
    start, grid = (None, None) if variant == "randomized" else (20, [2, 1, 0.5, 0.25])
    selector = gb.SafeBayes(grid, variant, start, shuffles=0)
    result = fit(conjugate_regression, X, y, eta=selector)
    found = result.selection
    np.testing.assert_array_equal(found.eta, grid or 0.5 ** np.arange(8))
    exact = [exact_total(X, y, eta, variant, start or 8) for eta in found.eta.values]
    assert_within_mcse(found.loss.values, exact, found.mcse.values)
    assert result.eta == found.loss.idxmin()
    assert (found.start, found.skipped) == (start or 8, 0)


def test_the_reported_error_is_the_real_one():
    runs = [fit(toy, Y, eta=gb.SafeBayes([1], shuffles=0), rng_key=k).selection for k in range(30)]
    ratio = np.std([run.loss for run in runs], ddof=1) / np.sqrt(
        np.mean([run.mcse**2 for run in runs])
    )
    assert_within_mcse(ratio, 1, 1 / np.sqrt(2 * 29))


def test_a_loss_gets_a_grid_on_its_own_scale():
    X, y = line_data(0)
    found = fit(
        regression, X, 50 * y, eta=gb.SafeBayes(shuffles=0), model_kwargs={"prior_sd": 1e6}
    ).selection
    top = fit(
        regression, X, 50 * y, eta=gb.InformationMatching(), model_kwargs={"prior_sd": 1e6}
    ).eta
    np.testing.assert_allclose(found.eta, top * 0.5 ** np.arange(8), rtol=1e-6)
    errors = sum(
        (50 * (y[t] - X[t] @ np.linalg.lstsq(X[:t], y[:t])[0])) ** 2 for t in range(4, 200)
    )
    leverage = sum(X[t] @ np.linalg.solve(X[:t].T @ X[:t], X[t]) for t in range(4, 200))
    assert_within_mcse(
        found.loss.values, errors + leverage / (2 * found.eta.values), found.mcse.values
    )


def test_a_score_starts_later():
    def model(x):
        q = dist.Normal(numpyro.sample("mean", dist.Normal(0, 1)))
        gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)

    found = fit(model, Y, eta=gb.SafeBayes([0.5], shuffles=0)).selection
    mean, sd = np.array([toy_posterior(Y[:t], 0.5) for t in range(11, 40)]).T
    assert_within_mcse(
        found.loss.values, np.sum(((Y[11:] - mean) ** 2 + sd**2) / 2 - 1), found.mcse.values
    )


def randomized_total(groups):
    total = 0
    for t in range(1, len(groups)):
        mean, sd = toy_posterior(np.concatenate(groups[:t]), 1)
        total += np.sum(sd**2 / 2 - stats.norm.logpdf(groups[t], mean))
    return total


COUNTS, LABELS = np.arange(40) % 3, np.arange(40) % 8


@pytest.mark.parametrize(
    ("options", "shuffles", "groups"),
    [
        ({"counts": COUNTS}, 0, np.repeat(Y, COUNTS)[:, None]),
        ({"dependence": gb.Clusters(LABELS)}, 0, [Y[k == LABELS] for k in range(8)]),
        ({"dependence": gb.Serial()}, 3, Y[:, None]),
    ],
)
def test_the_steps_follow_the_dependence(options, shuffles, groups):
    found = fit(toy, Y, eta=gb.SafeBayes([1], start=1, shuffles=shuffles), **options).selection
    assert_within_mcse(found.loss.values, randomized_total(groups), found.mcse.values)


def test_shuffling_undoes_sorted_rows():
    y, rng = np.sort(Y), np.random.default_rng(0)
    totals = [randomized_total(rng.permutation(y)[:, None]) for _ in range(100)]
    found = fit(toy, y, eta=gb.SafeBayes([1], start=1, shuffles=4)).selection
    error = np.hypot(np.std(totals) * np.sqrt(1 / 4 + 1 / 100), found.mcse.values)
    assert_within_mcse(found.loss.values, np.mean(totals), error)


@pytest.mark.parametrize(
    "option",
    [
        {"grid": []},
        {"grid": [1, 0]},
        {"grid": 0.5},
        {"grid": np.ones(201)},
        {"variant": "R"},
        {"start": -1},
        {"shuffles": 0.5},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        gb.SafeBayes(**option)


def test_a_start_past_the_data_is_refused():
    with pytest.raises(ValueError, match="only 40"):
        fit(toy, Y, eta=gb.SafeBayes(start=40))


def test_a_rare_level_does_not_leave_the_choice_to_noise():
    X = np.column_stack([np.ones(200), np.arange(200) >= 195])
    y = np.random.default_rng(0).normal(size=200)
    result = fit(regression, X, y, eta=gb.SafeBayes([0.5, 0.125]))
    assert result.eta == 0.5
    assert result.selection.mcse.max() < 5


def test_a_level_that_comes_late_in_a_series_is_skipped_at_every_rate():
    # The two coefficients enter every row from the first, but only their sum is seen until row 30.
    X = np.column_stack([np.ones(40), np.arange(40) < 30])
    options = {"dependence": gb.Serial(), "num_samples": 1}
    found = fit(regression, X, Y, eta=gb.SafeBayes([0.5, 0.125]), **options).selection
    assert (found.start, found.skipped) == (4, 1)

    def exact(eta, t):
        spread = np.linalg.inv(np.eye(2) / 100**2 + 2 * eta * X[:t].T @ X[:t])
        return (Y[t] - X[t] @ spread @ X[:t].T @ Y[:t] * 2 * eta) ** 2 + X[t] @ spread @ X[t]

    totals = [sum(exact(eta, t) for t in range(4, 40) if t != 30) for eta in (0.5, 0.125)]
    assert_within_mcse(found.loss.values, totals, found.mcse.values)


def vague_poisson(X, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(X @ coefficients(X, 10.0))), obs=y)


def test_a_log_link_and_vague_priors_do_not_leave_the_choice_to_noise():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(500), rng.normal(size=(500, 3))])
    mean = np.exp(X @ [-1, 0.4, -0.3, 0.2])
    y = rng.poisson(mean)
    result = fit(vague_poisson, X, y, eta=gb.SafeBayes(), num_samples=1)
    found = result.selection
    assert result.eta >= 0.5
    assert found.loss.min() > 0
    # Learning d parameters costs about d log n, which is 25, beyond the loss of the true model.
    assert found.loss.min() == pytest.approx(-stats.poisson.logpmf(y, mean).sum(), abs=50)


# Until a count is seen, the prior alone bounds the second level's rate, and it comes in row 20.
LEVELS = np.column_stack([np.arange(40) < 20, np.arange(40) >= 20]) * 1.0
EVENTS = np.random.default_rng(0).poisson(3, 40)


def exact_poisson_cost(eta, t):
    """By a sum over a fine grid of the log rate of the level of row t."""
    grid, before = np.linspace(-60, 10, 20_001), EVENTS[20 * (t // 20) : t]
    log_posterior = eta * (before.sum() * grid - len(before) * np.exp(grid)) - grid**2 / 200
    return special.softmax(log_posterior) @ -stats.poisson.logpmf(EVENTS[t], np.exp(grid))


def test_the_totals_are_exact_on_the_rows_that_can_be_estimated():
    selector = gb.SafeBayes([1, 0.5], shuffles=0)
    found = fit(vague_poisson, LEVELS, EVENTS, eta=selector, num_samples=1).selection
    assert (found.start, found.skipped) == (4, 1)
    totals = [sum(exact_poisson_cost(eta, t) for t in range(4, 40) if t != 20) for eta in (1, 0.5)]
    assert_within_mcse(found.loss.values, totals, found.mcse.values)


def test_scoring_begins_at_the_first_row_that_can_be_estimated():
    selector = gb.SafeBayes([1, 0.5], shuffles=0)
    counts = 1 * (np.arange(40) >= 16)
    result = fit(vague_poisson, LEVELS, EVENTS, eta=selector, counts=counts, num_samples=1)
    assert (result.selection.start, result.selection.skipped) == (5, 0)


def test_a_given_start_is_kept_and_its_noise_is_named_but_does_not_choose():
    selector = gb.SafeBayes([1, 0.125], start=0, shuffles=0)
    result = fit(vague_poisson, LEVELS, EVENTS, eta=selector)
    assert (result.selection.start, result.selection.skipped) == (0, 0)
    assert result.selection.loss.min() > 1e3
    assert result.eta == 1
    assert any("Leave out start=" in notice for notice in result.notices)


def test_a_lead_within_a_large_error_is_doubted():
    grid, totals = np.array([1, 0.25, 0.01]), np.array([100.0, 90, 400])
    assert "too large to tell" in _doubts(1, grid, totals, np.full(3, 20.0), nat=1)[0]
    assert _doubts(1, grid, totals, np.full(3, 2.0), nat=1) == []


def test_a_chain_that_sticks_starts_afresh(monkeypatch):
    warm, calls = Nuts.warm, itertools.count()

    def mistuned(self, *args):
        group = warm(self, *args)
        if (step := {1: 1e-9, 3: 1e3}.get(next(calls))) is None:
            return group
        return group._replace(chains=[group.chains[0]._replace(step_size=step)])

    monkeypatch.setattr(Nuts, "warm", mistuned)
    found = fit(toy, Y, eta=gb.SafeBayes([1], start=1, shuffles=0), num_samples=1).selection
    assert_within_mcse(found.loss.values, randomized_total(Y[:, None]), found.mcse.values)


def test_one_row_is_refused():
    with pytest.raises(ValueError, match="one row"):
        fit(toy, 1.0, eta=gb.SafeBayes())


@pytest.fixture
def rows_under_nuts(monkeypatch):
    """The number of rows in each posterior that a chain of NUTS draws from, during the passes."""
    seen, draw = [], NutsFollower.draw

    def counting(self, count):
        seen.append(np.count_nonzero(self.weighting.weights))
        return draw(self, count)

    monkeypatch.setattr(NutsFollower, "draw", counting)
    return seen


def test_proposals_take_over_from_a_chain_and_give_the_exact_totals(rows_under_nuts):
    X, y, _ = regression_data(np.random.default_rng(0), 600, 4, wrong=True)
    found = fit(conjugate_regression, X, y, eta=gb.SafeBayes([1, 0.5], start=8, shuffles=0))
    exact = [exact_total(X, y, eta, "randomized", 8) for eta in (1, 0.5)]
    assert_within_mcse(found.selection.loss.values, exact, found.selection.mcse.values)
    assert min(rows_under_nuts) == 8
    assert max(rows_under_nuts) < 200


def test_proposals_do_not_replace_a_chain_that_visits_two_modes(rows_under_nuts):
    def model(y):
        theta = numpyro.sample("theta", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(theta**2, 2), obs=y)

    # The first draws can serve for 40 rows, so it takes more to make the chain move on.
    y = 0.9 + np.tile(Y, 2)
    found = fit(model, y, eta=gb.SafeBayes([1], start=0, shuffles=0)).selection
    theta = np.linspace(-10, 10, 4001)[:, None]
    losses = -stats.norm.logpdf(y, theta**2, 2)
    before = special.softmax(stats.norm.logpdf(theta, 0, 2) - losses.cumsum(1) + losses, 0)
    assert_within_mcse(found.loss.values, np.sum(before * losses), found.mcse.values)
    assert max(rows_under_nuts) > 20


def test_a_mode_that_overtakes_the_followed_one_is_in_the_error_and_gets_a_notice():
    def model(y, prior):
        numpyro.sample("y", dist.Cauchy(numpyro.sample("theta", prior)), obs=y)

    y = np.random.default_rng(0).normal(0, 0.5, 100) + 10 * (np.arange(100) >= 30)
    theta = np.linspace(-60, 60, 24001)[:, None]
    losses = -stats.cauchy.logpdf(y, theta)
    before = stats.norm.logpdf(theta, 0, 10) - (losses.cumsum(1) - losses) / 2
    exact = np.sum(special.softmax(before, 0) * losses)
    in_order = gb.SafeBayes([0.5], start=0, shuffles=0)
    found = fit(model, y, dist.Normal(0, 10), eta=in_order)
    assert_within_mcse(found.selection.loss.values, exact, found.selection.mcse.values)
    assert says(found, "another mode.*leave only one mode, or shuffle")
    alone = prequential(model, y, dist.Normal(0, 10), eta=0.5, variant="randomized")
    assert_within_mcse(alone.total, exact, alone.mcse)
    assert says(alone, "another mode")
    assert not says(fit(model, y, dist.Uniform(8, 12), eta=in_order), "another mode")
    shuffled = np.random.default_rng(1).permutation(y)
    assert not says(fit(model, shuffled, dist.Normal(0, 10), eta=in_order), "another mode")
