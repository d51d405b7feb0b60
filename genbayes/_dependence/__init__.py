"""How the rows of a target relate, and so how to measure, resample, order and hold them out."""

from typing import Any

import numpy as np

from genbayes._dependence.clusters import Clusters
from genbayes._dependence.design import Design, Folds, per_row
from genbayes._dependence.fields import FieldDesign
from genbayes._dependence.pairs import Pairs
from genbayes._dependence.serial import Serial
from genbayes._model.observations import first_rows
from genbayes._model.target import Target

__all__ = ["Clusters", "Dependence", "Design", "Folds", "Pairs", "Serial", "design_of"]

Dependence = Clusters | Serial | Pairs


def _checked_counts(target: Target, counts: Any) -> np.ndarray:
    values = per_row(target, counts, "counts")
    if values.dtype.kind not in "bif":
        raise ValueError(f"counts must be whole numbers, not values such as {values[0]!r}.")
    bad = ~(np.isfinite(values) & (values >= 0) & (np.floor(1.0 * values) == values))
    if bad.any():
        raise ValueError(
            f"counts must be whole numbers, 0 or more, but is not in {first_rows(bad)}. To scale "
            "the loss of a row, use the factor's weight= or numpyro.handlers.scale."
        )
    return values.astype(float)


def design_of(target: Target, dependence: Dependence | None, counts: Any, z: np.ndarray) -> Design:
    """The user's account of the rows, or else the one that the model implies."""
    if not (dependence is None or isinstance(dependence, Dependence)):
        raise TypeError(
            "dependence must be gb.Clusters(labels), gb.Serial() or gb.Pairs(first, second), "
            f"not {dependence!r}."
        )
    copies = np.ones(target.num_rows) if counts is None else _checked_counts(target, counts)
    if any(site.is_masked for site in target.sites):
        copies = copies * (target.once("active", z) > 0)
    if not copies.any():
        raise ValueError("Every row is masked or has a count of 0, so there are no data to fit.")

    fields = [site for site in target.sites if site.has_dependent_terms]
    if fields and (dependence is not None or counts is not None):
        raise ValueError(
            f"Site '{fields[0].name}' observes one field or network, which brings its own "
            "dependence and has no rows to repeat. Leave out dependence= and counts=."
        )
    if fields:
        return FieldDesign(copies, fields)
    in_scan = any(site.is_serial for site in target.sites)
    dependence = dependence or (Serial() if in_scan else None)
    if counts is not None and isinstance(dependence, Serial | Pairs):
        raise ValueError(
            "counts= says that a row stands for independent copies, which has no meaning for "
            f"{type(dependence).__name__} rows. Give the rows one by one, without counts=."
        )
    design = Design(copies) if dependence is None else dependence._design(target, copies)
    design.keeps_order |= in_scan
    entries = sum(site.num_entries for site in target.sites)
    design.entries_per_row = entries / target.num_rows
    return design
