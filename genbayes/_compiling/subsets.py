"""A model's code on fewer rows: each distinct row once, and none that has no weight."""

import threading
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from genbayes._compiling import row_axis, totals
from genbayes._compiling.jaxprs import shapes
from genbayes._compiling.program import Traced
from genbayes._compiling.tracing import trace
from genbayes._compiling.trial import Trial, uneven, unless_it_fails

_ENTRIES = ("log_prior", "terms")
# Each size is compiled apart, so sizes are far between, and stop where a gradient is cheap anyway.
_SHRINKAGE = 4
_FEWEST_ROWS = 1500


class Subsets:
    """Versions of a traced model for a quarter of its rows, a sixteenth, and so on.

    A model that is small, or whose rows are not plainly separate in its code, has only itself.
    """

    def __init__(self, whole: Traced, trial: Trial) -> None:
        self._whole, self._num_rows, self._trial = whole, trial.num_rows, trial
        self._passed_trial: dict[int, bool] = {}
        self._by_size: dict[int, Traced] = {}
        self._last: tuple[np.ndarray, Traced] | None = None
        self._lock = threading.Lock()

    @cached_property
    def _code(self) -> tuple[Jaxpr, list[Any]] | None:
        """The row-wise code of the entries, and the data that it reads."""
        jaxpr = self._whole.program.select(*_ENTRIES)
        jaxpr, is_read = dce_jaxpr(jaxpr, True, [False] * len(self._whole.data) + [True])
        if not unless_it_fails(partial(row_axis.is_separable, jaxpr, self._num_rows)):
            return None
        return jaxpr, [x for x, read in zip(self._whole.data, is_read, strict=False) if read]

    def _size_for(self, count: int) -> int:
        """The smallest size that holds `count` rows, if that version gives the plain sum."""
        size = self._num_rows
        while size // _SHRINKAGE >= max(count, _FEWEST_ROWS):
            size //= _SHRINKAGE
        if size < self._num_rows and size not in self._passed_trial:
            self._passed_trial[size] = self._trial.passes(partial(self._attempt, size))
        return size if self._passed_trial.get(size) else self._num_rows

    def _attempt(self, size: int) -> tuple[np.ndarray, Any] | None:
        """Row weights for the trial, and the total that the version of this size gives them.

        The weights fall on up to `size` distinct rows from all over the data, and on their repeats.
        """
        if not self._code:
            return None
        labels, rows = self._repeats or (np.arange(self._num_rows),) * 2
        chosen = np.unique(np.linspace(0, len(rows) - 1, size).astype(int))
        weights = uneven(self._num_rows) * np.isin(labels, chosen)
        traced, fewer = self._weighted(rows[chosen], np.bincount(labels, weights)[chosen], size)
        z = self._trial.point
        return weights, totals.evaluated(traced, jax.device_put(fewer), z, z)

    @cached_property
    def _repeats(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A label for each row, which equal rows share, and the first row with each label.

        It is None if too many rows are distinct for merging them to reach a smaller size.
        """
        assert self._code
        labels = np.zeros(self._num_rows, int)
        for array in (np.asarray(x) for x in self._code[1] if self._num_rows in x.shape):
            by_row = np.moveaxis(array, array.shape.index(self._num_rows), -1)
            for column in np.ndindex(by_row.shape[:-1]):
                codes, values = pd.factorize(by_row[column], use_na_sentinel=False)
                labels, distinct = pd.factorize(labels * len(values) + codes)
                if len(distinct) > self._num_rows // _SHRINKAGE:
                    return None
        return labels, np.unique(labels, return_index=True)[1]

    def _on(self, rows: np.ndarray, size: int) -> Traced:
        """The version of this size on these rows, which are repeated to fill it."""
        rows = np.resize(rows, size)
        # All the chains of a fit ask for the same rows, for each stretch of their steps.
        if (last := self._last) and np.array_equal(last[0], rows):
            return last[1]
        assert self._code
        jaxpr, whole = self._code[0], self._num_rows
        data = [_take_rows(x, whole, rows) for x in self._code[1]]
        with self._lock:
            if size not in self._by_size:
                function = partial(_entries, jaxpr, whole, size)
                z = np.zeros(shapes(jaxpr.invars)[-1])
                self._by_size[size] = trace(function, data, z, hot=("terms",))
        self._last = last = rows, replace(self._by_size[size], replaceable=data)
        return last[1]

    def with_rows(self, rows: np.ndarray) -> tuple[Traced, np.ndarray]:
        """The smallest version that holds these rows, and their places in it."""
        size = self._size_for(len(rows))
        if size == self._num_rows:
            return self._whole, rows
        return self._on(rows, size), np.arange(len(rows))

    def _weighted(self, rows: np.ndarray, weights: np.ndarray, size: int) -> tuple[Traced, Any]:
        """The version of this size on these rows, and their weights with 0 for the filling."""
        return self._on(rows, size), np.pad(weights, (0, size - len(rows)))

    def merged(self, weights: np.ndarray, fewest: int = 0) -> tuple[Traced, np.ndarray]:
        """The smallest version, of `fewest` rows or more, with the same total, and its weights."""
        rows, summed = np.arange(self._num_rows), weights
        if self._num_rows // _SHRINKAGE >= _FEWEST_ROWS and self._code and self._repeats:
            labels, rows = self._repeats
            summed = np.bincount(labels, weights)
        used = np.flatnonzero(summed)
        size = self._size_for(max(len(used), fewest))
        if size == self._num_rows:
            return self._whole, weights
        return self._weighted(rows[used], summed[used], size)


def _take_rows(array: Any, num_rows: int, rows: np.ndarray) -> Any:
    has_rows = num_rows in array.shape
    return np.take(np.asarray(array), rows, array.shape.index(num_rows)) if has_rows else array


def _entries(jaxpr: Jaxpr, rows: int, size: int, data: list[Any], z: Any) -> dict[str, Any]:
    return dict(zip(_ENTRIES, row_axis.Resized(rows, size).run(jaxpr, *data, z), strict=True))
