"""Rows that come in independent groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from genbayes._dependence.design import Dependence, Design, Folds, GroupedDesign, Rows, membership
from genbayes._dependence.independent import IndependentDesign
from genbayes._dependence.labels import number_labels, per_row
from genbayes._model.target import Target


@dataclass(frozen=True, eq=False)
class Clusters(Dependence):
    """Rows are dependent within a cluster, and clusters are independent.

    Gradients are summed within each cluster before J is formed. The bootstrap resamples whole
    clusters, Safe-Bayes predicts them, and `loo` leaves them out.

    Parameters
    ----------
    labels
        One label per row, of any type, or a dict of such arrays by site.
    """

    labels: Any

    def _design(self, target: Target, rows: Rows) -> Design:
        labels = per_row(target, self.labels, "Clusters' labels")
        numbers, count = number_labels(labels, rows.counts > 0, "The cluster label")
        return ClusterDesign(rows, membership(numbers, rows.counts, count))


class ClusterDesign(GroupedDesign):
    unit = "clusters"

    def __str__(self) -> str:
        return f"{self.num_rows:,} rows in {self.num_units:,} independent clusters"

    @property
    def within(self) -> Design:
        return IndependentDesign(self.rows)

    def allows(self, coupled: np.ndarray) -> bool:
        return super().allows(self.members @ coupled)

    def parts(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        return rng.integers(count, size=self.num_units) @ (self.members > 0)

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        return self._resample_units(rng, count) @ self.members

    def steps(self, rng: np.random.Generator | None) -> sparse.csr_array:
        return self.members[self._order(self.num_units, rng)]

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        return Folds(self.members, self.members, np.ones(self.num_units))

    def standard_error(self, by_fold: np.ndarray) -> float:
        return float(np.sqrt(len(by_fold) * by_fold.var()))
