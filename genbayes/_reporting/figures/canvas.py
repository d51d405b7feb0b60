"""What all figures share: their size, their colours, and labels that stay text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from genbayes._checks.findings import Findings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f6fb2", "#c8500a", "#777777"
# Narrow enough that the text is still legible when the report is read on a phone.
_WIDTH = 6.0
PANEL_HEIGHT = 1.9
_LONGEST_LABEL = 32
_MOST_PANELS, MOST_LINES = 40, 20

# The sites or entries that a user asks to see, or None for the default.
Names = str | Iterable[str] | None


class NotApplicable(ValueError):
    """This fit has nothing for the figure to show. The report leaves such a figure out."""


def require_draws(findings: Findings, least: int) -> None:
    if (draws := findings.record.shape[1]) < least:
        raise NotApplicable(
            f"This figure needs at least {least} draws per chain, not {draws}. Raise num_samples."
        )


def literal(name: Any) -> str:
    """A label that Matplotlib will not read as mathematics, cut to fit."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL - 10]}…{text[-9:]}"
    return text.replace("$", r"\$")


def chosen(ranked: Sequence[str], parameters: Names, most: int) -> list[str]:
    """The labels that the user named, singly or by site, or else the first of `ranked`."""
    if parameters is None:
        return list(ranked[:most])
    found = []
    for name in [parameters] if isinstance(parameters, str) else parameters:
        matches = [label for label in ranked if label == name or label.startswith(f"{name}[")]
        if not matches:
            some = ", ".join(map(repr, ranked[:10])) + ", …" * (len(ranked) > 10)
            raise ValueError(f"There is no parameter {name!r} to plot. The choices are {some}.")
        found += matches
    if not 0 < len(found) <= _MOST_PANELS:
        raise ValueError(
            f"A figure shows from 1 to {_MOST_PANELS} parameters, not {len(found)}. Name single "
            f"entries, such as {ranked[0]!r}."
        )
    return list(dict.fromkeys(found))


def _options(height: float) -> dict[str, Any]:
    return {"figsize": (_WIDTH, height), "layout": "constrained"}


def _tidy(figure: Figure) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)


def subplots(height: float = 3, rows: int = 1, cols: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure of the usual width, and its axes, as from `plt.subplots`."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(rows, cols, **_options(height), **options)
    _tidy(figure)
    return figure, axes


def listed(labels: Sequence[str]) -> tuple[Figure, Axes]:
    """A panel with a line for each label, the first at the top and at height 0."""
    figure, axes = subplots(1.1 + 0.24 * len(labels))
    axes.set_yticks(range(len(labels)), map(literal, labels))
    axes.set_ylim(len(labels) - 0.3, -0.7)
    return figure, axes


def plain_log_axis(axes: Axes) -> None:
    """A logarithmic x axis, marked with ordinary numbers however short its range is."""
    from matplotlib.ticker import LogLocator, NullLocator

    axes.set_xscale("log")
    low, high = axes.get_xlim()
    marks = [(1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)][int(high < 300 * low) + int(high < 12 * low)]
    axes.xaxis.set_major_locator(LogLocator(subs=marks))
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.xaxis.set_minor_locator(NullLocator())


def legend(axes: Axes, lines: list[Any], names: Iterable[Any]) -> None:
    # Matplotlib hides an entry whose label starts with an underscore, so the text is set later.
    box = axes.legend(lines, ["."] * len(lines), frameon=False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(literal(name))


def by_arviz(plot: str, groups: dict[str, xr.Dataset], panels: int, **options: Any) -> Figure:
    """The figure that ArviZ's function `plot` draws, with room for `panels` in two columns."""
    import arviz_plots

    layout = _options(0.5 + PANEL_HEIGHT * -(-panels // 2))
    collection = getattr(arviz_plots, plot)(
        xr.DataTree.from_dict(groups), backend="matplotlib", figure_kwargs=layout, **options
    )
    figure = collection.viz["figure"].item()
    _tidy(figure)
    return figure


def anonymous(arrays: Iterable[np.ndarray], dims: list[str]) -> xr.Dataset:
    """Arrays under names that cannot upset ArviZ. `name_panels` puts the real ones back."""
    dataset = xr.Dataset({f"panel{i}": (dims, x) for i, x in enumerate(arrays)})
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})


def name_panels(figure: Figure, names: Iterable[Any]) -> Figure:
    for axes, name in zip(figure.axes, names, strict=False):
        axes.set_title(literal(name), fontsize="medium")
    return figure
