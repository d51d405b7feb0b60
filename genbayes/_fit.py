"""`Fit`: a generalised posterior, with the evidence on whether to trust it."""

import os
import platform
import textwrap
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._checks import convergence
from genbayes._checks.influence import influential_rows
from genbayes._checks.plateau import plateau_share
from genbayes._checks.power_scaling import power_scaling
from genbayes._checks.record import Posterior, Record, Saved
from genbayes._checks.replication import replicated_data
from genbayes._checks.summary import summarise
from genbayes._checks.width import width_check
from genbayes._model.predicting.prediction import predict
from genbayes._model.sites import Call
from genbayes._reporting import report, wording
from genbayes._reporting.atomic import replacing
from genbayes._reporting.conversion import Export, as_installed_arviz, observed_data
from genbayes._reporting.storage import netcdf
from genbayes._sampling.keys import seed_of
from genbayes._sampling.numerics import numerics
from genbayes._sampling.nuts.health import energy_notices

_PRINTED_ROWS = 40
_MAX_DERIVED_ENTRIES = 100
_FORMATS = {"ess_bulk": "{:.0f}", "ess_tail": "{:.0f}", "r_hat": "{:.3f}"}
_PACKAGES = ("genbayes", "jax", "numpyro", "numpy", "arviz-stats")


class Fit:
    """The result of `gb.fit`. Printing it shows the estimates and ends in a verdict."""

    def __init__(self, record: Record, source: Posterior | Saved) -> None:
        self._record, self._source = record, source
        self._checks = dict(source.checks) if isinstance(source, Saved) else {}

    @property
    def _handle(self) -> Posterior:
        if isinstance(self._source, Saved):
            raise ValueError(
                "This needs the model, and a fit from gb.load has only its results. To predict, "
                "pass fit.get_samples() to numpyro.infer.Predictive. For gb.loo, gb.compare or "
                f"pointwise values, fit the model again with rng_key={self._record.seed}."
            )
        return self._source

    @property
    def eta(self) -> float:
        """The learning rate. After `Sandwich`, the rate η₀ that scales the adjusted loss."""
        return self._record.eta

    @property
    def selection(self) -> xr.Dataset:
        """The selector's evidence for `eta`. It is empty for a fixed rate."""
        return self._record.selection

    def get_samples(self, group_by_chain: bool = False) -> dict[str, np.ndarray]:
        """The draws of the latent and deterministic sites, shaped (chain, draw, ...) if asked."""
        return {
            name: x.copy() if group_by_chain else np.concatenate(x)
            for name, x in self._record.samples.items()
        }

    @cached_property
    def _table(self) -> pd.DataFrame:
        record = self._record
        return summarise({name: record.samples[name] for name in record.parameters})

    def summary(self) -> pd.DataFrame:
        """Estimates, 95% intervals and ArviZ's diagnostics, with a row for each entry of a site.

        Deterministic sites follow the parameters, unless they have more than 100 entries.
        """
        derived = {
            name: x
            for name, x in self._record.samples.items()
            if name not in self._record.parameters and 0 < x[0, 0].size <= _MAX_DERIVED_ENTRIES
        }
        return pd.concat([self._table, *([summarise(derived)] if derived else [])])

    def _check(self, name: str) -> xr.Dataset:
        """One of the diagnostics that need the model, computed on first use."""
        if name not in self._checks:
            record, posterior = self._record, self._handle
            compute = {
                "width": lambda: width_check(posterior),
                "influence": lambda: influential_rows(record, posterior, self._observed),
                "power_scaling": lambda: power_scaling(record, posterior),
                "replicates": lambda: replicated_data(record, posterior),
            }
            with numerics():
                self._checks[name] = compute[name]()
        return self._checks[name]

    @property
    def _width(self) -> xr.Dataset:
        return self._check("width")

    @cached_property
    def _observed(self) -> dict[str, np.ndarray]:
        if isinstance(self._source, Saved):
            return self._source.observed
        with numerics():
            return observed_data(self._source)

    @property
    def _versions(self) -> dict[str, str]:
        if isinstance(self._source, Saved):
            return self._source.versions
        return {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}

    @cached_property
    def _plateau_share(self) -> float:
        with numerics():
            return plateau_share(self._handle)

    @property
    def notices(self) -> list[str]:
        """What is wrong, and what to do about it. It is empty for a sound fit."""
        record = self._record
        if isinstance(self._source, Saved):
            return list(record.notices)
        return [
            *record.notices,
            *convergence.sampler_notices(self._table, record.statistics),
            *energy_notices(record.statistics["energy"]),
            *convergence.plateau_notices(self._plateau_share),
            *convergence.width_notices(self._width, record.rate),
        ]

    def predict(
        self, *model_args: Any, model_kwargs: dict[str, Any] | None = None, rng_key: Any = 0
    ) -> dict[str, np.ndarray]:
        """Run the model on new arguments, once for each draw.

        Returns a dict by site, with draws first, like NumPyro's `Predictive`. A loss factor gives
        its prediction; a sample site or a score factor gives a draw, if it can be simulated. A
        site that is given observations is still drawn afresh, unless it is a sample site in `scan`.

        New rows are treated as the fitted ones were: columns are matched by name, and labels keep
        their numbers. It is an error if that cannot be done, as for a group that the fit has not
        seen, or a covariate that the model standardises.
        """
        target, draws = self._handle.problem.target, self.get_samples()
        with numerics():
            call = Call.of(target.call.model, model_args, model_kwargs, target.call.data_sites)
            return predict(target, call, draws, np.random.default_rng(seed_of(rng_key)))

    def to_arviz(self, pointwise: bool = False) -> Any:
        """The fit as the installed ArviZ takes it: a `DataTree`, or in 0.23 an `InferenceData`.

        Parameters
        ----------
        pointwise
            Whether to add each row's value at each draw. They go to the group `log_likelihood` only
            where `az.loo` would be right: for an unscaled likelihood of independent rows, without
            `counts`, at eta = 1. Otherwise they go to the group `loss`; use `gb.loo`.
        """
        export = Export(self._record, self._observed)
        with numerics():
            rows = export.pointwise(self._handle) if pointwise else {}
        return as_installed_arviz(export.groups() | rows)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which works offline, on whether to trust this fit and what to do.

        It gives the verdict, the estimates, how eta was chosen, the sampler's health, the width
        check, the sensitivity to eta and to the prior, the most influential rows and a predictive
        check, leaving out what does not apply. `gb.plots` draws each figure on its own.
        """
        with replacing(path) as draft:
            draft.write_text(report.page(self), encoding="utf-8", errors="backslashreplace")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file that `gb.load`, ArviZ and xarray can open.

        It holds the draws, the observed data and every diagnostic of the report, but not the
        model. It ends in a checksum, which `gb.load` verifies. If the write fails, as on a full
        disk, this raises `OSError` and leaves any file already at `path` as it was.
        """
        with replacing(path) as draft:
            checks = {name: self._check(name) for name in netcdf.CHECKS}
            saved = Saved(self._observed, checks, self._versions)
            netcdf.write(draft, replace(self._record, notices=self.notices), saved)

    def _repr_html_(self) -> str:
        return report.notebook_display(self)

    def __repr__(self) -> str:
        shown, found = self.summary().drop(columns=["50%", "mcse_mean"]), self.notices
        formats = {column: _FORMATS.get(column, "{:.4g}").format for column in shown}
        table = shown.to_string(formatters=formats, max_rows=_PRINTED_ROWS)
        items = [textwrap.fill(f"- {text}", 88, subsequent_indent="  ") for text in found]
        description = wording.description(self._record)
        return "\n".join([*description, "", table, "", wording.verdict(found, self._width), *items])
