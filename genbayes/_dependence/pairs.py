"""Terms that each compare two items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from genbayes._dependence.design import Design, Folds, membership, number_labels, per_row
from genbayes._model.target import Target


@dataclass(frozen=True, eq=False)
class Pairs:
    """Each row compares two items, as in an AUC or ranking loss, and the items are independent.

    J sums uᵢuⱼᵀ over the rows that share an item. The bootstrap resamples items, Safe-Bayes adds
    them one at a time, and `loo` leaves out all the rows of one.

    Parameters
    ----------
    first
        The label of each row's first item.
    second
        The label of its second. An item has the same label in either array, so number two samples
        apart: for example 0, …, m − 1 and m, …, m + k − 1.
    """

    first: Any
    second: Any

    def _design(self, target: Target, counts: np.ndarray) -> Design:
        sides = [
            per_row(target, self.first, "Pairs' first"),
            per_row(target, self.second, "Pairs' second"),
        ]
        labels = np.column_stack([side.astype(object) for side in sides]).ravel()
        numbers, count = number_labels(labels, np.repeat(counts > 0, 2), "An item of the pair")
        return PairDesign(counts, np.sort(numbers.reshape(-1, 2), axis=1), count)


class PairDesign(Design):
    unit = "items"

    def __init__(self, counts: np.ndarray, items: np.ndarray, num_items: int) -> None:
        super().__init__(counts)
        self.first, self.second = items.T
        self.is_pair = self.first != self.second
        shared = counts * self.is_pair
        self.involves = membership(self.first, counts, num_items)
        self.involves += membership(self.second, shared, num_items)
        distinct, pair = np.unique(self.first * num_items + self.second, return_inverse=True)
        self.same_pair = membership(pair, shared, len(distinct))

    def __str__(self) -> str:
        return f"{self.num_rows:,} pairs of {self.num_units:,} independent items"

    @property
    def num_units(self) -> int:
        return self.involves.shape[0]

    def contributions(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.involves @ u, np.ones(self.num_units)

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        # Rows that share both of their items have been counted under each.
        twice = self.same_pair @ u
        return super().variability(u, simulate) - twice.T @ twice

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        items = Design(np.ones(self.num_units)).resample(rng, count, u)
        return self.counts * items[:, self.first] * np.where(self.is_pair, items[:, self.second], 1)

    def steps(self, rng: np.random.Generator | None) -> sparse.csr_array:
        arrival = self._order(self.num_units, rng)
        complete = np.maximum(arrival[self.first], arrival[self.second])
        return membership(complete, self.counts, self.num_units)

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        share = sparse.diags_array(1 / (1 + self.is_pair))
        return Folds(self.involves, self.involves @ share, np.ones(self.num_units))

    def standard_error(self, by_fold: np.ndarray) -> float:
        # A fold holds half of each of its item's rows, but the item moves the whole of each.
        sizes = self.involves.sum(1)
        return 2 * float(np.linalg.norm(by_fold - sizes * by_fold.sum() / sizes.sum()))
