"""Labels and counts as users give them, as one value for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from genbayes._model.inputs.widening import as_array
from genbayes._model.observations import first_rows
from genbayes._model.target import Target


def per_row(target: Target, values: Any, what: str) -> np.ndarray:
    """One value for each row, from one array or from a dict of arrays by site."""
    sizes = {site.name: site.rows.stop - site.rows.start for site in target.sites}
    if not isinstance(values, Mapping):
        array = as_array(values)
        if array.shape != (target.num_rows,):
            raise ValueError(
                f"{what} has shape {array.shape}, but needs one entry for each of the "
                f"{target.num_rows} rows. The rows by site are {sizes}; where sites have rows of "
                "their own, pass a dict of arrays by site."
            )
        return array
    if unknown := set(values) - set(sizes):
        raise ValueError(f"{what} names {sorted(unknown)}, but the data sites are {list(sizes)}.")
    blocks: dict[int, np.ndarray] = {}
    for site in (site for site in target.sites if site.name in values):
        array = as_array(values[site.name])
        if array.shape != (sizes[site.name],):
            raise ValueError(
                f"{what}['{site.name}'] has shape {array.shape}, but the site has "
                f"{sizes[site.name]} rows."
            )
        # A masked row may have no label, and NaN is not equal to itself.
        shared, known = blocks.setdefault(site.rows.start, array), ~pd.isna(array)
        if not (np.array_equal(shared[known], array[known]) and pd.isna(shared[~known]).all()):
            raise ValueError(
                f"Site '{site.name}' shares its rows with another, whose {what} differ."
            )
    if missing := [site.name for site in target.sites if site.rows.start not in blocks]:
        raise ValueError(f"{what} has no entry for the sites {missing}. Give one for every site.")
    return np.concatenate([blocks[start] for start in sorted(blocks)])


def number_labels(labels: np.ndarray, used: np.ndarray, what: str) -> tuple[np.ndarray, int]:
    """Labels as 0, 1, … in order of first use, and how many there are."""
    if (missing := pd.isna(labels) & used).any():
        raise ValueError(f"{what} is missing in {first_rows(missing)}. Give every row a label.")
    numbers = np.zeros(len(labels), int)
    numbers[used], distinct = pd.factorize(labels[used])
    return numbers, len(distinct)


def checked_counts(target: Target, counts: Any) -> np.ndarray:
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
