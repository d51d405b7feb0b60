"""The evidence on which a selector chose eta."""

from typing import Any

import numpy as np

from genbayes._checks.findings import Findings
from genbayes._rates.selector import Chart
from genbayes._reporting.figures import canvas
from genbayes._reporting.ordering import furthest_from_one

# A rate this many times worse than the runner-up would flatten the rest, so the axis turns to logs.
_FLATTENING = 30


def _over_rates(chart: Chart, errors: Any, eta: float) -> canvas.Figure:
    figure, axes = canvas.subplots()
    values = chart.values
    axes.errorbar(values.index, values, 2 * errors, marker="o", markersize=4, color=canvas.BLUE)
    axes.axvline(eta, color=canvas.ORANGE, linestyle="--", label=f"chosen: {eta:.3g}")
    canvas.plain_log_axis(axes)
    axes.set(xlabel="learning rate η", ylabel=chart.label)
    axes.legend(frameon=False)
    if chart.reference is not None:
        axes.axhline(chart.reference, color=canvas.GREY, linewidth=1)
    elif values.max() > _FLATTENING * (close := values[values > 0].min()):
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(close)))
        axes.yaxis.set_major_formatter("{x:g}")
    return figure


def _by_parameter(chart: Chart, reference: float) -> canvas.Figure:
    shown = reference * furthest_from_one(chart.values / reference)[: canvas.MOST_LINES]
    figure, axes = canvas.listed(list(shown.index))
    axes.hlines(range(len(shown)), reference, shown, color=canvas.BLUE, linewidth=1)
    axes.plot(shown, range(len(shown)), "o", color=canvas.BLUE)
    axes.axvline(reference, color=canvas.ORANGE, linestyle="--")
    axes.set_xlim(min(reference / 2, shown.min() / 1.2), max(reference * 2, shown.max() * 1.2))
    canvas.plain_log_axis(axes)
    axes.set_xlabel(chart.label)
    return figure


def selection(findings: Findings) -> canvas.Figure:
    record = findings.record
    if (chart := record.selector._chart(record.eta, record.selection)) is None:
        raise canvas.NotApplicable(
            "There is no evidence to plot: this eta was not chosen from the data, or its selector "
            "has no figure. To see what it does to the estimates, use gb.plots.sensitivity(fit)."
        )
    if chart.errors is None:
        return _by_parameter(chart, chart.reference or 1)
    return _over_rates(chart, chart.errors, record.eta)
