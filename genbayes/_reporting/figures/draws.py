"""ArviZ's figures of the draws, and of the sampler that made them."""

import warnings

import numpy as np

from genbayes._checks.findings import Findings
from genbayes._reporting.figures import canvas
from genbayes._reporting.names import SAMPLE_DIMS
from genbayes._reporting.ordering import worst_first
from genbayes._sampling.nuts.health import MIN_BFMI, bfmi
from genbayes._scoring.importance import TIED_TAIL

_FEWEST_DRAWS = 50
_RANKED_DRAWS = 200


def _panels(findings: Findings, parameters: canvas.Names, most: int) -> dict[str, np.ndarray]:
    """The draws of each entry to plot: those named, or else at most `most` that mix worst."""
    canvas.require_draws(findings, _FEWEST_DRAWS)
    labels, draws = findings.record.entries()
    by_label = dict(zip(labels, np.moveaxis(draws, 2, 0), strict=True))
    must_choose = parameters is None and len(labels) > most
    table = worst_first(findings.table) if must_choose else findings.table
    moving = list(table.index[table["ess_bulk"].notna()])
    if not moving:
        raise canvas.NotApplicable("The chains never moved, so there is no spread to plot.")
    return {label: by_label[label] for label in canvas.chosen(moving, parameters, most)}


def estimates(findings: Findings, parameters: canvas.Names = None) -> canvas.Figure:
    panels = _panels(findings, parameters, 6)
    figure = canvas.by_arviz(
        "plot_dist",
        {"posterior": canvas.anonymous(panels.values(), SAMPLE_DIMS)},
        len(panels),
        kind="kde",
        ci_kind="eti",
        ci_prob=0.95,
        point_estimate="mean",
        visuals={"point_estimate_text": False, "dist": {"color": canvas.BLUE}},
        col_wrap=2,
    )
    return canvas.name_panels(figure, panels)


def ranks(findings: Findings, parameters: canvas.Names = None) -> canvas.Figure:
    panels = _panels(findings, parameters, 4)
    chains, draws = findings.record.shape
    if chains < 2:
        raise canvas.NotApplicable("A rank plot compares chains. Raise num_chains to 2 or more.")
    thinned = [x[:, :: -(-draws // _RANKED_DRAWS)] for x in panels.values()]
    groups = {"posterior": canvas.anonymous(thinned, SAMPLE_DIMS)}
    with warnings.catch_warnings():
        # The verdict judges the effective sample size, on all the draws.
        warnings.filterwarnings("ignore", f"At least one parameter has an ESS below|{TIED_TAIL}")
        figure = canvas.by_arviz("plot_rank", groups, len(panels), col_wrap=2)
    return canvas.name_panels(figure, panels)


def energy(findings: Findings) -> canvas.Figure:
    canvas.require_draws(findings, _FEWEST_DRAWS)
    if (values := findings.record.statistics.get("energy")) is None:
        raise canvas.NotApplicable("The sampler of this fit has no energy to plot.")
    if not np.isfinite(bfmi(values)).all():
        raise canvas.NotApplicable("A chain's energy never changed, so it has no spread to plot.")
    groups = {"sample_stats": canvas.anonymous([values], SAMPLE_DIMS).rename(panel0="energy")}
    figure = canvas.by_arviz("plot_energy", groups, 2, kind="kde", threshold=MIN_BFMI)
    figure.axes[0].set_xlim(left=0)
    figure.axes[0].locator_params(axis="y", integer=True, min_n_ticks=1)
    return canvas.name_panels(figure, ["BFMI", "energy"])
