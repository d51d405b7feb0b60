"""Terms that each compare two items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from genbayes._dependence.design import (
    Dependence,
    Design,
    Folds,
    GroupedDesign,
    Rows,
    membership,
    random_halves,
)
from genbayes._dependence.labels import number_labels, per_row
from genbayes._model.target import Target

# With fewer items than this, an estimate from pairs is markedly biased and skewed.
_FEW_ITEMS = 150


@dataclass(frozen=True, eq=False)
class Pairs(Dependence):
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

    _takes_counts = False

    def _design(self, target: Target, rows: Rows) -> Design:
        named = {"Pairs' first": self.first, "Pairs' second": self.second}
        sides = [per_row(target, side, what) for what, side in named.items()]
        labels = np.column_stack([side.astype(object) for side in sides]).ravel()
        numbers, count = number_labels(labels, np.repeat(rows.counts > 0, 2), "An item of the pair")
        first, second = np.sort(numbers.reshape(-1, 2), axis=1).T
        shared = rows.counts * (first != second)
        members = membership(first, rows.counts, count) + membership(second, shared, count)
        distinct, pair = np.unique(first * count + second, return_inverse=True)
        return PairDesign(rows, members, first, second, membership(pair, shared, len(distinct)))


@dataclass(frozen=True, eq=False)
class PairDesign(GroupedDesign):
    """`members` sums the rows of each item, and `same_pair` those that compare the same two."""

    first: np.ndarray
    second: np.ndarray
    same_pair: sparse.csr_array

    unit = "items"

    def __str__(self) -> str:
        return f"{self.num_rows:,} pairs of {self.num_units:,} independent items"

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        # Rows that share both of their items have been counted under each.
        twice = self.same_pair @ u
        return super().variability(u, simulate) - twice.T @ twice

    def spread_of_steps(self, steps: np.ndarray, u: np.ndarray) -> np.ndarray:
        """A pair's own noise is in the steps of both its items, which matters if they are many."""
        twice, total = self.same_pair @ u, steps.T @ steps
        values, vectors = np.linalg.eigh(total)
        root = vectors * np.sqrt(np.maximum(values, 0))
        inverse = np.linalg.pinv(root)
        own, turn = np.linalg.eigh(inverse @ twice.T @ twice @ inverse.T)
        own = own / self.caution
        # What the items share is never negative, so at least a pair's own noise is left.
        return (root @ turn * np.maximum(1 - own, own)) @ (root @ turn).T

    @property
    def caution(self) -> float:
        return 1 + (_FEW_ITEMS / self.num_units) ** 2

    def max_df(self, size: int) -> float:
        return self.num_units - 1

    def halves(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """A pair counts once for each of its items that is in the half."""
        items = random_halves(rng, count, self.num_units)
        return self.counts * (items[:, self.first] + items[:, self.second]) / 2

    def overcount(self, u: np.ndarray) -> np.ndarray:
        by_item, by_pair = (np.sum((sums @ u) ** 2, 0) for sums in (self.members, self.same_pair))
        return by_item / 4 / np.maximum(by_item - by_pair, by_pair)

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        """Each pair counts as often as both of its items are drawn.

        That counts a pair's own noise three times where J counts it once, so with few items the
        bootstrap is somewhat wider than J. What items share, which soon dominates, is right.
        """
        items = self._resample_units(rng, count)
        partners = np.where(self.first != self.second, items[:, self.second], 1)
        return self.counts * items[:, self.first] * partners

    def steps(self, rng: np.random.Generator | None) -> sparse.csr_array:
        arrival = self._order(self.num_units, rng)
        complete = np.maximum(arrival[self.first], arrival[self.second])
        return membership(complete, self.counts, self.num_units)

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        share = sparse.diags_array(1 / (1 + (self.first != self.second)))
        return Folds(self.members, self.members @ share, np.ones(self.num_units))

    def standard_error(self, by_fold: np.ndarray) -> float:
        # A fold holds half of each of its item's rows, but the item moves the whole of each.
        sizes = self.members.sum(1)
        return 2 * float(np.linalg.norm(by_fold - sizes * by_fold.sum() / sizes.sum()))
