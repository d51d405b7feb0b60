"""One rate, from the ratio of the loss's curvature to its variability."""

from dataclasses import dataclass

import numpy as np

from genbayes._estimation.godambe import godambe, require_full_rank
from genbayes._estimation.identification import identification_of
from genbayes._estimation.pilot import pilot
from genbayes._estimation.problem import Choice, Problem, Selector, check_option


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
        if self.variant == "invariant":
            return matched(problem, rng)
        information = godambe(problem, identification_of(problem), rng)
        require_full_rank(problem, information.whitened)
        evidence = information.evidence(problem.target.names)
        precision = np.linalg.inv(information.covariance)
        return Choice(np.trace(precision) / np.trace(evidence["sensitivity"].values), evidence)


def matched(problem: Problem, rng: np.random.Generator, *, roughly: bool = False) -> Choice:
    """The invariant rate, at the loss's minimum if it has one, and otherwise over pilot draws."""
    identification, names = identification_of(problem), problem.target.names
    if identification.is_regular:
        information = godambe(problem, identification, rng)
        return Choice(information.eta, information.evidence(names))
    found = pilot(problem, rng, roughly=roughly)
    return Choice(found.eta, found.evidence(names), near=found.draws.ensemble)
