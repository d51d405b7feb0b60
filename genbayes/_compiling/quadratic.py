"""Total losses that are exactly quadratic in a few numbers, whose cost need not grow with the rows.

The Hyvärinen score of an exponential family is quadratic in the natural parameter, and a squared
loss in the coefficients. The traced code shows when that holds, whatever the user called it.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.flatten_util import ravel_pytree

from genbayes._compiling.jaxprs import inputs_of, largest, pruned, size_of
from genbayes._compiling.program import PROGRAMS_KEPT, Program
from genbayes._scoring.shortcuts.interpreting import LINEAR

# Below this many entries in its largest array, a gradient is cheaper than the extra compilation.
MIN_ENTRIES = 40_000
# The curvature of this many features takes 2 MB, and is still quick to multiply by.
_MAX_FEATURES = 512
# The form holds a product for each pair of features, and must be this much smaller than the data.
_ENTRIES_PER_PRODUCT = 10
# These are linear in some operands, provided that the others do not move.
_FIXED_OPERANDS = {"div": slice(1, 2), "select_n": slice(0, 1), "gather": slice(1, 2)}


class Quadratic(NamedTuple):
    """value + slope · δ + δ · curvature · δ / 2, where δ is the features less their centre."""

    centre: Any
    value: Any
    slope: Any
    curvature: Any


class Split(NamedTuple):
    """The code of the row losses in two parts, the second of which is quadratic in the features."""

    to_features: Jaxpr
    to_losses: Jaxpr


def _degree(eqn: JaxprEqn, inputs: list[float]) -> list[float]:
    name = eqn.primitive.name
    if name == "jit":
        return _degrees(eqn.params["jaxpr"], inputs)
    degree = np.inf
    if not any(inputs):
        degree = 0
    elif name in LINEAR or (name in _FIXED_OPERANDS and not any(inputs[_FIXED_OPERANDS[name]])):
        degree = max(inputs)
    elif name == "convert_element_type" and eqn.params["new_dtype"] == np.float64:
        degree = inputs[0]
    elif name in ("mul", "dot_general"):
        degree = sum(inputs)
    elif name == "square" or (name == "integer_pow" and eqn.params["y"] > 0):
        degree = inputs[0] * eqn.params.get("y", 2)
    return [degree] * len(eqn.outvars)


def _degrees(jaxpr: Jaxpr, inputs: Sequence[float]) -> list[float]:
    """The degree of each output as a polynomial in the inputs, or infinity if it is not one."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[float]:
        return [known.get(atom, 0) if isinstance(atom, Var) else 0 for atom in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _degree(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


@lru_cache(maxsize=PROGRAMS_KEPT)
def split(program: Program) -> Split | None:
    """The row losses as a quadratic in a few features, if they are one and that would pay."""
    jaxpr = program.select("terms")
    if jaxpr.effects:
        return None
    *data, z = jaxpr.invars
    small, varying, head, tail = {z}, {z}, [], []
    for eqn in jaxpr.eqns:
        moving = varying.intersection(inputs_of(eqn))
        varying.update(eqn.outvars if moving else ())
        if moving and moving <= small and largest([*eqn.invars, *eqn.outvars]) <= _MAX_FEATURES:
            small.update(eqn.outvars)
        else:
            tail.append(eqn)
        if not moving or eqn.outvars[0] in small:
            head.append(eqn)
    operands = [v for eqn in tail for v in inputs_of(eqn)]
    features: list[Any] = list(dict.fromkeys(v for v in operands if v in small))
    count = sum(map(size_of, features))
    if jaxpr.outvars[0] in small or any(v.aval.dtype != np.float64 for v in features):
        return None
    is_worthwhile = largest(operands) >= max(MIN_ENTRIES, _ENTRIES_PER_PRODUCT * count**2)
    if not (0 < count <= _MAX_FEATURES and is_worthwhile):
        return None
    rows = jaxpr.replace(invars=[*data, *features], eqns=tail)
    if _degrees(rows, [0] * len(data) + [1] * len(features))[0] > 2:
        return None
    return Split(pruned(jaxpr.replace(outvars=features, eqns=head)), pruned(rows))


def _features(parts: Split, data: list[Any], z: jax.Array) -> tuple[jax.Array, Any]:
    return ravel_pytree(jax.core.eval_jaxpr(parts.to_features, (), *data, z))


def expand(
    program: Program, data: list[Any], weights: jax.Array, z: jax.Array, with_curvature: jax.Array
) -> Quadratic:
    """The total loss as a quadratic form centred at `z`.

    The curvature is costly and the same at every centre, so it is left as 0 unless `with_curvature`
    is true.
    """
    parts = split(program)
    assert parts is not None
    centre, unravel = _features(parts, data, z)

    def total(features: jax.Array) -> jax.Array:
        return weights @ jax.core.eval_jaxpr(parts.to_losses, (), *data, *unravel(features))[0]

    def curvature() -> jax.Array:
        along = partial(jax.jvp, jax.grad(total), (centre,))
        axes = jnp.eye(len(centre))
        # Equal batches, because a remainder would be compiled apart.
        size = max(k for k in range(1, 4 * program.batch_size("terms") + 1) if len(centre) % k == 0)
        return jax.lax.map(lambda axis: along((axis,))[1], axes, batch_size=size)

    found = jax.lax.cond(with_curvature, curvature, lambda: jnp.zeros((len(centre),) * 2))
    return Quadratic(centre, *jax.value_and_grad(total)(centre), found)


def evaluate(program: Program, data: list[Any], form: Quadratic, z: jax.Array) -> tuple[Any, Any]:
    """The total loss at `z`, and the magnitude of the terms that were added to get it.

    Rounding error is in proportion to that magnitude, which grows away from the centre.
    """
    parts = split(program)
    assert parts is not None
    step = _features(parts, data, z)[0] - form.centre
    magnitude = abs(step) @ abs(form.slope) + abs(step) @ abs(form.curvature) @ abs(step) / 2
    return form.value + step @ (form.slope + form.curvature @ step / 2), magnitude
