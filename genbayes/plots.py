"""One function for each figure. Each takes a result, and returns a Matplotlib figure.

A figure that does not apply to a fit, such as `selection` for a fixed eta, raises a `ValueError`
that says why.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from genbayes._decisions.robustness import WorstCase
from genbayes._fit import Fit, require_fit
from genbayes._reporting.figures import canvas, checks, draws, rate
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


def estimates(fit: Fit, parameters: str | Iterable[str] | None = None) -> Figure:
    """The posterior density of each parameter, with its mean and central 95% interval.

    Parameters
    ----------
    fit
        The result of `gb.fit` or `gb.load`.
    parameters
        Sites, such as "b", or entries, such as "b[0]". The default is all of them, or the six
        whose chains mix worst.
    """
    return draws.estimates(require_fit(fit)._findings, parameters)


def ranks(fit: Fit, parameters: str | Iterable[str] | None = None) -> Figure:
    """Each chain's distribution of ranks, less the uniform one that well-mixed chains would have.

    Chains are thinned to at most 200 draws. `parameters` is as in `estimates`, and the default
    is the four whose chains mix worst.
    """
    return draws.ranks(require_fit(fit)._findings, parameters)


def energy(fit: Fit) -> Figure:
    """Each chain's BFMI, and the spread of NUTS's energy beside that of its changes."""
    return draws.energy(require_fit(fit)._findings)


def selection(fit: Fit) -> Figure:
    """Why the selector chose this eta.

    For `SafeBayes` it shows the total loss at each rate, and for `Coverage` the bootstrap
    coverage, both with two Monte Carlo errors. For `Sandwich` it shows how much each parameter was
    widened, and for `InformationMatching` the rate that each would want for itself.
    """
    return rate.selection(require_fit(fit)._findings)


def width(fit: Fit, parameters: str | Iterable[str] | None = None) -> Figure:
    """The sd that each parameter's posterior should have, over the sd that it has.

    Above 1, intervals are too short to cover. The bars are rough 95% intervals for the noise in
    measuring the sampling spread from one data set. `parameters` is as in `estimates`, and the
    default is the 20 furthest from 1.
    """
    return checks.width(require_fit(fit)._findings, parameters)


def sensitivity(fit: Fit, parameters: str | Iterable[str] | None = None) -> Figure:
    """Each parameter's mean ± 2 sd as eta is multiplied, and as the prior is raised to a power.

    The draws are reweighted, and a curve stops where Pareto smoothing shows that they no longer
    can be. `parameters` is as in `estimates`, and the default is the four that the prior moves
    most.
    """
    return checks.sensitivity(require_fit(fit)._findings, parameters)


def influence(fit: Fit) -> Figure:
    """How far dropping each row would move a posterior mean, for the 1,000 that move one most."""
    return checks.influence(require_fit(fit)._findings)


def predictive(fit: Fit) -> Figure:
    """The distribution function of the observed data, in black, among those of simulated data."""
    return checks.predictive(require_fit(fit)._findings)


def worst_case(result: WorstCase) -> Figure:
    """The worst expected loss of each act against the radius, from `gb.worst_case`.

    The lowest curve at a radius is the best act there. Pass `gb.worst_case` several radii.
    """
    if not isinstance(result, WorstCase):
        raise TypeError(f"Expected the result of gb.worst_case, not a {type(result).__name__}.")
    table = result.to_frame().sort_index()
    figure, axes = canvas.subplots()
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
    figure, axes = canvas.subplots()
    canvas.legend(axes, axes.plot(steps[best], np.transpose(excess)), results)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="step", ylabel=f"total loss above {canvas.literal(best)}")
    return figure
