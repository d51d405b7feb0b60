import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import genbayes as gb
from genbayes._rates.safe_bayes import best_rate
from tests.assertions import assert_within_mcse
from tests.models import fit, line_data, regression, toy, toy_posterior
from tests.oracles import conjugate_regression, exact_total, regression_data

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


def test_a_total_that_is_least_only_by_its_noise_is_not_believed():
    grid, errors = np.array([1, 0.5, 0.25, 0.01]), np.array([1.0, 1, 5, 40])
    assert best_rate(grid, np.array([100.0, 90, 99, 60]), errors) == 0.5
    assert best_rate(grid, np.array([100.0, 90, 99, 0]), errors) == 0.01


def test_one_row_is_refused():
    with pytest.raises(ValueError, match="one row"):
        fit(toy, 1.0, eta=gb.SafeBayes())
