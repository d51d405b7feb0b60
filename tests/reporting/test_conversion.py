import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.stats import norm

from tests.assertions import assert_within_mcse

# These tests call ArviZ as a user would, and its own use of other libraries is not ours to mend.
pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning:arviz"),
    pytest.mark.filterwarnings("ignore::FutureWarning:arviz_.*"),
]


def test_groups_carry_plates_labels_statistics_and_the_data(conjugate):
    fit = conjugate.fit(0.5)
    data = fit.to_arviz()
    np.testing.assert_array_equal(data.posterior["theta"], fit.get_samples(True)["theta"])
    assert data.observed_data["y"].sel(unit="unit 7") == 5
    assert {"diverging", "energy", "lp", "n_steps", "step_size"} <= set(data.sample_stats.data_vars)
    assert not hasattr(data, "log_likelihood")

    theta = data.posterior["theta"].values
    losses = -norm.logpdf(conjugate.y[conjugate.kept], theta[..., None]).sum(-1)
    np.testing.assert_allclose(data.sample_stats["lp"], norm.logpdf(theta, 0, 0.5) - 0.5 * losses)


def test_a_loss_factor_keeps_its_real_observations(engel_fit):
    food = engel_fit.to_arviz().observed_data["food"]
    assert food.shape == (235,)
    assert food[0] == pytest.approx(255.8394)


def test_arviz_summarises_and_plots_it(engel_fit):
    data = engel_fit.to_arviz()
    table = az.summary(data, round_to="none")
    np.testing.assert_allclose(table["mean"].astype(float), engel_fit.summary()["mean"])
    az.plot_trace(data)
    az.plot_pair(data)
    assert len(plt.get_fignums()) == 2


def test_arviz_loo_is_exact_for_bayes_and_skips_masked_rows(conjugate):
    data = conjugate.fit(1).to_arviz(pointwise=True)
    assert "unit 3" not in data.log_likelihood["unit"]
    y = conjugate.y[conjugate.kept]
    precision = conjugate.prior_precision + len(y) - 1
    exact = norm.logpdf(y, (y.sum() - y) / precision, np.sqrt(1 + 1 / precision))
    result = az.loo(data, pointwise=True)
    found = result.elpd_i
    # To first order, each row's error is that of the mean of its log likelihood.
    mcse = az.mcse(data.log_likelihood["y"].to_dataset())["y"].values
    assert_within_mcse(found.values, exact, mcse)


def test_tempered_values_are_not_called_a_likelihood(conjugate):
    data = conjugate.fit(0.5).to_arviz(pointwise=True)
    assert not hasattr(data, "log_likelihood")
    theta = data.posterior["theta"].values
    np.testing.assert_allclose(data.loss["y"].sel(unit="unit 7"), -norm.logpdf(5, theta))


def test_a_scan_has_a_time_axis_and_no_likelihood_for_arviz_to_leave_out(scan_fit):
    data = scan_fit.to_arviz(pointwise=True)
    assert not hasattr(data, "log_likelihood")
    assert data.loss["y"].dims == ("chain", "draw", "time")
    residuals = data.observed_data["y"].values - data.posterior["forecast"].values
    np.testing.assert_allclose(data.loss["y"], -norm.logpdf(residuals))
    assert len(az.summary(data, var_names=["slope"])) == 1


def test_clashing_names_are_kept_apart(awkward_fit):
    data, draws = awkward_fit.to_arviz(), awkward_fit.get_samples(True)
    posterior = data.posterior
    for site, name in {"a.b": "a.b", "a/b": "a.b_", "chain": "chain_", "draw": "draw_"}.items():
        np.testing.assert_array_equal(posterior[name], draws[site])
    assert list(posterior["a.pair"]["a.my plate"]) == ["left/top", "ü"]
    assert len(set(posterior["square"].dims)) == 4
    assert "a.pair[ü]" in az.summary(data, var_names=["a.pair", "chain_"]).index


def test_editing_the_export_leaves_the_fit_alone(conjugate):
    fit = conjugate.fit(0.5)
    fit.to_arviz().posterior["theta"].values[:] = np.nan
    assert np.isfinite(fit.get_samples()["theta"]).all()
