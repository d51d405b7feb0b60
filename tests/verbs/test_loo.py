import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import genbayes as gb
from genbayes._checks import leave_out
from genbayes._estimation import informing
from tests.assertions import assert_within_mcse
from tests.models import TOY_DATA, fit, line_data, regression, toy, toy_posterior

pytestmark = pytest.mark.slow


def assert_unbiased(compute, exact, runs=8):
    """The Monte Carlo error of a leave-one-out loss is measured by repeating it."""
    values = [compute(key) for key in range(runs)]
    assert_within_mcse(np.mean(values), exact, np.std(values, ddof=1) / np.sqrt(runs))


def exact_toy_loss(y, eta, held_out):
    mean, sd = toy_posterior(np.delete(y, held_out), eta)
    covariance = np.eye(len(held_out)) + sd**2
    return -stats.multivariate_normal.logpdf(y[held_out] - mean, cov=covariance)


@pytest.mark.parametrize(("model", "eta"), [(toy, 0.5), (gb.tempered(toy, 0.25), 2)])
def test_the_toy_at_half_the_rate(model, eta):
    weight = 0.5 / eta
    assert_unbiased(
        lambda key: gb.loo(fit(model, TOY_DATA, eta=eta, rng_key=key)).loss, weight * 5.4067
    )


Y = np.random.default_rng(0).normal(size=40)


def test_at_eta_one_it_is_arvizs():
    result = fit(toy, Y, eta=1)
    ours, theirs = gb.loo(result), az.loo(result.to_arviz(pointwise=True), pointwise=True, reff=1.0)
    np.testing.assert_allclose(-ours.pointwise, theirs.elpd_i, atol=1e-4)
    # ArviZ divides the variance by n − 1, and we by n.
    assert ours.se == pytest.approx(theirs.se * np.sqrt(39 / 40), rel=1e-4)


def test_rows_with_even_weights_need_no_smoothing(monkeypatch):
    result = fit(toy, Y, eta=0.3)
    smoothed = gb.loo(result)
    monkeypatch.setattr(leave_out, "_ALWAYS_SMOOTHED", 0)
    plain = gb.loo(result)
    assert 0 < np.sum(plain.pareto_k == 0) < len(Y)
    np.testing.assert_allclose(plain.pointwise, smoothed.pointwise, atol=1e-3)


def test_an_outlier_is_refitted():
    y = np.array([0, 0, 6.0])
    assert gb.loo(fit(toy, y, eta=1)).refitted[2]
    exact = exact_toy_loss(y, 1, [2])
    assert_unbiased(
        lambda key: np.exp(
            exact - gb.loo(fit(toy, y, eta=1, rng_key=key), rng_key=key).pointwise[2]
        ),
        1,
    )


def test_a_refitted_row_keeps_its_weight():
    y = np.array([0, 0, 6.0])
    plain, weighted = gb.loo(fit(toy, y, eta=1)), gb.loo(fit(gb.tempered(toy, 0.25), y, eta=4))
    assert weighted.refitted[2]
    np.testing.assert_allclose(weighted.pointwise, plain.pointwise / 4, rtol=1e-6)


def test_clusters_are_left_out_whole():
    labels = np.arange(40) % 10
    exact = sum(exact_toy_loss(Y, 0.5, np.flatnonzero(labels == k)) for k in range(10))
    options = {"eta": 0.5, "dependence": gb.Clusters(labels)}
    assert_unbiased(lambda key: gb.loo(fit(toy, Y, rng_key=key, **options)).loss, exact)


def test_serial_rows_are_left_out_with_their_neighbours():
    exact = 0
    for row in range(40):
        mean, sd = toy_posterior(Y[abs(np.arange(40) - row) > 2], 1)
        exact -= stats.norm.logpdf(Y[row], mean, np.hypot(sd, 1))
    options = {"eta": 1, "dependence": gb.Serial(2)}
    assert_unbiased(lambda key: gb.loo(fit(toy, Y, rng_key=key, **options)).loss, exact)


def test_counts_leave_out_one_copy():
    y = np.repeat(TOY_DATA, [2, 0, 3])
    exact = sum(exact_toy_loss(y, 1, [row]) for row in range(5))
    assert_unbiased(
        lambda key: gb.loo(fit(toy, TOY_DATA, eta=1, counts=[2, 0, 3], rng_key=key)).loss, exact
    )


@pytest.mark.parametrize("eta", [0.2, gb.Sandwich()])
def test_a_loss_is_averaged_over_the_exact_refits(eta):
    X, y = line_data(1)
    result = fit(regression, X, y, eta=eta)
    adjustment = np.asarray(result.selection.get("adjustment", np.eye(2)))
    exact = 0
    for row in range(len(y)):
        rest, outcomes = np.delete(X, row, 0), np.delete(y, row)
        precision = 2 * result.eta * adjustment.T @ rest.T @ rest @ adjustment
        exact += (y[row] - X[row] @ np.linalg.lstsq(rest, outcomes)[0]) ** 2
        exact += X[row] @ np.linalg.solve(precision, X[row])
    assert_unbiased(lambda key: gb.loo(fit(regression, X, y, eta=eta, rng_key=key)).loss, exact, 5)


def latent_per_row(y):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("own", dist.Normal(mean, 0.8)), 0.6), obs=y)


def test_a_latent_per_row_is_refitted_up_to_a_cap(monkeypatch):
    result = fit(latent_per_row, Y[:5], eta=1)
    assert gb.loo(result).refitted.all()
    exact = sum(exact_toy_loss(Y[:5], 1, [row]) for row in range(5))
    assert_unbiased(lambda key: gb.loo(result, rng_key=key).loss, exact)
    monkeypatch.setattr(informing, "MAX_REFITS", 4)
    with pytest.raises(ValueError, match="sum it out"):
        gb.loo(result)
    with pytest.raises(ValueError, match="sum it out"):
        fit(latent_per_row, Y[:5], eta=gb.SafeBayes())


def test_a_loss_that_reads_other_rows_is_refused():
    def kernel_loss(act, obs):
        return jnp.mean(jnp.exp(-((obs[:, None] - obs) ** 2)) * (obs - act), 1) * (obs - act)

    X, y = line_data(0, 30)
    with pytest.raises(ValueError, match="reads other rows"):
        gb.loo(fit(regression, X, y, kernel_loss, eta=1))
    with pytest.raises(ValueError, match="reads other rows"):
        gb.estimate(regression, X, y, lambda act, obs: (act - obs - np.roll(obs, 2)) ** 2)
    with pytest.raises(ValueError, match="reads other rows"):
        gb.prequential(regression, X, y, kernel_loss, eta=1)
    for eta in (gb.Sandwich(), gb.InformationMatching(), gb.Coverage(), gb.SafeBayes([1])):
        with pytest.raises(ValueError, match="reads other rows"):
            fit(regression, X, y, kernel_loss, eta=eta)


def test_compare_ranks_fits_by_paired_differences():
    X, y = line_data(0)
    fits = {"flat": fit(regression, X * [1, 0], y, eta=0.3), "line": fit(regression, X, y, eta=0.3)}
    table = gb.compare(fits)
    difference = gb.loo(fits["flat"]).pointwise - gb.loo(fits["line"]).pointwise
    assert list(table.index) == ["line", "flat"]
    np.testing.assert_allclose(table["difference"], [0, difference.sum()])
    np.testing.assert_allclose(table["difference_se"], [0, difference.std() * 200**0.5])


def test_compare_refuses_losses_on_different_scales():
    X, y = line_data(0)
    base = fit(regression, X, y, eta=1)
    others = {
        "losses": fit(regression, X, y, gb.losses.Absolute(), eta=1),
        "observations": fit(regression, X, y[::-1], eta=1),
        "weights": fit(regression, X, y, eta=1, model_kwargs={"weight": 2}),
        "dependence": fit(regression, X, y, eta=1, dependence=gb.Clusters(np.arange(200) // 2)),
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=f"not comparable.*{cause}"):
            gb.compare({"base": base, "other": other})
