"""One rate, from the ratio of the loss's curvature to its variability."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from genbayes._estimation.godambe import godambe
from genbayes._estimation.identification import identification_of
from genbayes._estimation.pilot import Pilot, minimum_or_pilot
from genbayes._estimation.problem import Problem
from genbayes._estimation.widening import doubts, full_rank
from genbayes._rates.selector import Chart, Choice, Selector
from genbayes._sampling.search.whitening import inverse_of
from genbayes._scoring.settings import check_option


@dataclass(frozen=True)
class InformationMatching(Selector):
    """One rate that gives the posterior the estimate's sampling spread, on average.

    With H the Hessian of the total loss and J the covariance of its gradient, eta = d / tr(H⁻¹J)
    for d parameters. In a hierarchy it is 1 / mean(Jⱼⱼ / Hⱼⱼ), averaged over pilot draws. One rate
    cannot fit every parameter; `Sandwich` can.

    Parameters
    ----------
    variant
        "invariant" is the rate above, which no linear change of parameters alters. "trace" is tr(H
        J⁻¹ H) / tr(H) (Lyddon, Holmes and Walker 2019), which depends on the parameters' units.

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.InformationMatching()
    InformationMatching(variant='invariant')
    """

    variant: str = "invariant"

    _calibrates = True

    def __post_init__(self) -> None:
        check_option("variant", self.variant, ("invariant", "trace"))

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        if self.variant == "invariant":
            return matching_rate(problem, rng)
        information = godambe(problem, identification_of(problem), rng)
        evidence, inverse = information.evidence(), inverse_of(information.frame.basis)
        precision = inverse.T @ np.linalg.inv(full_rank(information.variance)) @ inverse
        eta = np.trace(precision) / np.trace(evidence["sensitivity"].values)
        return Choice(eta, evidence, doubts(information))

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return (
            "This one rate gives the posterior the sampling spread of the estimate, on average "
            "over the parameters."
        )

    @staticmethod
    def _chart(eta: float, evidence: xr.Dataset) -> Chart:
        if "variability_ratio" in evidence:
            own_rates = 1 / evidence["variability_ratio"].to_series()
        else:
            at_rate_one = np.diag(np.linalg.inv(evidence["sensitivity"].values))
            own_rates = at_rate_one / evidence["std_error"].to_series() ** 2
        caption = (
            "The dashed line is the chosen rate. A parameter to the left of it comes out too "
            "narrow, and one to the right too wide; gb.Sandwich() corrects each."
        )
        label = "the rate that suits each parameter"
        return Chart(label.capitalize(), label, caption, own_rates, reference=eta)


def matching_rate(problem: Problem, rng: np.random.Generator, *, roughly: bool = False) -> Choice:
    """The invariant rate, at the loss's minimum if it has one, and otherwise over pilot draws."""
    found = minimum_or_pilot(problem, identification_of(problem), rng, roughly=roughly)
    if isinstance(found, Pilot):
        return Choice(found.eta, found.evidence(problem.target.names), near=found.draws.warm_start)
    return Choice(found.eta, found.evidence(), doubts(found))
