"""Indexes that are out of range. JAX would clamp them, and so quietly merge two groups."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from genbayes._model.program import Program, Traced


@lru_cache(maxsize=32)
def _lookups(program: Program, name: str) -> list[JaxprEqn]:
    """Each `parameter[indexes]` outside control flow that has not asked for another treatment."""
    return [
        eqn
        for eqn in program.select(name).eqns
        if eqn.primitive.name == "gather"
        and eqn.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
        and isinstance(eqn.invars[1], Var)
    ]


def _extremes(program: Program, name: str, data: list[Any], z: jax.Array) -> list[jax.Array]:
    jaxpr = program.select(name).replace(outvars=[eqn.invars[1] for eqn in _lookups(program, name)])
    found = jax.core.eval_jaxpr(dce_jaxpr(jaxpr, True, instantiate=True)[0], (), *data, z)
    columns = [indexes.reshape(-1, indexes.shape[-1]) for indexes in found]
    return [jnp.stack([x.min(0, initial=0), x.max(0, initial=0)], 1) for x in columns]


def check_ranges(traced: Traced, z: Any) -> None:
    for name in ("terms", "log_prior"):
        _check(traced, name, z)


def _check(traced: Traced, name: str, z: Any) -> None:
    if not (lookups := _lookups(traced.program, name)):
        return
    extremes = jax.device_get(traced.program.compiled(_extremes, name)(traced.data, z))
    for eqn, by_axis in zip(lookups, extremes, strict=True):
        axes = eqn.params["dimension_numbers"].start_index_map
        for axis, (least, most) in zip(axes, by_axis, strict=True):
            length = eqn.invars[0].aval.shape[axis]  # type: ignore[attr-defined]
            if least < 0 or most >= length:
                raise ValueError(
                    f"The model looks up index {most if most >= length else least - length} in an "
                    f"array of length {length}, where JAX would silently use another entry. "
                    "Number the groups from 0, as np.unique(labels, return_inverse=True) does, "
                    "and pad any masked rows with 0."
                )
