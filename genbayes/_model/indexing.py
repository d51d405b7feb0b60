"""Indexes that are out of range. JAX would clamp them, and so quietly merge two groups."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Var

from genbayes._model.program import Program, Traced

_ENTRIES = ("terms", "log_prior")
_UNSAID = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS


def _within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    yield eqn
    if eqn.primitive.name in ("jit", "scan"):
        for inner in eqn.params["jaxpr"].jaxpr.eqns:
            yield from _within(inner)


def _looks_up(eqn: JaxprEqn) -> bool:
    """Whether this holds an `array[index]`, and nothing that asks to clip, fill or drop one."""
    steps = list(_within(eqn))
    has_lookup = any(step.primitive.name in ("gather", "dynamic_slice") for step in steps)
    return has_lookup and all(step.params.get("mode", _UNSAID) == _UNSAID for step in steps)


def _errors(program: Program, data: list[Any], z: jax.Array) -> list[checkify.Error]:
    """Each lookup is checked alone, because checkify would object to the deliberate ones too."""
    jaxpr = program.select(*_ENTRIES)
    lookups = list(filter(_looks_up, jaxpr.eqns))
    operands = [list({v: 0 for v in eqn.invars if isinstance(v, Var)}) for eqn in lookups]
    wanted = [v for variables in operands for v in variables]
    values = jax.core.eval_jaxpr(jaxpr.replace(outvars=wanted), (), *data, z)
    known, errors = dict(zip(wanted, values, strict=True)), []
    for eqn, variables in zip(lookups, operands, strict=True):
        alone = jaxpr.replace(invars=variables, outvars=[], eqns=[eqn])
        checked = checkify.checkify(partial(jax.core.eval_jaxpr, alone, ()), checkify.index_checks)
        errors.append(checked(*map(known.get, variables))[0])
    return errors


def check_ranges(traced: Traced, z: Any) -> None:
    if not any(map(_looks_up, traced.program.select(*_ENTRIES).eqns)):
        return
    for error in traced.program.compiled(_errors)(traced.data, z):
        if found := error.get():
            raise ValueError(
                f"The model has {found.strip()} JAX would silently use another entry. Number the "
                "groups from 0, as np.unique(labels, return_inverse=True) does, pad any masked "
                "rows with 0, and clip an index that is meant to overrun."
            )
