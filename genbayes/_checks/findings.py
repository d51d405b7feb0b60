"""All that is known about one fit's draws, each part worked out when it is first asked for."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._checks.convergence import convergence_notices, summarise
from genbayes._checks.influence import influential_rows
from genbayes._checks.plateau import plateau_check, plateau_notices
from genbayes._checks.power_scaling import power_scaling
from genbayes._checks.record import Posterior, Record, Saved
from genbayes._checks.replication import replicated_data
from genbayes._checks.smoothness.check import smoothness_check, smoothness_notices
from genbayes._checks.width import width_check, width_notices
from genbayes._sampling.engine import Health
from genbayes._sampling.numerics import numerics

_MAX_DERIVED_ENTRIES = 100


class Check(NamedTuple):
    """A diagnostic that needs the model. One with `notices` runs for every verdict."""

    compute: Callable[[Record, Posterior], xr.Dataset]
    notices: Callable[[xr.Dataset, Record], list[str]] | None = None


# Each is saved as a group of this name.
CHECKS = {
    "smoothness": Check(smoothness_check, smoothness_notices),
    "plateau": Check(plateau_check, plateau_notices),
    "width": Check(width_check, width_notices),
    "influence": Check(influential_rows),
    "power_scaling": Check(power_scaling),
    "replicates": Check(replicated_data),
}


class Findings:
    """A fit's record, with the posterior to run checks on, or their results from a file."""

    def __init__(self, record: Record, source: Posterior | Saved) -> None:
        self.record, self.source = record, source
        self._done: dict[str, xr.Dataset] = {}

    def check(self, name: str) -> xr.Dataset:
        if isinstance(self.source, Saved):
            return self.source.checks.get(name, xr.Dataset())
        if name not in self._done:
            with numerics():
                self._done[name] = CHECKS[name].compute(self.record, self.source)
        return self._done[name]

    @cached_property
    def health(self) -> Health:
        return self.record.engine.health(self.record.statistics)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The estimates and diagnostics of the latent sites."""
        return summarise(self._latent)

    @property
    def _latent(self) -> dict[str, np.ndarray]:
        return {name: self.record.samples[name] for name in self.record.parameters}

    def summary(self) -> pd.DataFrame:
        """`table`, followed by the deterministic sites that are not too large."""
        samples, latent = self.record.samples, self.record.parameters
        small = {name: x for name, x in samples.items() if 0 < x[0, 0].size <= _MAX_DERIVED_ENTRIES}
        derived = {name: x for name, x in small.items() if name not in latent}
        return pd.concat([self.table, *([summarise(derived)] if derived else [])])

    @property
    def notices(self) -> list[str]:
        found = list(self.record.notices)
        if not isinstance(self.source, Saved):
            found += [*self.health.notices, *convergence_notices(self.table, self._latent)]
            for name, (_, notices) in CHECKS.items():
                found += notices(self.check(name), self.record) if notices else []
        return found
