"""Data frames and series as a model sees them: pandas does the work, and JAX can use the result.

pandas cannot multiply by a parameter, so its objects are wrapped. Every method is passed on to
pandas, and so means what it does there, and whatever comes back is wrapped in turn.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from genbayes._model.inputs.widening import as_array

# Methods that NumPy has too, with another meaning: pandas skips NaN, and divides by n − 1.
_SUMMARIES = (
    *("argmax", "argmin", "cumprod", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var"),
)
# NumPy's functions that call the method of the same name. All others see a bare array.
_CALL_A_METHOD = {*_SUMMARIES, "amax", "amin", "around", "clip", "round"}
# Only NumPy's methods have these options, so a call with one of them means NumPy's method.
_NUMPY_OPTIONS = {"dtype", "initial", "keepdims", "out", "where"}
_ORDERINGS = {np.less, np.less_equal, np.greater, np.greater_equal}
_PLAIN = (pd.Index, pd.api.extensions.ExtensionArray, pd.api.extensions.ExtensionDtype)


class Column(np.ndarray):
    """A series as a NumPy array, whose methods are those of pandas."""

    _index: pd.Index | None = None
    _name: Any = None
    _categories: pd.CategoricalDtype | None = None

    @classmethod
    def of(cls, series: pd.Series) -> Column:
        categories = series.dtype if isinstance(series.dtype, pd.CategoricalDtype) else None
        return _labelled(as_array(series), series.index, series.name, categories)

    def _series(self) -> pd.Series:
        return pd.Series(np.asarray(self), self._index, self._categories, self._name, copy=False)

    def __reduce__(self) -> Any:
        return _labelled, (np.asarray(self), self._index, self._name, self._categories)

    @property
    def __array_priority__(self) -> float:
        # A pandas timestamp would otherwise claim the arithmetic, and then decline it.
        return pd.Timestamp.__array_priority__ + 1 if self.dtype.kind in "mM" else 0

    def __getattr__(self, name: str) -> Any:
        if name in ("_typ", "_values") and self._categories is not None:
            # By these, pandas's functions recognise a series, and so keep its categories' order.
            return getattr(self._series(), name)
        if name.startswith("_") or self.ndim != 1:
            raise AttributeError(f"An array has no attribute {name!r}.")
        found = getattr(self._series(), name)
        is_method = isinstance(found, MethodType)
        return partial(_call_on_copy, found) if is_method else from_pandas(found)

    def __getitem__(self, key: Any) -> Any:
        values, index = np.asarray(self), self._index
        if index is None:
            return values[key]
        if isinstance(key, slice) and not isinstance(key.start or key.stop, str):
            return _labelled(values[key], index[key], self._name, self._categories)
        if isinstance(key, tuple | jax.Array) or key is None or key is Ellipsis:
            return values[key]
        keys = np.asarray(key)
        if keys.dtype != bool and (keys.dtype.kind not in "iu" or _are_labels(index, keys)):
            return from_pandas(self._series().loc[_as_numpy(key)])
        if keys.ndim != 1:
            return values[keys]
        return _labelled(values[keys], index[keys], self._name, self._categories)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    def copy(self, order: Any = "C") -> Column:
        return _labelled(np.array(self), self._index, self._name, self._categories)

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return self @ other if np.ndim(other) else self * other

    def round(self, *args: Any, **kwargs: Any) -> Any:
        return _labelled(np.asarray(self).round(*args, **kwargs), self._index, self._name)

    def clip(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & {"lower", "upper"}:
            return _call(self._series().clip, *args, **kwargs)
        return super().clip(*args, **kwargs)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(pd.api.types.pandas_dtype(dtype), np.dtype):
            values = np.asarray(self).astype(dtype, *args, **kwargs)
            return _labelled(values, self._index, self._name)
        return from_pandas(self._series().astype(dtype))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _CALL_A_METHOD:
            return super().__array_function__(function, types, args, kwargs)
        return function(*_within(_as_numpy, args), **_within(_as_numpy, kwargs))

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Frame) for x in inputs):
            return NotImplemented
        for other in (x for x in inputs if isinstance(x, Column)):
            _refuse_reordered(self._index, other._index)
        if ufunc in _ORDERINGS and self._categories is not None and self._categories.ordered:
            return _call(ufunc, *inputs)
        result = getattr(ufunc, method)(*map(_as_numpy, inputs), **_within(_as_numpy, kwargs))
        is_entrywise = method == "__call__" and ufunc.signature is None
        if is_entrywise and isinstance(result, np.ndarray) and result.shape == self.shape:
            return _labelled(result, self._index, self._name)
        return result


def _labelled(values: np.ndarray, index: Any, name: Any, categories: Any = None) -> Column:
    column = values.view(Column)
    column._index, column._name, column._categories = index, name, categories
    return column


def _summary(name: str) -> Callable[..., Any]:
    """A column's method of this name: that of pandas, unless the call can only mean NumPy's."""

    def method(column: Column, *args: Any, **options: Any) -> Any:
        # NumPy's functions pass None for each option that they were not given.
        given = {key: x for key, x in options.items() if x is not None}
        if column._index is None or given.keys() & _NUMPY_OPTIONS:
            return getattr(np.asarray(column), name)(*args, **options)
        # A column has one axis, so there is nothing to choose.
        given.pop("axis", None)
        return from_pandas(getattr(column._series(), name)(**given))

    return method


for _name in _SUMMARIES:
    setattr(Column, _name, _summary(_name))


def _are_labels(index: pd.Index, keys: np.ndarray) -> bool:
    """Whether whole numbers name a column's entries by label, as in pandas, and not by position."""
    if index.inferred_type != "integer" or index.equals(pd.RangeIndex(len(index))):
        return False
    if not np.isin(keys, index).all():
        return False
    if np.any((keys >= len(index)) | (keys < -len(index))):
        return True
    if np.array_equal(index.to_numpy()[keys], keys):
        return False
    raise ValueError(
        f"The model looks up {np.ravel(keys)[:3].tolist()} in a series whose index is "
        f"{list(index[:3])}, ..., which could mean labels or positions. Say which, with .loc[...] "
        "or .iloc[...]."
    )


def _refuse_reordered(first: pd.Index | None, second: pd.Index | None) -> None:
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return
    if first.isin(second).all() and second.isin(first).all():
        raise ValueError(
            "The model combines two series that have the same labels in different orders, which "
            "pandas would match by label and NumPy by position. Align them with .loc or .reindex, "
            "or call .to_numpy() to match by position."
        )


class _Wrapped:
    """One of pandas's objects, such as a grouping, whose results are wrapped too."""

    _inner: Any

    def __init__(self, inner: Any) -> None:
        object.__setattr__(self, "_inner", inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._inner, name)
        return partial(self._call, found) if isinstance(found, MethodType) else from_pandas(found)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _call(method, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, to_pandas(value))

    def __getitem__(self, key: Any) -> Any:
        return from_pandas(self._inner[to_pandas(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._inner[to_pandas(key)] = to_pandas(value)

    def __iter__(self) -> Iterator[Any]:
        return map(from_pandas, self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)


class Frame(_Wrapped, np.lib.mixins.NDArrayOperatorsMixin):
    """A data frame that becomes a matrix when it meets a parameter."""

    ndim = 2

    @classmethod
    def of(cls, table: Any) -> Frame:
        """A widened copy of a data frame from pandas, or from any library that names columns."""
        if not isinstance(table, pd.DataFrame):
            return cls(pd.DataFrame({name: as_array(table[name]) for name in table.columns}))
        # Columns are taken by position, because their names may repeat.
        columns = {i: _widened(table.iloc[:, i]) for i in range(table.shape[1])}
        return cls(pd.DataFrame(columns, table.index).set_axis(table.columns, axis=1))

    @property
    def values(self) -> np.ndarray:
        return self.to_numpy()

    def to_numpy(self, dtype: Any = None, **options: Any) -> np.ndarray:
        types = list(self._inner.dtypes)
        if dtype is None and types and all(isinstance(t, np.dtype) for t in types):
            # pandas would hold booleans beside numbers as objects, which JAX cannot use.
            dtype = np.result_type(*types) if all(t.kind in "biuf" for t in types) else None
        matrix = np.array(self._inner.to_numpy(dtype, **options), order="C")
        return as_array(matrix) if dtype is None else matrix

    def _by_position(self, value: Any) -> Any:
        """What one of pandas's functions made of a column, with the labels that it has lost."""
        is_pandas = isinstance(value, pd.Series | pd.DataFrame)
        if is_pandas and value.index.equals(pd.RangeIndex(len(self))):
            return value.set_axis(self._inner.index)
        return value

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if method.__name__ in _SUMMARIES and "keepdims" in kwargs:
            return getattr(self.to_numpy(), method.__name__)(*args, **kwargs)
        args, kwargs = _within(self._by_position, (args, kwargs))
        return _call(method, *args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, self._by_position(value))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._inner.columns or name in ("columns", "shape"):
            if hasattr(pd.DataFrame, name):
                return super().__getattr__(name)
            raise AttributeError(
                f"The data frame has no column {name!r}, and pandas has no such method. Its "
                f"columns are {list(self._inner.columns)}; for NumPy's methods, call .to_numpy()."
            )
        if hasattr(pd.DataFrame, name) and not callable(getattr(pd.DataFrame, name)):
            raise ValueError(
                f".{name} is both a column of the data frame and an attribute in pandas. Write "
                f"[{name!r}] for the column, or rename the column to reach the attribute."
            )
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._inner:
            names = list(self._inner.columns)
            raise KeyError(f"The data frame has no column {key!r}. It has {names}.")
        if isinstance(key, tuple) and self._inner.columns.nlevels == 1:
            return self.to_numpy()[key]
        is_numbers = isinstance(key, np.ndarray) and key.dtype.kind in "iu"
        if is_numbers and self._inner.columns.inferred_type != "integer":
            return self.iloc[key]
        return super().__getitem__(self._by_position(key))

    def __contains__(self, name: Any) -> bool:
        return name in self._inner

    def __reduce__(self) -> Any:
        return Frame, (self._inner,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.to_numpy(dtype)

    def __jax_array__(self) -> jax.Array:
        if (matrix := self.to_numpy()).dtype.kind in "biuf":
            return jnp.asarray(matrix)
        text = [name for name, x in self._inner.items() if as_array(x).dtype.kind not in "bif"]
        raise ValueError(
            f"The data frame is used as a matrix, but its columns {text} are not numbers. "
            "Select the numeric columns, or encode these with pandas.get_dummies."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # After `df -= x`, Python gives the name the result.
        kwargs.pop("out", None)
        if any(isinstance(x, jax.Array) for x in inputs):
            return getattr(jnp, ufunc.__name__)(*map(jnp.asarray, inputs), **kwargs)
        if ufunc is np.matmul:
            # This is the product that `to_numpy` would give, but labelled.
            inputs = tuple(1.0 * x if isinstance(x, Frame) else x for x in inputs)
        return _call(getattr(ufunc, method), *inputs, **kwargs)


# JAX's transformations take a frame for its matrix, and give back a plain array.
jax.tree_util.register_pytree_node(
    Frame, lambda x: ([x.to_numpy()], None), lambda _, parts: parts[0]
)


def _widened(series: pd.Series) -> Any:
    is_numeric = series.dtype.kind in "biuf" or series.dtype == object
    return as_array(series) if is_numeric else series.array.copy()


def _within(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a value, or of everything in a plain list, tuple or dict."""
    if type(value) in (list, tuple):
        return type(value)(_within(function, entry) for entry in value)
    if type(value) is dict:
        return {key: _within(function, entry) for key, entry in value.items()}
    return function(value)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, pd.Timestamp | pd.Timedelta) and getattr(value, "tz", None) is None:
        return value.to_numpy()
    return np.asarray(value) if isinstance(value, Column) else value


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of pandas on wrapped arguments, and wrap its result."""
    return from_pandas(function(*to_pandas(args), **to_pandas(kwargs)))


def _call_on_copy(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        raise ValueError(
            f"In a model, a series cannot be changed by {method.__name__}(inplace=True). Leave "
            "that option out, and assign the result."
        )
    return _call(method, *args, **kwargs)


def _one_from_pandas(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return Frame(value)
    if isinstance(value, pd.Series):
        return Column.of(value)
    # Groupings, windows, `.loc` and the like are no data themselves, but lead to some.
    is_data = pd.api.types.is_scalar(value) or isinstance(value, _PLAIN)
    if type(value).__module__.startswith("pandas") and not is_data:
        return _Wrapped(value)
    return value


def _one_to_pandas(value: Any) -> Any:
    if isinstance(value, Column):
        return np.asarray(value) if value._index is None else value._series()
    return value._inner if isinstance(value, _Wrapped) else value


def from_pandas(value: Any) -> Any:
    """What pandas returned, in the form that a model can use."""
    return _within(_one_from_pandas, value)


def to_pandas(value: Any) -> Any:
    """pandas's own objects, in place of any wrapped ones."""
    return _within(_one_to_pandas, value)
