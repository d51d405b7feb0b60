"""What a fit is made of: arrays that need no model, and the posterior for whatever does."""

import math
import platform
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from genbayes._estimation.problem import Problem
from genbayes._model.target import entry_names
from genbayes._model.weighting.objective import Weighting
from genbayes._rates.selector import Selector
from genbayes._sampling.engine import Draws, Engine
from genbayes._sampling.numerics import numerics

# On large data, the Monte Carlo error of so many draws is far below the sampling error of a check.
_ENOUGH_DRAWS = 1000
_AFFORDABLE_TERMS = 100_000_000
_PACKAGES = ("genbayes", "jax", "numpyro", "numpy", "arviz-stats")
# With fewer draws than this, a check that reweights them or takes a covariance is mostly noise.
FEWEST_DRAWS = 100
# A table of influences, with a row for each row of the data, may have this many entries.
_MAX_INFLUENCES = 25_000_000


def entries(samples: dict[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """A label for each entry of each site, and the draws, shaped (chain, draw, entry)."""
    labels = [label for name, x in samples.items() for label in entry_names(name, x.shape[2:])]
    columns = [x.reshape(*x.shape[:2], -1) for x in samples.values()]
    return labels, np.concatenate(columns, 2, dtype=float)


@dataclass(frozen=True)
class Record:
    """All of a fit that is plain data, and so can be saved and loaded.

    `samples` and `statistics` are shaped (chain, draw, ...). `rate` is the selector as text.
    """

    model: str
    kind: str
    rows: str
    rate: str
    selector: type[Selector]
    engine: type[Engine]
    eta: float
    seed: int
    parameters: list[str]
    samples: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    selection: xr.Dataset
    notices: list[str]
    dims: dict[str, list[str]]
    coords: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of chains, and of draws in each."""
        return self.samples[self.parameters[0]].shape[:2]

    def entries(self) -> tuple[list[str], np.ndarray]:
        return entries({name: self.samples[name] for name in self.parameters})


@dataclass(frozen=True)
class Saved:
    """What a file holds in place of a `Posterior`: all that was worked out from the model."""

    observed: dict[str, np.ndarray]
    checks: dict[str, xr.Dataset]
    versions: dict[str, str]


@dataclass(frozen=True)
class Posterior:
    """The model as it was when fitted, the posterior that was sampled, and its draws."""

    problem: Problem
    eta: float
    weighting: Weighting
    draws: Draws

    @cached_property
    @numerics()
    def observed(self) -> dict[str, np.ndarray]:
        """What each data site observed, masked entries included. A bare factor observes nothing."""
        target = self.problem.target
        found = zip(target.sites, target.entry("observed", self.draws.flat[0]), strict=True)
        return {site.name: np.asarray(values) for site, (values, _, _) in found if values.size}

    @property
    def versions(self) -> dict[str, str]:
        return {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}

    @property
    def thinned(self) -> np.ndarray:
        """As many of the draws as a pass over all the rows can afford."""
        return self.draws.flat[self.thinning()]

    def thinning(self, most: float = np.inf) -> slice:
        """At most `most` of the draws, evenly spaced, and fewer if each costs very many rows."""
        most = min(most, max(_ENOUGH_DRAWS, _AFFORDABLE_TERMS / self.problem.target.num_rows))
        return slice(None, None, math.ceil(len(self.draws.flat) / most))

    def affordable_columns(self, size: int) -> np.ndarray:
        """Evenly spaced indexes of as many of `size` parameters as can be checked on every row."""
        target = self.problem.target
        count = int(np.clip(_MAX_INFLUENCES // max(target.num_rows, target.size), 1, size))
        return np.linspace(0, size - 1, count).astype(int)

    def row_blocks(self) -> dict[range, list[str]]:
        """Each run of rows, with the data sites that share it."""
        blocks: dict[range, list[str]] = {}
        for site in self.problem.target.sites:
            blocks.setdefault(range(site.rows.start, site.rows.stop), []).append(site.name)
        return blocks

    def influence(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        """Points, and a rate for a row's loss at them, that show how the row moves these draws."""
        adjustment = self.weighting.adjustment
        points, multiple = (z, 1.0) if adjustment is None else adjustment.influence(z)
        return points, self.eta * multiple

    @property
    def influence_rate(self) -> float:
        return self.influence(self.draws.flat[:1])[1]
