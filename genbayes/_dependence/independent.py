"""Rows that are independent of each other, which is what a model says unless told otherwise."""

import numpy as np

from genbayes._dependence.design import Dependence, Design, Rows
from genbayes._model.target import Target


class Independent(Dependence):
    def _design(self, target: Target, rows: Rows) -> Design:
        return IndependentDesign(rows)


class IndependentDesign(Design):
    def __str__(self) -> str:
        return f"{self.num_rows:,} rows, taken to be independent"

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return not self.rows.has_counts

    def parts(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        return None if self.rows.has_counts else rng.integers(count, size=len(self.counts))
