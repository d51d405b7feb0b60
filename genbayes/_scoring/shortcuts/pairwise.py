"""Log ratios from one gradient, where the traced code of log q shows that to be exact.

Call an array a feature if its row j depends on coordinate j of x alone, as do x itself, `x**2` and
`thresholds[items, x]`. Most models of a discrete vector are at most quadratic in their features. If
moving coordinate j shifts them by δⱼ, then log q changes by just ∇ⱼ · δⱼ + δⱼ · Hⱼⱼ δⱼ / 2. So one
gradient serves every coordinate, each of which would otherwise cost a whole evaluation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.flatten_util import ravel_pytree

from genbayes._scoring.arrays import Array
from genbayes._scoring.derivatives import map_coordinates
from genbayes._scoring.shortcuts.elementary import inner
from genbayes._scoring.shortcuts.interpreting import (
    ELEMENTWISE,
    LINEAR,
    Step,
    as_written,
    interpret,
)

# The operands that must not depend on x, if these are to be linear in the others.
_FIXED_OPERANDS = {
    "select_n": slice(0, 1),
    "gather": slice(1, None),
    "dynamic_slice": slice(1, None),
}


@dataclass(eq=False)
class _Node:
    """An array that depends on x. Its other operands are plain arrays, and x has no equation."""

    eqn: JaxprEqn | None = None
    operands: Sequence[Any] = ()
    # As a polynomial in the features; infinite if it is not one.
    degree: float = 1
    keeps_rows: bool = True
    is_feature: bool = True

    @property
    def parents(self) -> list[_Node]:
        return [operand for operand in self.operands if isinstance(operand, _Node)]


def _degree(eqn: JaxprEqn, degrees: list[float]) -> float:
    """The degree of an equation's result, from those of its operands."""
    name, dtype = eqn.primitive.name, _type(eqn.outvars[0]).dtype
    is_float = dtype == jnp.result_type(float)
    # Any other type may round or wrap round, and so may a conversion to integers.
    if len(eqn.outvars) > 1 or not (is_float or dtype == jnp.result_type(int)):
        return np.inf
    if name == "convert_element_type" and (is_float or _type(eqn.invars[0]).dtype.kind != "f"):
        return degrees[0]
    if name in LINEAR or (name in _FIXED_OPERANDS and not any(degrees[_FIXED_OPERANDS[name]])):
        return max(degrees)
    if name in ("mul", "dot_general") or (name == "div" and is_float and not degrees[1]):
        return sum(degrees)
    if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
        return 2 * degrees[0]
    return np.inf


def _type(atom: Any) -> Any:
    return atom.aval


def _keeps_rows(eqn: JaxprEqn, operands: Sequence[Any], size: int) -> bool:
    """Whether row j of an equation's result depends on coordinate j alone."""
    if _type(eqn.outvars[0]).shape[:1] != (size,):
        return False
    if not all(x.keeps_rows for x in operands if isinstance(x, _Node)):
        return False
    match eqn.primitive.name, eqn.params:
        case "broadcast_in_dim", {"broadcast_dimensions": axes}:
            return bool(axes[0] == 0)
        case "concatenate", {"dimension": axis}:
            return bool(axis != 0)
        case "reshape", {"dimensions": None}:
            return True
        case "gather", {"dimension_numbers": axes}:
            # A lookup in a fixed table, whose first axis of results runs over the rows of indices.
            has_rows = _type(eqn.invars[1]).ndim > 1 and 0 not in axes.offset_dims
            return has_rows and not isinstance(operands[0], _Node)
    return eqn.primitive.name in ELEMENTWISE


@dataclass
class _Graph:
    """The steps of log q that depend on x, in order. `x` comes first."""

    size: int
    nodes: list[_Node] = field(default_factory=lambda: [_Node()])

    def add(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Record a step that depends on x, or else carry it out."""
        degrees = [x.degree if isinstance(x, _Node) else 0 for x in operands]
        if not any(degrees):
            return as_written(eqn, operands)
        degree, keeps_rows = _degree(eqn, degrees), _keeps_rows(eqn, operands, self.size)
        is_feature = keeps_rows and degree > 1
        self.nodes.append(_Node(eqn, operands, 1 if is_feature else degree, keeps_rows, is_feature))
        return [self.nodes[-1]] * len(eqn.outvars)

    def behind(self, ends: Sequence[_Node], is_given: Callable[[_Node], bool]) -> list[_Node]:
        """The nodes that `ends` need, in order, going back as far as those that are given."""
        needed = set(ends)
        for node in reversed(self.nodes):
            if node in needed and not is_given(node):
                needed.update(node.parents)
        return [node for node in self.nodes if node in needed]

    def features_behind(self, ends: Sequence[_Node]) -> list[_Node]:
        return [node for node in self.behind(ends, lambda node: node.is_feature) if node.is_feature]

    def run(self, step: Step, ends: Sequence[_Node], given: dict[_Node, Array]) -> list[Array]:
        """The values of `ends`, from the values of some nodes before them."""
        known = dict(given)
        for node in self.behind(ends, given.__contains__):
            if node.eqn and node not in known:
                operands = [known[x] if isinstance(x, _Node) else x for x in node.operands]
                known[node] = step(node.eqn, operands)[0]
        return [known[node] for node in ends]


def _in_floats(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """A step of a polynomial, with floats for its integers so that it can be differentiated."""
    name = eqn.primitive.name
    kept = range(len(operands))[_FIXED_OPERANDS.get(name, slice(0))]
    operands = [x if i in kept else jnp.asarray(x, float) for i, x in enumerate(operands)]
    if name == "convert_element_type":
        return operands
    if name == "dot_general":
        eqn = eqn.replace(params=eqn.params | {"preferred_element_type": None})
    return as_written(eqn, operands)


def pairwise_log_ratios(log_q: Callable[[Array], Array], x: Array, values: Array) -> Array | None:
    """Return log q(y) − log q(x), where y is the vector x with coordinate j set to `values[k, j]`.

    It is None unless log q is at most quadratic in its features.
    """
    graph, code = _Graph(len(x)), jax.make_jaxpr(log_q)(x)
    if code.effects:
        return None
    (result,) = interpret(graph.add, code, graph.nodes[0])
    if not isinstance(result, _Node) or result.degree > 2:
        return None
    features = graph.features_behind([result])
    steps = graph.behind([result], lambda node: node.is_feature)
    multiplied = graph.features_behind(
        [node for node in steps if node.degree == 2 and all(p.degree == 1 for p in node.parents)]
    )

    def features_at(x: Array) -> list[Array]:
        return graph.run(as_written, features, {graph.nodes[0]: x})

    def polynomial(inputs: list[Array]) -> Array:
        return graph.run(_in_floats, [result], dict(zip(features, inputs, strict=True)))[0]

    here = [jnp.asarray(feature, float) for feature in features_at(x)]
    parts = map(
        _slope_and_shift,
        jax.grad(polynomial)(here),
        here,
        jax.vmap(features_at)(values),
        strict=True,
    )
    slopes, shifts = zip(*parts, strict=True)
    change = sum(map(inner, slopes, shifts, strict=True))
    if not multiplied:
        return change
    # Other features may be −∞, which a curvature of 0 would turn into NaN.
    places = [features.index(node) for node in multiplied]
    curvature = _own_curvature(polynomial, here, places)
    shift = jnp.concatenate([shifts[i] for i in places])
    return change + inner(shift, inner(curvature[:, :, None], shift[:, None])) / 2


def _slope_and_shift(slope: Array, old: Array, new: Array) -> tuple[Array, Array]:
    """∇ and δ of one feature, in shapes that broadcast to (columns, alternatives, coordinates)."""

    def by_column(features: Array) -> Array:
        return jnp.moveaxis(features.reshape(*features.shape[:2], -1), -1, 0)

    slope, shift = by_column(slope[None]), by_column(new.astype(float) - old[None])
    if not jnp.issubdtype(new.dtype, jnp.floating):
        return slope, shift
    # An entry that log q never reads may be anything, as the first of `log(x)[1:]` may.
    return slope, jnp.where((slope == 0) & ~jnp.isfinite(shift), 0.0, shift)


def _own_curvature(quadratic: Callable[..., Array], like: list[Array], places: list[int]) -> Array:
    """The Hessian among row j of the inputs at `places`, with j on the last axis.

    It is the same everywhere. Taking it at 0 lets `vmap` see that observations share it.
    """
    zeros = [jnp.zeros(feature.shape) for feature in like]
    origin, unravel = ravel_pytree([zeros[i][0] for i in places])

    def along_row(row: Array, j: Array) -> Array:
        inputs = list(zeros)
        for i, part in zip(places, unravel(row), strict=True):
            inputs[i] = zeros[i].at[j].set(part)
        return quadratic(inputs)

    return map_coordinates(lambda j: jax.hessian(along_row)(origin, j), len(zeros[0]))
