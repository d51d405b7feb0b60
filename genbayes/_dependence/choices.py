"""The design of a target's rows, from `dependence=`, `counts=` and the model itself."""

from typing import Any

import numpy as np

from genbayes._dependence.design import Dependence, Design, Rows
from genbayes._dependence.fields import FieldDesign
from genbayes._dependence.independent import Independent
from genbayes._dependence.labels import checked_counts
from genbayes._dependence.serial import Serial
from genbayes._model.target import Target


def design_of(target: Target, dependence: Dependence | None, counts: Any, z: np.ndarray) -> Design:
    """The user's account of the rows, or else the one that the model implies."""
    if not (dependence is None or isinstance(dependence, Dependence)):
        raise TypeError(
            "dependence must be gb.Clusters(labels), gb.Serial() or gb.Pairs(first, second), "
            f"not {dependence!r}."
        )
    copies = np.ones(target.num_rows) if counts is None else checked_counts(target, counts)
    if any(site.is_masked for site in target.sites):
        copies = copies * (target.entry("active", z) > 0)
    if not copies.any():
        raise ValueError("Every row is masked or has a count of 0, so there are no data to fit.")

    fields = [site for site in target.sites if site.has_dependent_terms]
    if fields and (dependence is not None or counts is not None):
        raise ValueError(
            f"Site '{fields[0].name}' observes one field or network, which brings its own "
            "dependence and has no rows to repeat. Leave out dependence= and counts=."
        )
    in_scan = any(site.is_serial for site in target.sites)
    entries = sum(site.num_entries for site in target.sites) / target.num_rows
    if fields:
        return FieldDesign(Rows(copies, False, False, 1.0), fields)
    dependence = dependence or (Serial() if in_scan else Independent())
    if counts is not None and not dependence._takes_counts:
        raise ValueError(
            "counts= says that a row stands for independent copies, which has no meaning for "
            f"{type(dependence).__name__} rows. Give the rows one by one, without counts=."
        )
    return dependence._design(target, Rows(copies, counts is not None, in_scan, entries))
