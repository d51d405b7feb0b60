"""What a way of choosing eta gives back, and how it describes itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._model.weighting.adjustments import Adjustment


@dataclass(frozen=True)
class Choice:
    """A learning rate, the evidence for it, and the engine's warm start if one is at hand."""

    eta: float
    evidence: xr.Dataset = field(default_factory=xr.Dataset)
    notices: tuple[str, ...] = ()
    adjustment: Adjustment | None = None
    near: Any = None


class Chart(NamedTuple):
    """A figure of the evidence, as plain numbers, with a line at `reference` if there is one.

    With `errors`, the `values` are indexed by rate and drawn as a curve. Without, they are indexed
    by parameter and drawn as distances from the reference.
    """

    title: str
    label: str
    caption: str
    values: pd.Series
    errors: pd.Series | None = None
    reference: float | None = None


class Selector(ABC):
    """A way of choosing eta. The protocol is private.

    Its descriptions read only the rate and the evidence, so that a loaded fit has them too.
    """

    # Whether the rate is meant to make intervals cover, so that a fit must be checked to be sound.
    _calibrates = False
    # Whether intervals may be wider than the sampling spread on purpose.
    _may_be_wide = False
    # Whether the result is a plain rate, which means the same on any subset of the rows.
    _is_one_rate = True
    # The few words that follow the rate, with a place for the selector as text.
    _origin = "from {}"

    @abstractmethod
    def _choose(self, problem: Problem, rng: np.random.Generator) -> Choice: ...

    def _review(self, problem: Problem, choice: Choice, z: np.ndarray) -> list[str]:
        """Further notices, if the final draws `z` belie what the choice took for granted."""
        return []

    @classmethod
    def _explanation(cls, evidence: xr.Dataset) -> str:
        """A sentence or two for the report."""
        return "The rate was chosen from the data, by the selector named above."

    @staticmethod
    def _remarks(evidence: xr.Dataset) -> list[str]:
        """What a reader of the estimates should know, though nothing is wrong."""
        return []

    @staticmethod
    def _chart(eta: float, evidence: xr.Dataset) -> Chart | None:
        return None
