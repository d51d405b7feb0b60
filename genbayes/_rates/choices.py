"""What users may pass as `eta`: a selector, or a number, which is the simplest selector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._model.tempering import check_eta
from genbayes._rates.selector import Choice, Selector

_CHOICES = """\
  eta=0.5                       you know the rate
  eta=gb.SafeBayes()            you predict, and the model may be wrong
  eta=gb.Sandwich()             you report intervals; corrects each parameter's width
  eta=gb.InformationMatching()  you want one scalar rate, at once
  eta=gb.Coverage(level=0.95)   you want one scalar rate, tuned by the bootstrap
  eta=gb.Coarsened(alpha)       you trust the model only to the resolution of alpha rows"""


@dataclass(frozen=True)
class Fixed(Selector):
    eta: float
    _origin = "fixed"

    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice:
        return Choice(self.eta)

    def __repr__(self) -> str:
        return "fixed"

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        return "The rate was fixed, not chosen from the data."


def as_selector(eta: Any) -> Selector:
    if eta is None:
        raise TypeError(f"eta has no default, because no value suits every purpose:\n{_CHOICES}")
    if isinstance(eta, type | str):
        raise TypeError(f"eta must be a number or a selector, not {eta!r}:\n{_CHOICES}")
    if isinstance(eta, Selector):
        return eta
    check_eta(eta)
    return Fixed(float(eta))
