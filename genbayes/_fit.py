"""`Fit`: a generalised posterior, with the evidence on whether to trust it."""

import os
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._checks.findings import Findings
from genbayes._checks.record import Posterior, Saved
from genbayes._model.call import Call
from genbayes._model.predicting.prediction import predict
from genbayes._reporting import report, wording
from genbayes._reporting.atomic import replacing
from genbayes._reporting.conversion import Export
from genbayes._reporting.storage import netcdf
from genbayes._sampling.numerics import numerics
from genbayes._sampling.seeds import seed_of


class Fit:
    """The result of `gb.fit`. Printing it shows the estimates and ends in a verdict."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._record = findings, findings.record

    @property
    def _posterior(self) -> Posterior:
        if isinstance(source := self._findings.source, Saved):
            raise ValueError(
                "This needs the model, and a fit from gb.load has only its results. To predict, "
                "pass fit.get_samples() to numpyro.infer.Predictive. For gb.loo, gb.compare or "
                f"pointwise values, fit the model again with rng_key={self._record.seed}."
            )
        return source

    @property
    def eta(self) -> float:
        """The learning rate. After `Sandwich`, the rate η₀ that multiplies the adjusted loss."""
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

    def summary(self) -> pd.DataFrame:
        """Estimates, 95% intervals and ArviZ's diagnostics, with a row for each entry of a site.

        Deterministic sites follow the parameters, unless they have more than 100 entries.
        """
        return self._findings.summary()

    @property
    def notices(self) -> list[str]:
        """What is wrong, and what to do about it. It is empty for a sound fit."""
        return self._findings.notices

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
        target, draws = self._posterior.problem.target, self.get_samples()
        with numerics():
            call = Call.of(target.call.model, model_args, model_kwargs, target.call.data_sites)
            return predict(target, call, draws, np.random.default_rng(seed_of(rng_key)))

    def to_arviz(self, pointwise: bool = False) -> xr.DataTree:
        """The fit as the `DataTree` that ArviZ takes.

        Parameters
        ----------
        pointwise
            Whether to add each row's value at each draw. They go to the group `log_likelihood` only
            where `az.loo` would be right: for an unscaled likelihood of independent rows, without
            `counts`, at eta = 1. Otherwise they go to the group `loss`; use `gb.loo`.
        """
        export = Export(self._record, self._findings.source.observed)
        with numerics():
            rows = export.pointwise(self._posterior) if pointwise else {}
        # A copy, so that editing the result cannot change the fit.
        return xr.DataTree.from_dict(export.groups() | rows).copy(deep=True)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which works offline, on whether to trust this fit and what to do.

        It gives the verdict, the estimates, how eta was chosen, the sampler's health, the width
        check, the sensitivity to eta and to the prior, the most influential rows and a predictive
        check, leaving out what does not apply. `gb.plots` draws each figure on its own.
        """
        with replacing(path) as draft:
            draft.write_text(report.page(self._findings), "utf-8", errors="backslashreplace")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file that `gb.load`, ArviZ and xarray can open.

        It holds the draws, the observed data and every diagnostic of the report, but not the
        model. It ends in a checksum, which `gb.load` verifies. If the write fails, as on a full
        disk, this raises `OSError` and leaves any file already at `path` as it was.
        """
        with replacing(path) as draft:
            netcdf.write(draft, self._findings)

    def _repr_html_(self) -> str:
        return report.notebook_display(self._findings)

    def __repr__(self) -> str:
        return wording.printout(self._findings)


def require_fit(fit: Any) -> Fit:
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected the result of gb.fit or gb.load, not a {type(fit).__name__}.")
    return fit
