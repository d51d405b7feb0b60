"""`Fit`: a generalised posterior, with the evidence on whether to trust it."""

import textwrap
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from genbayes._model.simulation import predictor
from genbayes._model.sites import Call
from genbayes._results import notices
from genbayes._results.conversion import to_arviz
from genbayes._results.plateau import plateau_share
from genbayes._results.record import Handle, Record
from genbayes._results.summary import summarise
from genbayes._results.width import width_check
from genbayes._sampling.keys import seed_of

_PRINTED_ROWS = 40
_MAX_DERIVED_ENTRIES = 100


class Fit:
    """The result of `gb.fit`. Printing it shows the estimates and ends in a verdict."""

    def __init__(self, record: Record, handle: Handle) -> None:
        self._record, self._handle = record, handle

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

    @cached_property
    def _width(self) -> xr.Dataset:
        with jax.enable_x64():
            return width_check(self._handle)

    @cached_property
    def _plateau_share(self) -> float:
        with jax.enable_x64():
            return plateau_share(self._handle)

    @property
    def notices(self) -> list[str]:
        """What is wrong, and what to do about it. It is empty for a sound fit."""
        record = self._record
        return [
            *record.notices,
            *notices.sampler_notices(self._table, record.statistics),
            *notices.plateau_notices(self._plateau_share),
            *notices.width_notices(self._width, record.rate),
        ]

    def predict(
        self, *model_args: Any, model_kwargs: dict[str, Any] | None = None, rng_key: Any = 0
    ) -> dict[str, np.ndarray]:
        """Run the model on new arguments, once for each draw.

        Returns a dict by site, with draws first, like NumPyro's `Predictive`. A loss factor gives
        its prediction; a sample site or a score factor gives a draw, if it can be simulated. A
        site that is given observations is still drawn afresh, unless it is a sample site in `scan`.
        """
        target, draws = self._handle.problem.target, self.get_samples()
        with jax.enable_x64():
            call = Call.of(target.call.model, model_args, model_kwargs, target.call.data_sites)
            return predictor(target, call, draws)(draws, np.random.default_rng(seed_of(rng_key)))

    def to_arviz(self, pointwise: bool = False) -> Any:
        """The fit as the installed ArviZ takes it: a `DataTree`, or in 0.23 an `InferenceData`.

        Parameters
        ----------
        pointwise
            Whether to add each row's value at each draw. They go to the group `log_likelihood` only
            where `az.loo` would be right: for an unscaled likelihood of independent rows at eta =
            1. Otherwise they go to the group `loss`; use `gb.loo`.
        """
        with jax.enable_x64():
            return to_arviz(self._record, self._handle, pointwise)

    def __repr__(self) -> str:
        record, found = self._record, self.notices
        chains, draws = record.statistics["diverging"].shape
        shown = self.summary().drop(columns=["50%", "mcse_mean"])
        formats = dict.fromkeys(shown, "{:.4g}".format)
        formats |= {
            "ess_bulk": "{:.0f}".format,
            "ess_tail": "{:.0f}".format,
            "r_hat": "{:.3f}".format,
        }
        verdict = "Verdict: sound. R-hat, ESS, divergences and the width check show no problem."
        if found:
            items = [textwrap.fill(f"- {text}", 88, subsequent_indent="  ") for text in found]
            count = f"{len(found)} notice{'s' * (len(found) > 1)}"
            verdict = "\n".join([f"Verdict: {count} to read before you use this fit.", *items])
        return (
            f"Fit of {record.model}, a {record.kind} on {record.rows}\n"
            f"eta = {record.eta:.4g}, {'fixed' if record.rate == 'fixed' else f'from {record.rate}'}\n"
            f"{chains} chain{'s' * (chains > 1)} of {draws:,} draws\n\n"
            f"{shown.to_string(formatters=formats, max_rows=_PRINTED_ROWS)}\n\n{verdict}"
        )
