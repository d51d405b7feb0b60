"""Traced code that treats each row apart from the others, and so can run on any number of rows.

An axis is taken for the rows if it has their length. Code in which that is in doubt is not
row-wise, and neither is any operation that is not known here.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from genbayes._model.jaxprs import alone, derivative, opened, shapes

# An operation with no other settings than these acts on each entry alone.
_ELEMENTWISE_SETTINGS = {
    *("accuracy", "new_dtype", "out_dtype", "sharding", "unroll", "weak_type", "y")
}
# These cannot mix rows without losing the row axis from their result, or repeating it.
_STRUCTURAL = {
    *("concatenate", "dot_general", "slice", "split", "squeeze", "stack", "transpose", "unstack"),
    *("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"),
}
_SHAPE_SETTINGS = {"limit_indices", "new_sizes", "shape", "slice_sizes"}


def _has_rows(eqn: JaxprEqn, rows: int) -> bool:
    return any(rows in shape for shape in shapes([*eqn.invars, *eqn.outvars]))


def _is_closed_and_row_wise(closed: Any, rows: int, with_rules: bool) -> bool:
    return (
        closed is not None and not closed.consts and _is_row_wise(opened(closed), rows, with_rules)
    )


def _keeps_rows_apart(eqn: JaxprEqn, rows: int, with_rules: bool) -> bool:
    name, inputs, outputs = eqn.primitive.name, shapes(eqn.invars), shapes(eqn.outvars)
    if name == "jit":
        return _is_closed_and_row_wise(eqn.params["jaxpr"], rows, with_rules)
    if name == "custom_jvp_call":
        # A rule calls its own function, whose rule need not be read again.
        parts = [eqn.params["call_jaxpr"], *([derivative(eqn)] if with_rules else [])]
        return all(_is_closed_and_row_wise(part, rows, with_rules=False) for part in parts)
    if any(s.count(rows) > 1 for s in inputs) or any(s.count(rows) != 1 for s in outputs):
        return False
    if not any(rows in shape for shape in inputs):
        return name == "broadcast_in_dim"
    if name == "reshape":
        before = {prod(shape[: shape.index(rows)]) for shape in (inputs[0], outputs[0])}
        return len(before) == 1 and eqn.params["dimensions"] is None
    if name == "gather":
        paired = eqn.params["dimension_numbers"].operand_batching_dims
        axes = [axis for axis, size in enumerate(inputs[0]) if size == rows]
        return all(axis in paired or eqn.params["slice_sizes"][axis] == rows for axis in axes)
    if name in _STRUCTURAL or name == "broadcast_in_dim":
        return True
    return eqn.params.keys() <= _ELEMENTWISE_SETTINGS and name != "dynamic_update_slice"


def _is_row_wise(jaxpr: Jaxpr, rows: int, with_rules: bool = True) -> bool:
    return all(
        _keeps_rows_apart(eqn, rows, with_rules) for eqn in jaxpr.eqns if _has_rows(eqn, rows)
    )


def is_separable(jaxpr: Jaxpr, rows: int) -> bool:
    """Whether each row of the results, and of their slopes, reads that row of the data alone.

    The last input holds the parameters.
    """
    *_, z = inputs = shapes(jaxpr.invars)
    return rows not in z and all(s.count(rows) < 2 for s in inputs) and _is_row_wise(jaxpr, rows)


def evaluate(jaxpr: Jaxpr, rows: int, new_rows: int, *arguments: Any) -> list[Any]:
    """Row-wise code that was traced on `rows` rows, run on arguments that have `new_rows`."""
    known: dict[Var, Any] = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        if not _has_rows(eqn, rows):
            function, variables = alone(jaxpr, eqn)
            results = function(*read(variables))
        elif eqn.primitive.name == "jit":
            results = evaluate(opened(eqn.params["jaxpr"]), rows, new_rows, *read(eqn.invars))
        elif eqn.primitive.name == "custom_jvp_call":
            results = _with_own_derivative(eqn, rows, new_rows)(*read(eqn.invars))
        else:
            resized = {
                key: tuple(new_rows if size == rows else size for size in eqn.params[key])
                for key in eqn.params.keys() & _SHAPE_SETTINGS
            }
            result = eqn.primitive.bind(*read(eqn.invars), **eqn.params | resized)
            results = result if eqn.primitive.multiple_results else [result]
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _with_own_derivative(eqn: JaxprEqn, rows: int, new_rows: int) -> Callable[..., list[Any]]:
    """A function such as softplus, whose rule for its derivative has to be resized as well."""

    @jax.custom_jvp
    def function(*operands: Any) -> list[Any]:
        return evaluate(opened(eqn.params["call_jaxpr"]), rows, new_rows, *operands)

    @function.defjvp
    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        results = evaluate(opened(derivative(eqn)), rows, new_rows, *primals, *tangents)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    return function
