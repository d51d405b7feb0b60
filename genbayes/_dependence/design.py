"""Independent rows, and the questions that every kind of dependence answers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from genbayes._model.inputs.widening import as_array
from genbayes._model.observations import first_rows
from genbayes._model.target import Target

MAX_STEPS = 10_000_000


class Folds(NamedTuple):
    """Leave-one-out folds by rows: what each drops, what it scores, and how often it occurs."""

    dropped: sparse.csr_array
    scored: sparse.csr_array
    repeats: np.ndarray


def membership(groups: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix, groups by rows, that takes the weighted sum of each group."""
    kept = np.flatnonzero(weights)
    return sparse.csr_array((weights[kept], (groups[kept], kept)), shape=(count, len(groups)))


class Design:
    """Independent rows, each standing for `counts` copies. A masked row has none."""

    unit = "rows"
    keeps_order = False
    entries_per_row = 1.0

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts

    def __str__(self) -> str:
        return f"{self.num_rows:,} rows, taken to be independent"

    @property
    def num_rows(self) -> int:
        return int(self.counts.sum())

    @property
    def num_units(self) -> int:
        """How many independent pieces the data have."""
        return self.num_rows

    def contributions(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum of `u` over each independent piece, and how often that piece occurs."""
        return u, self.counts

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        """J, the covariance of the sum of the rows of `u`. `simulate` draws such sums."""
        sums, repeats = self.contributions(u)
        return (sums.T * repeats) @ sums

    def variances(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        """The diagonal of `variability`, at a cost linear in the number of columns."""

        def block(columns: slice) -> np.ndarray:
            return np.diag(self.variability(u[:, columns], lambda: simulate()[:, columns]))

        return np.concatenate(
            [block(slice(start, start + 32)) for start in range(0, u.shape[1], 32)]
        )

    def allows(self, coupled: np.ndarray) -> bool:
        """Whether the flagged rows may read each other: whether they lie within one unit."""
        return bool(np.count_nonzero(coupled) < 2)

    def correction(self, size: float) -> float:
        """The factor by which fitting `size` parameters has shrunk J. It is Stata's."""
        units, entries = self.num_units, self.num_rows * self.entries_per_row
        return units / max(units - 1, 1) * max(entries - 1, 1) / max(entries - size, 1)

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        """Row weights for `count` bootstrap replicates. `u` holds the rows' gradients."""
        return rng.multinomial(self.num_rows, self.counts / self.num_rows, size=count)

    def steps(self, rng: np.random.Generator | None) -> sparse.csr_array:
        """The rows that arrive at each step of a pass through the data, shuffled by `rng`."""
        if self.num_rows > MAX_STEPS:
            raise ValueError(
                f"A pass through the data would take {self.num_rows:,} steps, past the limit of "
                f"{MAX_STEPS:,}. Choose eta on a subsample, or use gb.InformationMatching()."
            )
        rows = np.repeat(np.arange(len(self.counts)), self.counts.astype(int))
        return sparse.eye_array(len(self.counts), format="csr")[rows[self._order(len(rows), rng)]]

    def _order(self, count: int, rng: np.random.Generator | None) -> np.ndarray:
        return np.arange(count) if rng is None or self.keeps_order else rng.permutation(count)

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        rows = len(self.counts)
        one_copy = membership(np.arange(rows), 1.0 * (self.counts > 0), rows)
        return Folds(one_copy, one_copy, self.counts)

    def standard_error(self, by_fold: np.ndarray) -> float:
        """Of the total of one value for each fold."""
        centred = (by_fold - self.counts @ by_fold / self.num_rows) * (self.counts > 0)
        return float(np.sqrt(self.variability(centred[:, None], lambda: np.zeros((2, 1)))[0, 0]))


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
        if not np.array_equal(blocks.setdefault(site.rows.start, array), array):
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
