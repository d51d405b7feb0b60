"""The phrases that the printed fit, the notebook and the report share."""

import xarray as xr

from genbayes._checks.record import Record


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def description(record: Record) -> list[str]:
    """What was fitted, at what rate, and with how many draws."""
    chains, draws = record.statistics["diverging"].shape
    return [
        f"Fit of {record.model}, a {record.kind} on {record.rows}",
        f"eta = {record.eta:.4g}, {'fixed' if record.rate == 'fixed' else f'from {record.rate}'}",
        f"{counted(chains, 'chain')} of {counted(draws, 'draw')}",
    ]


def verdict(notices: list[str], width: xr.Dataset) -> str:
    if notices:
        return f"Verdict: {counted(len(notices), 'notice')} to read before you use this fit."
    if not width:
        return "Verdict: the sampler shows no problem, but the widths could not be checked."
    return "Verdict: sound. R-hat, ESS, divergences, energy and the width check show no problem."
