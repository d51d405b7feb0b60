"""The numbers that the figures show, read back from the figures and checked against theory."""

import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from arviz_stats import psense
from arviz_stats.base import array_stats
from matplotlib.text import Text
from scipy.stats import norm

import genbayes as gb
from tests.assertions import assert_within_mcse

pytestmark = pytest.mark.slow


def shown_texts(figure):
    """The strings of a figure once it is drawn, which raises if one is taken for a bad formula."""
    figure.canvas.draw()
    return {text.get_text().replace(r"\$", "$") for text in figure.findobj(Text)}


def mcse_of_mean(values):
    return array_stats.mcse(values, chain_axis=0, draw_axis=1)


def test_importing_genbayes_imports_no_plotting_library():
    check = "import genbayes, sys; print([m for m in sys.modules if m[:5] in ('matpl', 'arviz')])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"


@pytest.mark.parametrize("column", [0, 1], ids=["eta", "prior"])
def test_sensitivity_follows_the_conjugate_posterior(conjugate, column):
    fit = conjugate.fit(0.5)
    axes = gb.plots.sensitivity(fit).axes[column]
    power, mean = axes.lines[0].get_data()
    reached = np.isfinite(mean)
    assert reached[2:].all()
    sd = np.array([np.ptp(bar[:, 1]) / 4 for bar in axes.collections[0].get_segments() if len(bar)])
    power, mean = power[reached], mean[reached]
    exact_mean, exact_sd = conjugate.moments(*[(0.5 * power, 1), (0.5, power)][column])

    theta = fit.get_samples(True)["theta"][..., None]
    weights = norm.pdf(theta, exact_mean, exact_sd) / norm.pdf(theta, *conjugate.moments(0.5))
    assert_within_mcse(mean, exact_mean, mcse_of_mean(weights * (theta - exact_mean)))
    squares = (theta - exact_mean) ** 2 - exact_sd**2
    assert_within_mcse(sd**2, exact_sd**2, mcse_of_mean(weights * squares))


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz_.*")
def test_sensitivity_is_arvizs_for_the_tempered_likelihood(conjugate):
    fit = conjugate.fit(0.5)
    theta = xr.Dataset({"theta": fit.to_arviz().posterior["theta"]})
    log_likelihood = sum(-((y - theta) ** 2) / 2 for y in conjugate.y[conjugate.kept])
    groups = {"log_prior": -2 * theta**2, "log_likelihood": 0.5 * log_likelihood}
    tree = xr.DataTree.from_dict({"posterior": theta, **groups})
    theirs = [psense(tree, group=group)["theta"].item() for group in ("prior", "likelihood")]
    # The two smooth the tails of nearly equal weights in slightly different ways.
    np.testing.assert_allclose(
        fit._findings.check("power_scaling")["sensitivity"][:, 0], theirs, rtol=0.02
    )


def test_sensitivity_stops_where_reweighting_fails(funnel_fit):
    power, mean = gb.plots.sensitivity(funnel_fit).axes[1].lines[0].get_data()
    assert np.isfinite(mean[power == 1]).all()
    assert np.isnan(mean[[0, -1]]).all()


def test_influence_is_the_conjugate_shift_and_skips_masked_rows(conjugate):
    fit = conjugate.fit(0.5)
    stems = np.array(gb.plots.influence(fit).axes[0].collections[0].get_segments())
    rows, heights = stems[:, 1, 0].astype(int), stems[:, 1, 1]
    assert rows[0] == 7
    assert set(rows) == set(np.flatnonzero(conjugate.kept))

    mean, sd = conjugate.moments(0.5)
    exact = 0.5 * sd * (mean - conjugate.y[rows])
    theta = fit.get_samples(True)["theta"][:, ::2, None]
    losses = 0.5 * (theta - conjugate.y[rows]) ** 2 / 2
    mcse = mcse_of_mean((theta - mean) / sd * (losses - losses.mean((0, 1))))
    assert_within_mcse(heights, abs(exact), mcse)
    assert fit._findings.check("influence")["shift"][0] < 0


def test_width_is_the_conjugate_ratio(conjugate):
    fit, y = conjugate.fit(0.5), conjugate.y[conjugate.kept]
    ratio = gb.plots.width(fit).axes[0].collections[-1].get_offsets()[0, 0]
    sd = conjugate.moments(0.5)[1]
    sampling = sd**2 * 0.5**2 * len(y) * y.var(ddof=1)
    # The sampling variance comes from at least 32 refits.
    exact, error = sampling + sd**2 * conjugate.prior_precision, sampling * np.sqrt(2 / 32)
    assert_within_mcse(ratio**2, exact, error)


def test_predictive_check_simulates_the_unmasked_rows(conjugate):
    fit, y = conjugate.fit(1), conjugate.y[conjugate.kept]
    observed_curve = gb.plots.predictive(fit).axes[0].lines[-1].get_xdata()
    assert (observed_curve.min(), observed_curve.max()) == pytest.approx((y.min(), 5))
    observed, *simulated = (
        fit._findings.check("replicates")["value"].sel(site="y", statistic="mean").values
    )
    assert observed == pytest.approx(y.mean())
    mean, sd = conjugate.moments(1)
    spread, count = np.sqrt(sd**2 + 1 / len(y)), len(simulated)
    assert_within_mcse(np.mean(simulated), mean, spread / np.sqrt(count))
    assert_within_mcse(np.std(simulated), spread, spread / np.sqrt(2 * count))


@pytest.mark.parametrize("change", ["array", "number", "deletion"])
def test_predictive_check_refuses_a_model_whose_globals_changed(change):
    world = {"x": np.linspace(0, 1, 10), "sd": 1.0}

    def line(y):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(slope * world["x"], world["sd"]), obs=y)

    fit = gb.fit(line, np.arange(10) / 10, eta=1, num_samples=50, progress_bar=False)
    if change == "array":
        world["x"] += 1
    elif change == "number":
        world["sd"] = 2.0
    else:
        del world["x"]
    with pytest.raises(ValueError, match="no longer computes"):
        gb.plots.predictive(fit)


def test_predictive_check_does_not_pass_off_a_scans_data_as_simulated(scan_fit):
    with pytest.raises(ValueError, match="No data site can be simulated"):
        gb.plots.predictive(scan_fit)


def test_predictive_check_is_not_made_from_a_frequency_table(conjugate):
    with pytest.raises(ValueError, match="counts="):
        gb.plots.predictive(conjugate.fit(1, counts=(2,) * 30))


def test_selection_shows_each_selectors_evidence(conjugate, engel_fit):
    fit = conjugate.fit(gb.SafeBayes(grid=[1, 0.5, 0.25]))
    rates, excess = gb.plots.selection(fit).axes[0].lines[0].get_data()
    assert list(rates) == [0.25, 0.5, 1]
    assert rates[excess == 0] == fit.eta

    # Coverage cannot be reached while the prior pulls away from the estimate.
    centred = conjugate.y - conjugate.y[conjugate.kept].mean(), conjugate.kept
    fit = gb.fit(conjugate.model, *centred, eta=gb.Coverage(0.8, 50), progress_bar=False)
    rates, coverage = gb.plots.selection(fit).axes[0].lines[0].get_data()
    assert coverage[np.argmin(abs(rates - fit.eta))] >= 0.8 > coverage[-1]

    # With one parameter, the rate that suits it is the chosen one.
    fit = conjugate.fit(gb.InformationMatching())
    assert gb.plots.selection(fit).axes[0].lines[0].get_xdata() == pytest.approx([fit.eta])

    assert {"a", "b"} <= shown_texts(gb.plots.selection(engel_fit))
    with pytest.raises(ValueError, match="not chosen from the data"):
        gb.plots.selection(conjugate.fit(1))


@pytest.mark.parametrize("name", ["estimates", "ranks", "width", "sensitivity"])
def test_names_stay_text(awkward_fit, name):
    wanted = [r"$\frac{$", "chain", "a/pair"]
    texts = shown_texts(getattr(gb.plots, name)(awkward_fit, wanted))
    assert {r"$\frac{$", "chain", "a/pair[0]", "a/pair[1]"} <= texts


def test_a_rank_plot_of_two_chains_has_a_scale_on_which_they_could_differ(awkward_fit):
    # By the Dvoretzky–Kiefer–Wolfowitz bound, 100 draws stray by 0.3 with chance below 1e-7.
    assert max(gb.plots.ranks(awkward_fit).axes[0].get_ylim()) < 0.3


def test_wrong_arguments_are_explained(engel_fit, funnel_fit):
    with pytest.raises(ValueError, match=r"no parameter 'c'.*'a', 'b'"):
        gb.plots.estimates(engel_fit, "c")
    with pytest.raises(ValueError, match="not 999"):
        gb.plots.estimates(funnel_fit, "effect")
    with pytest.raises(TypeError, match=r"result of gb\.fit"):
        gb.plots.energy(engel_fit.to_arviz())
    with pytest.raises(TypeError, match=r"result of gb\.worst_case"):
        gb.plots.worst_case(engel_fit)


def test_worst_case_curve_is_that_of_two_outcomes():
    """Under a fair coin, a loss of 1 can be given chance p at a radius of log 2 − entropy(p)."""
    chance = np.array([0.9, 0.5, 0.7])
    radius = np.log(2) + chance * np.log(chance) + (1 - chance) * np.log(1 - chance)
    result = gb.worst_case({"_$bet_$": np.arange(1000) % 2, "pay": 0.8}, np.maximum(radius, 0))
    figure = gb.plots.worst_case(result)
    bet, pay = figure.axes[0].lines
    np.testing.assert_allclose(bet.get_ydata(), [0.5, 0.7, 0.9])
    np.testing.assert_allclose(pay.get_ydata(), 0.8)
    assert {"_$bet_$", "pay"} <= shown_texts(figure)


def test_prequential_differences_end_at_the_gap_between_totals(conjugate):
    def run(eta, **options):
        data = conjugate.y, conjugate.kept
        return gb.prequential(conjugate.model, *data, eta=eta, progress_bar=False, **options)

    results = {"$timid_$": run(0.001), "Bayes": run(1)}
    figure = gb.plots.prequential(results)
    timid, bayes = figure.axes[0].lines
    gap = results["$timid_$"].total - results["Bayes"].total
    assert timid.get_ydata()[-1] == pytest.approx(gap)
    assert not bayes.get_ydata().any()
    assert "$timid_$" in shown_texts(figure)
    with pytest.raises(ValueError, match="same start="):
        gb.plots.prequential({**results, "late": run(1, start=5)})
    with pytest.raises(TypeError, match="at least two"):
        gb.plots.prequential(results["Bayes"])
