"""One rate, from the ratio of the loss's curvature to its variability."""

from dataclasses import dataclass

import numpy as np

from genbayes._rates.godambe import godambe, require_full_rank
from genbayes._rates.pilot import pilot
from genbayes._rates.problem import Choice, Problem, Selector, check_option
from genbayes._rates.structure import structure_of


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

    def __post_init__(self) -> None:
        check_option("variant", self.variant, ("invariant", "trace"))

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        structure, names = structure_of(problem), problem.target.names
        if self.variant == "invariant" and not structure.is_regular:
            found = pilot(problem, rng)
            return Choice(found.eta, found.evidence(names), near=found.draws.ensemble)
        information = godambe(problem, structure, rng)
        evidence, eta = information.evidence(names), information.eta
        if self.variant == "trace":
            require_full_rank(problem, information.whitened)
            precision = np.linalg.inv(information.covariance)
            eta = np.trace(precision) / np.trace(evidence["sensitivity"].values)
        return Choice(eta, evidence)
