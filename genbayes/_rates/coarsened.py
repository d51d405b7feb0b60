"""The coarsened posterior."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._rates.selector import Choice, Selector


@dataclass(frozen=True)
class Coarsened(Selector):
    """Trust the model only to the resolution of `alpha` observations: eta = α / (α + n).

    n counts the rows, or the clusters or items where `dependence` declares them. The rate is from
    Miller and Dunson (2019), "Robust Bayesian inference via coarsening".

    Examples
    --------
    >>> import genbayes as gb
    >>> gb.Coarsened(100)
    Coarsened(alpha=100)
    """

    alpha: float

    _may_be_wide = True

    def __post_init__(self) -> None:
        if not (isinstance(self.alpha, Real) and 0 < self.alpha < np.inf):
            raise ValueError(f"alpha must be a positive, finite number, not {self.alpha!r}.")

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        size = problem.design.num_units
        evidence = xr.Dataset({"alpha": self.alpha, "n": size})
        return Choice(self.alpha / (self.alpha + size), evidence)

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return (
            "The rate is α / (α + n), which trusts the model to the resolution of "
            f"α = {evidence['alpha'].item():g} of its n = {evidence['n'].item()} observations."
        )
