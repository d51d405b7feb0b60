"""Traced code that treats each row apart from the others, and so can run on any number of rows.

An axis is taken for the rows if it has their length. Code in which that is in doubt is not
row-wise, and neither is any operation that is not known here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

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
_BODY = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]


def _has_rows(eqn: JaxprEqn, rows: int) -> bool:
    return any(rows in shape for shape in shapes([*eqn.invars, *eqn.outvars]))


def _keeps_rows_apart(eqn: JaxprEqn, rows: int) -> bool:
    name, inputs, outputs = eqn.primitive.name, shapes(eqn.invars), shapes(eqn.outvars)
    if name in _BODY:
        body = eqn.params[_BODY[name]]
        return not body.consts and is_row_wise(body.jaxpr, rows)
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


def is_row_wise(jaxpr: Jaxpr, rows: int) -> bool:
    """Whether each row of the results depends on no other row of the inputs."""
    return all(_keeps_rows_apart(eqn, rows) for eqn in jaxpr.eqns if _has_rows(eqn, rows))


def evaluate(jaxpr: Jaxpr, rows: int, new_rows: int, *arguments: Any) -> list[Any]:
    """Row-wise code that was traced on `rows` rows, run on arguments that have `new_rows`."""
    known: dict[Var, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        if not _has_rows(eqn, rows):
            variables = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, Var)))
            alone = jaxpr.replace(constvars=(), invars=variables, outvars=eqn.outvars, eqns=[eqn])
            results = jax.core.eval_jaxpr(alone, (), *read(variables))
        elif eqn.primitive.name == "jit":
            results = evaluate(eqn.params["jaxpr"].jaxpr, rows, new_rows, *read(eqn.invars))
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
    body = eqn.params["call_jaxpr"].jaxpr
    call = body.replace(eqns=[eqn.replace(invars=body.invars)], outvars=eqn.outvars)

    def like_inputs(arrays: Any) -> list[jax.ShapeDtypeStruct]:
        dtypes = map(jax.dtypes.result_type, arrays)
        return list(map(jax.ShapeDtypeStruct, shapes(body.invars), dtypes))

    @jax.custom_jvp
    def function(*operands: Any) -> list[Any]:
        return evaluate(body, rows, new_rows, *operands)

    @function.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        original = partial(jax.jvp, partial(jax.core.eval_jaxpr, call, ()))
        rule = jax.make_jaxpr(original)(like_inputs(primals), like_inputs(tangents))
        results = evaluate(rule.jaxpr, rows, new_rows, *rule.consts, *primals, *tangents)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    return function
