"""One function for each figure. Each takes a result, and returns a Matplotlib figure.

A figure that does not apply to a fit, such as `selection` for a fixed eta, raises a `ValueError`
that says why.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from genbayes._decisions.robustness import WorstCase
from genbayes._reporting.figures import canvas
from genbayes._reporting.figures.checks import influence, predictive, sensitivity, width
from genbayes._reporting.figures.draws import energy, estimates, ranks
from genbayes._reporting.figures.rate import selection
from genbayes._verbs.prequential import Prequential

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "energy",
    "estimates",
    "influence",
    "predictive",
    "prequential",
    "ranks",
    "selection",
    "sensitivity",
    "width",
    "worst_case",
]


def worst_case(result: WorstCase) -> Figure:
    """The worst expected loss of each act against the radius, from `gb.worst_case`.

    The lowest curve at a radius is the best act there. Pass `gb.worst_case` several radii.
    """
    if not isinstance(result, WorstCase):
        raise TypeError(f"Expected the result of gb.worst_case, not a {type(result).__name__}.")
    table = result.to_frame().sort_index()
    figure, axes = canvas.single()
    lines = axes.plot(table.index.to_numpy(), table.to_numpy(), marker="o", markersize=3)
    axes.set(xlabel="Kullback–Leibler radius, in nats", ylabel="worst expected loss")
    if result.acts is not None:
        canvas.legend(axes, lines, result.acts)
    return figure


def prequential(results: Mapping[Any, Prequential]) -> Figure:
    """The running total of each model's one-step-ahead loss, less that of the best in the end.

    A steady climb is a model that predicts worse throughout, and a jump is one surprising row.

    Parameters
    ----------
    results
        Two or more results of `gb.prequential`, by name. They must apply one loss to the same rows.
    """
    is_dict = isinstance(results, Mapping) and len(results) > 1
    if not (is_dict and all(isinstance(result, Prequential) for result in results.values())):
        raise TypeError(
            "Differences need a dict of at least two results of gb.prequential: "
            "gb.plots.prequential({'a': a, 'b': b})."
        )
    steps = {name: range(r.start, r.start + len(r.pointwise)) for name, r in results.items()}
    if len(set(steps.values())) > 1:
        raise ValueError(
            f"The results score different steps, {steps}, so their totals are not comparable. "
            "Give gb.prequential the same rows and the same start= for each."
        )
    best = min(results, key=lambda name: results[name].total)
    excess = [np.cumsum(r.pointwise - results[best].pointwise) for r in results.values()]
    figure, axes = canvas.single()
    canvas.legend(axes, axes.plot(steps[best], np.transpose(excess)), results)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="step", ylabel=f"total loss above {canvas.literal(best)}")
    return figure
