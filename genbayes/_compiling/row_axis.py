"""Traced code that treats each row apart from the others, and so can run on any number of rows.

An axis is taken for the rows if it has their length. Code in which that is in doubt is not
row-wise, and neither is any operation that is not known here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from genbayes._compiling.jaxprs import derivative, shapes
from genbayes._compiling.rewriting import Rewriter
from genbayes._scoring.shortcuts.interpreting import ELEMENTWISE

# These act on each entry alone.
_ELEMENTWISE = {
    *("exp2", "erf", "erf_inv", "erfc", "cbrt", "acos", "asin", "atan", "atan2", "tan", "acosh"),
    *("asinh", "atanh", "cosh", "sinh", "bessel_i0e", "bessel_i1e", "digamma", "igamma"),
    *("igamma_grad_a", "igammac", "polygamma", "regularized_incomplete_beta", "zeta"),
    *ELEMENTWISE,
    *("round", "is_finite", "xor", "stop_gradient"),
}
# These cannot mix rows without losing the row axis from their result, or repeating it.
_STRUCTURAL = {
    *("concatenate", "dot_general", "slice", "split", "squeeze", "stack", "transpose", "unstack"),
    *("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"),
}
_SHAPE_SETTINGS = {"limit_indices", "new_sizes", "shape", "slice_sizes"}


def _has_rows(eqn: JaxprEqn, rows: int) -> bool:
    return any(rows in shape for shape in shapes([*eqn.invars, *eqn.outvars]))


def _keeps_rows_apart(eqn: JaxprEqn, rows: int, with_rules: bool) -> bool:
    """Whether each row of this step's results reads only the same row of its operands."""
    name, inputs, outputs = eqn.primitive.name, shapes(eqn.invars), shapes(eqn.outvars)
    if name == "jit":
        return _is_row_wise(eqn.params["jaxpr"], rows, with_rules)
    if name == "custom_jvp_call":
        # A rule calls its own function, whose rule need not be read again.
        parts = [eqn.params["call_jaxpr"], *([derivative(eqn)] if with_rules else [])]
        return all(_is_row_wise(part, rows, with_rules=False) for part in parts)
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
    return name in _STRUCTURAL or name in _ELEMENTWISE or name == "broadcast_in_dim"


def _is_row_wise(code: Any, rows: int, with_rules: bool = True) -> bool:
    """Whether every step keeps the rows apart. Data that code has captured cannot be resized."""
    if code is None or getattr(code, "consts", None):
        return False
    steps = (eqn for eqn in code.eqns if _has_rows(eqn, rows))
    return all(_keeps_rows_apart(eqn, rows, with_rules) for eqn in steps)


def is_separable(jaxpr: Jaxpr, rows: int) -> bool:
    """Whether each row of the results, and of their slopes, reads that row of the data alone.

    The last input holds the parameters.
    """
    *_, z = inputs = shapes(jaxpr.invars)
    is_plain = not jaxpr.effects and rows not in z and all(s.count(rows) < 2 for s in inputs)
    return is_plain and _is_row_wise(jaxpr, rows)


@dataclass(frozen=True)
class Resized(Rewriter):
    """Runs row-wise code that was traced on `rows` rows on arguments that have `new_rows`."""

    rows: int
    new_rows: int

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not _has_rows(eqn, self.rows):
            return Rewriter().step(eqn, operands)
        resized = {
            key: tuple(self.new_rows if size == self.rows else size for size in eqn.params[key])
            for key in eqn.params.keys() & _SHAPE_SETTINGS
        }
        return self.bind(eqn, operands, **resized) if resized else super().step(eqn, operands)
