"""A model's code on fewer rows: each distinct row once, and none that has no weight."""

import threading
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from genbayes._model import row_axis
from genbayes._model.jaxprs import shapes
from genbayes._model.program import Traced
from genbayes._model.tracing import trace

_ENTRIES = ("log_prior", "terms", "losses")
# Each size is compiled apart, so sizes are far between, and stop where a gradient is cheap anyway.
_SHRINKAGE = 4
_FEWEST_ROWS = 1500


class Subsets:
    """Versions of a traced model for a quarter of its rows, a sixteenth, and so on.

    A model that is small, or whose rows are not plainly separate in its code, has only itself.
    """

    def __init__(self, whole: Traced, num_rows: int) -> None:
        self._whole, self._num_rows = whole, num_rows
        self._by_size: dict[int, Traced] = {}
        self._lock = threading.Lock()

    @cached_property
    def _code(self) -> tuple[Jaxpr, list[Any]] | None:
        """The row-wise code of the entries, and the data that it reads."""
        jaxpr = self._whole.program.select(*_ENTRIES)
        jaxpr, is_read = dce_jaxpr(jaxpr, True, [False] * len(self._whole.data) + [True])
        if not row_axis.is_separable(jaxpr, self._num_rows):
            return None
        return jaxpr, [x for x, read in zip(self._whole.data, is_read, strict=False) if read]

    def _size_for(self, count: int) -> int:
        size = self._num_rows
        while size // _SHRINKAGE >= max(count, _FEWEST_ROWS) and self._code:
            size //= _SHRINKAGE
        return size

    @cached_property
    def _repeats(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A number for each row, equal where rows are, and one row of each; if few are distinct."""
        if self._size_for(0) == self._num_rows or not self._code:
            return None
        labels = np.zeros(self._num_rows, int)
        for array in (np.asarray(x) for x in self._code[1] if self._num_rows in x.shape):
            by_row = np.moveaxis(array, array.shape.index(self._num_rows), -1)
            for column in np.ndindex(by_row.shape[:-1]):
                codes, values = pd.factorize(by_row[column], use_na_sentinel=False)
                labels, distinct = pd.factorize(labels * len(values) + codes)
                if len(distinct) > self._num_rows // _SHRINKAGE:
                    return None
        return labels, np.unique(labels, return_index=True)[1]

    def _on(self, rows: np.ndarray) -> Traced:
        assert self._code
        (jaxpr, data), size = self._code, len(rows)
        data = [
            np.take(np.asarray(x), rows, x.shape.index(self._num_rows))
            if self._num_rows in x.shape
            else x
            for x in data
        ]
        with self._lock:
            if size not in self._by_size:
                function = partial(_entries, jaxpr, self._num_rows, size)
                z = np.zeros(shapes(jaxpr.invars)[-1])
                self._by_size[size] = trace(function, data, z, hot=("terms",))
        return replace(self._by_size[size], replaceable=data)

    def holding(self, rows: np.ndarray) -> tuple[Traced, np.ndarray]:
        """The smallest version that holds these rows, and their places in it."""
        size = self._size_for(len(rows))
        if size == self._num_rows:
            return self._whole, rows
        return self._on(np.resize(rows, size)), np.arange(len(rows))

    def merged(self, weights: np.ndarray) -> tuple[Traced, np.ndarray]:
        """The smallest version that has the same weighted total, and the weights to give it."""
        rows, totals = np.arange(self._num_rows), weights
        if self._repeats:
            labels, rows = self._repeats
            totals = np.bincount(labels, weights)
        used = np.flatnonzero(totals)
        size = self._size_for(len(used))
        if size == self._num_rows:
            return self._whole, weights
        return self._on(np.resize(rows[used], size)), np.pad(totals[used], (0, size - len(used)))


def _entries(jaxpr: Jaxpr, rows: int, size: int, data: list[Any], z: Any) -> dict[str, Any]:
    return dict(zip(_ENTRIES, row_axis.evaluate(jaxpr, rows, size, *data, z), strict=True))
