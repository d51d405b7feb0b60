"""The evidence on which a selector chose eta."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._reporting.figures import canvas
from genbayes._reporting.ordering import furthest_from_one

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from genbayes._fit import Fit

_MOST_LINES = 20


def _over_rates(eta: float, curve: xr.DataArray, error: xr.DataArray) -> tuple[Figure, Axes]:
    figure, axes = canvas.single()
    axes.errorbar(curve["eta"], curve, 2 * error, marker="o", markersize=4, color=canvas.BLUE)
    axes.axvline(eta, color=canvas.ORANGE, linestyle="--", label=f"chosen: {eta:.3g}")
    canvas.plain_log_scale(axes)
    axes.set_xlabel("learning rate η")
    axes.legend(frameon=False)
    return figure, axes


def _safe_bayes(evidence: xr.Dataset, eta: float) -> Figure:
    finite = evidence.where(np.isfinite(evidence["loss"])).sortby("eta")
    excess = finite["loss"] - finite["loss"].min()
    figure, axes = _over_rates(eta, excess, finite["mcse"])
    # The contest is among the best few rates, which the worst would flatten on a linear scale.
    if excess.max() > 30 * (close := float(excess.where(excess > 0).min())):
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(close)))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel("total loss, above the least")
    return figure


def _coverage(evidence: xr.Dataset, eta: float) -> Figure:
    coverage = evidence["coverage"]
    figure, axes = _over_rates(
        eta, coverage, (coverage * (1 - coverage) / evidence.replicates) ** 0.5
    )
    axes.axhline(evidence.level, color=canvas.GREY, linewidth=1)
    axes.set_ylabel("bootstrap coverage")
    return figure


def _own_rates(evidence: xr.Dataset) -> pd.Series:
    """The rate that would give each parameter, taken alone, its sampling spread."""
    if "variability_ratio" in evidence:
        return 1 / evidence["variability_ratio"].to_series()
    at_rate_one = np.diag(np.linalg.inv(evidence["sensitivity"].values))
    return at_rate_one / evidence["std_error"].to_series() ** 2


def _by_parameter(values: pd.Series, reference: float, label: str) -> Figure:
    shown = reference * furthest_from_one(values / reference)[:_MOST_LINES]
    figure, axes = canvas.listed(list(shown.index))
    axes.hlines(range(len(shown)), reference, shown, color=canvas.BLUE, linewidth=1)
    axes.plot(shown, range(len(shown)), "o", color=canvas.BLUE)
    axes.axvline(reference, color=canvas.ORANGE, linestyle="--")
    axes.set_xlim(min(reference / 2, shown.min() / 1.2), max(reference * 2, shown.max() * 1.2))
    canvas.plain_log_scale(axes)
    axes.set_xlabel(label)
    return figure


def selection(fit: Fit) -> Figure:
    """Why the selector chose this eta.

    For `SafeBayes` it shows the total loss at each rate, and for `Coverage` the bootstrap
    coverage, both with two Monte Carlo errors. For `Sandwich` it shows how much each parameter was
    widened, and for `InformationMatching` the rate that each would want for itself.
    """
    canvas.require_fit(fit)
    evidence = fit.selection
    if "loss" in evidence:
        return _safe_bayes(evidence, fit.eta)
    if "coverage" in evidence:
        return _coverage(evidence, fit.eta)
    if "widening" in evidence:
        return _by_parameter(evidence["widening"].to_series(), 1, "adjusted sd ÷ sd at η alone")
    if "parameter" in evidence.dims:
        return _by_parameter(_own_rates(evidence), fit.eta, "the rate that suits each parameter")
    raise canvas.NotApplicable(
        "This eta was not chosen from the data, so there is no evidence to plot. To see what it "
        "does to the estimates, use gb.plots.sensitivity(fit)."
    )
