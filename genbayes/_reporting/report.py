"""A fit as HTML: the report, which is one self-contained page, and a notebook's display."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from genbayes._checks.convergence import MAX_R_HAT, MIN_ESS
from genbayes._checks.findings import Findings
from genbayes._checks.power_scaling import SENSITIVE
from genbayes._reporting import wording
from genbayes._reporting.figures import canvas, checks, draws, rate
from genbayes._reporting.ordering import most_sensitive, worst_first

if TYPE_CHECKING:
    from jinja2 import Environment

_WORST_ESTIMATES = 20
_SCALAR_ESTIMATES = 10
_LISTED_ESTIMATES = 2000
_SHOWN_ROWS = 10
_FIGURES = [
    draws.estimates,
    rate.selection,
    draws.ranks,
    checks.width,
    checks.sensitivity,
    checks.influence,
    checks.predictive,
]
# The browser draws the text, in any script. The salt makes the same fit give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "genbayes"}


def _number(value: float, pattern: str = "{:.4g}") -> str:
    return "–" if np.isnan(value) else pattern.format(value).replace("-", "−", int(value < 0))


def _precision(sd: float) -> str:
    """A format that shows an estimate down to the third significant digit of its sd."""
    if not 1e-5 < sd < 1e7:
        return "{:.6g}"
    return f"{{:.{max(2 - int(np.floor(np.log10(sd))), 0)}f}}"


@cache
def _templates() -> Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("genbayes._reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "precision": _precision, "counted": wording.counted}
    environment.globals |= {"MAX_R_HAT": MAX_R_HAT, "MIN_ESS": MIN_ESS, "SENSITIVE": SENSITIVE}
    return environment


def _image(draw: Callable[[Findings], canvas.Figure], findings: Findings) -> str | None:
    """The figure as a data URL, or None if it does not apply. In an `img`, SVG can run nothing."""
    import matplotlib.pyplot as plt

    with plt.ioff(), plt.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        try:
            figure = draw(findings)
        except canvas.NotApplicable:
            return None
        plt.close(figure)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _selected(summary: pd.DataFrame, sites: list[str]) -> pd.DataFrame:
    """Of a long table, the worst rows and the scalar sites, which most readers came for."""
    if len(summary) <= _WORST_ESTIMATES + _SCALAR_ESTIMATES:
        return summary
    ranked = worst_first(summary)
    rest = ranked[_WORST_ESTIMATES:]
    return pd.concat([ranked[:_WORST_ESTIMATES], rest[rest.index.isin(sites)][:_SCALAR_ESTIMATES]])


def _overview(findings: Findings) -> dict[str, Any]:
    summary = findings.summary()
    return {
        "description": wording.description(findings),
        "notices": findings.notices,
        "remarks": wording.remarks(findings.record),
        "verdict": wording.verdict(findings),
        "summary": summary,
        "shown": _selected(summary, list(findings.record.samples)),
    }


def _predictive_table(replicates: xr.Dataset) -> list[tuple[Any, ...]]:
    """Each site and statistic, with its observed value and the 95% range of its simulated ones."""
    values = replicates["value"].values
    low, high = np.quantile(values[:, 1:], [0.025, 0.975], axis=1, method="inverted_cdf")
    labels = product(replicates["site"].values, replicates["statistic"].values)
    return list(zip(labels, values[:, 0].flat, low.flat, high.flat, strict=True))


def page(findings: Findings) -> str:
    record, check = findings.record, findings.check
    images = {draw.__name__: _image(draw, findings) for draw in _FIGURES}
    images["energy"] = _image(draws.energy, findings) if findings.health.has_momentum else None
    details = {
        "record": record,
        "explanation": record.selector._explanation(record.selection),
        "chart": record.selector._chart(record.eta, record.selection),
        "images": images,
        "most_listed": _LISTED_ESTIMATES,
        "most_rows": _SHOWN_ROWS,
        "health": findings.health,
        "table": findings.table,
        "sensitive": images["sensitivity"] and most_sensitive(check("power_scaling")),
        "influence": check("influence"),
        "replicates": check("replicates"),
        "predicted": images["predictive"] and _predictive_table(check("replicates")),
        "versions": findings.source.versions,
    }
    return _templates().get_template("report.html").render(_overview(findings) | details)


def notebook_display(findings: Findings) -> str:
    return _templates().get_template("notebook.html").render(_overview(findings))
