"""A fit as text, and the phrases that the notebook and the report share with it."""

import textwrap

from genbayes._checks.findings import Findings
from genbayes._checks.record import Record
from genbayes._checks.width import needs_check, was_checked

_PRINTED_ROWS = 40
_LINE_WIDTH = 88
_FORMATS = {"ess_bulk": "{:.0f}", "ess_tail": "{:.0f}", "r_hat": "{:.3f}"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def description(findings: Findings) -> list[str]:
    """What was fitted, at what rate, and with how many draws from which sampler."""
    record = findings.record
    chains, draws = record.shape
    return [
        f"Fit of {record.model}, a {record.kind} on {record.rows}",
        f"eta = {record.eta:.4g}, {record.selector._origin.format(record.rate)}",
        f"{counted(chains, 'chain')} of {counted(draws, 'draw')}, by {findings.health.sampler}",
    ]


def verdict(findings: Findings) -> str:
    if notices := findings.notices:
        return f"Verdict: {counted(len(notices), 'notice')} to read before you use this fit."
    is_checked, record = was_checked(findings.check("width")), findings.record
    ran = {
        "the search for cuts and kinks": findings.check("smoothness"),
        "the width check": is_checked,
    }
    *others, last = [*findings.health.checks, *(name for name in ran if ran[name])]
    checks = f"{', '.join(others)} and {last} show" if others else f"{last} shows"
    checks = f"{checks[0].upper()}{checks[1:]} no problem."
    # Only a file from an earlier release can lack both the check and a notice that says so.
    if not is_checked and needs_check(record):
        return f"Verdict: {checks} The widths could not be checked."
    return f"Verdict: sound. {checks}"


def remarks(record: Record) -> list[str]:
    return record.selector._remarks(record.selection)


def printout(findings: Findings) -> str:
    shown = findings.summary().drop(columns=["50%", "mcse_mean"])
    formats = {column: _FORMATS.get(column, "{:.4g}").format for column in shown}
    table = shown.to_string(formatters=formats, max_rows=_PRINTED_ROWS)
    items = [textwrap.fill(f"- {n}", _LINE_WIDTH, subsequent_indent="  ") for n in findings.notices]
    notes = [textwrap.fill(remark, _LINE_WIDTH) for remark in remarks(findings.record)]
    lines = [*description(findings), "", table, "", *notes, verdict(findings), *items]
    return "\n".join(lines)
