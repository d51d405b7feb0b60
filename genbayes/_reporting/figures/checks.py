"""The figures of the checks on a posterior: its width, what moves it, and what it predicts."""

import warnings

import numpy as np
from scipy.special import chdtri

from genbayes._checks.findings import Findings
from genbayes._checks.record import FEWEST_DRAWS
from genbayes._checks.width import NARROW_RATIO, WIDE_RATIO, was_checked
from genbayes._reporting.figures import canvas
from genbayes._reporting.names import SAMPLE_DIMS
from genbayes._reporting.ordering import furthest_from_one, most_sensitive

_NAMED_ROWS = 3
_REPLICATES_SHOWN = 40


def _require_total_draws(findings: Findings) -> None:
    canvas.require_draws(findings, -(-FEWEST_DRAWS // findings.record.shape[0]))


def width(findings: Findings, parameters: canvas.Names = None) -> canvas.Figure:
    _require_total_draws(findings)
    if not was_checked(found := findings.check("width")):
        reason = found.attrs.get("reason", "the rows are too few, or read each other")
        raise canvas.NotApplicable(f"The widths could not be checked, because {reason}.")
    table = found.to_dataframe()
    if not (ranked := list(furthest_from_one(table["ratio"]).index)):
        raise canvas.NotApplicable("No refit moved any parameter, so there is no spread to plot.")
    table = table.loc[canvas.chosen(ranked, parameters, canvas.MOST_LINES)]
    freedom, share = table["effective_units"].clip(lower=1), table["prior_share"]
    low, high = (
        np.sqrt((table["ratio"] ** 2 - share) * freedom / chdtri(freedom, 1 - level) + share)
        for level in (0.975, 0.025)
    )
    figure, axes = canvas.listed(list(table.index))
    axes.axvspan(WIDE_RATIO, NARROW_RATIO, color=canvas.GREY, alpha=0.15, linewidth=0)
    axes.axvline(1, color=canvas.GREY, linewidth=1)
    is_inside = table["ratio"].between(WIDE_RATIO, NARROW_RATIO)
    colours = np.where(is_inside, canvas.BLUE, canvas.ORANGE)
    axes.hlines(range(len(table)), low, high, colors=list(colours), linewidth=1)
    axes.scatter(table["ratio"], range(len(table)), color=colours, zorder=3)
    axes.set_xlim(min(0.4, table["ratio"].min() / 1.5), max(2.5, table["ratio"].max() * 1.5))
    canvas.plain_log_axis(axes)
    axes.set_xlabel("sd needed ÷ posterior sd")
    axes.set_title("← too wide", loc="left", fontsize="medium")
    axes.set_title("too narrow →", loc="right", fontsize="medium")
    return figure


def sensitivity(findings: Findings, parameters: canvas.Names = None) -> canvas.Figure:
    _require_total_draws(findings)
    scaled = findings.check("power_scaling")
    ranked = list(most_sensitive(scaled).index)
    if not ranked:
        raise canvas.NotApplicable("The chains never moved, so their draws cannot be reweighted.")
    labels = canvas.chosen(ranked, parameters, 4)
    # ArviZ's version of this figure neither checks its weights nor takes a flat prior.
    rows, height = len(labels), 0.6 + 0.75 * canvas.PANEL_HEIGHT * len(labels)
    figure, grid = canvas.subplots(height, rows, 2, sharex=True, sharey="row", squeeze=False)
    for label, row in zip(labels, grid, strict=True):
        for factor, axes in zip(["data", "prior"], row, strict=True):
            curve = scaled.sel(parameter=label, factor=factor)
            power, mean, sd = (curve[name].values for name in ("power", "mean", "sd"))
            axes.vlines(power, mean - 2 * sd, mean + 2 * sd, canvas.BLUE, alpha=0.35, linewidth=4)
            axes.plot(power, mean, "o-", color=canvas.BLUE, markersize=3)
            axes.axhline(mean[power == 1].item(), color=canvas.GREY, linewidth=0.8, linestyle=":")
        row[0].set_ylabel(canvas.literal(label))
    for axes, label in zip(grid[-1], ["multiple of η", "power of the prior"], strict=True):
        axes.set(xscale="log", xlim=(0.45, 2.2), xlabel=label)
        axes.set_xticks([0.5, 1, 2], ["½", "1", "2"])
        axes.minorticks_off()
    return figure


def influence(findings: Findings) -> canvas.Figure:
    _require_total_draws(findings)
    rows = findings.check("influence")
    position, size = rows["position"].values, abs(rows["shift"].values)
    figure, axes = canvas.subplots(2.6)
    axes.vlines(position, 0, size, color=canvas.BLUE, linewidth=1)
    axes.plot(position[:_NAMED_ROWS], size[:_NAMED_ROWS], "o", color=canvas.BLUE, markersize=4)
    is_joined = bool((rows["row"] != position).any())
    for row in rows.to_dataframe()[:_NAMED_ROWS].itertuples():
        label = canvas.literal(f"{row.site}[{row.row}]" if is_joined else row.row)
        top = row.position, abs(row.shift)
        axes.annotate(label, top, (4, 2), textcoords="offset points", fontsize="small")
    axes.update_datalim([(0, 0), (rows.attrs["rows"] - 1, 1.1 * size[0])])
    axes.autoscale_view()
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("row, one site after another" if is_joined else "row")
    axes.set(ylabel="largest shift, in posterior sds", ylim=(0, None))
    return figure


def predictive(findings: Findings) -> canvas.Figure:
    replicates = findings.check("replicates")
    if "quantiles" not in replicates:
        raise canvas.NotApplicable(replicates.attrs["reason"])
    observed, simulated = np.split(replicates["quantiles"].values, [1], axis=1)
    low, high = observed.min(2, keepdims=True), observed.max(2, keepdims=True)
    margin = np.where(high > low, 0.25 * (high - low), 1)
    # A heavy tail would squeeze the data into a corner, so it is gathered just outside the frame.
    simulated = np.clip(simulated, low - 1.1 * margin, high + 1.1 * margin)
    groups = {
        "posterior_predictive": canvas.anonymous(simulated[:, None], [*SAMPLE_DIMS, "level"]),
        "observed_data": canvas.anonymous(observed[:, 0], ["level"]),
    }
    with warnings.catch_warnings():
        # ArviZ has sharper checks to suggest for binary data, but this one is still valid.
        warnings.filterwarnings("ignore", ".*binary", UserWarning)
        figure = canvas.by_arviz(
            "plot_ppc_dist",
            groups,
            len(observed),
            kind="ecdf",
            num_samples=_REPLICATES_SHOWN,
            visuals={
                "predictive_dist": {"color": canvas.BLUE, "alpha": 0.15},
                "remove_axis": False,
            },
            col_wrap=2,
        )
    for axes, *limits in zip(figure.axes, (low - margin).flat, (high + margin).flat, strict=False):
        axes.set(xlim=limits, ylabel="share at or below")
    return canvas.name_panels(figure, replicates["site"].values)
