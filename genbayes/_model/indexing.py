"""Indexes that are out of range. JAX would clamp them, and so quietly merge two groups."""

from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import JaxprEqn

from genbayes._model.jaxprs import alone, shapes, within
from genbayes._model.program import Program, Traced

_ENTRIES = ("terms", "log_prior")
# checkify fails on a batched loop, and on `jax.checkpoint` in JAX 0.10.
_UNCHECKABLE = {"while", "remat2"}
_UNSAID = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS


def _is_deliberate(eqn: JaxprEqn) -> bool:
    """Whether this asks to clip, fill or drop an index, or slides a window, which JAX clamps."""
    if eqn.primitive.name == "dynamic_slice":
        sizes = zip(eqn.params["slice_sizes"], shapes(eqn.invars)[0], strict=True)
        return any(1 < window < whole for window, whole in sizes)
    return eqn.params.get("mode", _UNSAID) != _UNSAID


def _looks_up(eqn: JaxprEqn) -> bool:
    """Whether this holds an `array[index]`, and nothing that checkify would wrongly refuse."""
    names = {step.primitive.name for step in within(eqn)}
    has_lookup = not names.isdisjoint({"gather", "dynamic_slice"})
    return (
        has_lookup and names.isdisjoint(_UNCHECKABLE) and not any(map(_is_deliberate, within(eqn)))
    )


def _errors(program: Program, data: list[Any], z: jax.Array) -> list[checkify.Error]:
    jaxpr = program.select(*_ENTRIES)
    lookups = [alone(jaxpr, eqn) for eqn in jaxpr.eqns if _looks_up(eqn)]
    wanted = [v for _, variables in lookups for v in variables]
    values = jax.core.eval_jaxpr(jaxpr.replace(outvars=wanted), (), *data, z)
    known = dict(zip(wanted, values, strict=True))
    return [
        checkify.checkify(function, checkify.index_checks)(*map(known.get, variables))[0]
        for function, variables in lookups
    ]


def check_ranges(traced: Traced, z: Any) -> None:
    if not any(map(_looks_up, traced.program.select(*_ENTRIES).eqns)):
        return
    for error in traced.program.compiled(_errors)(traced.data, z):
        if found := error.get():
            raise ValueError(
                f"The model has {found.strip()} JAX would silently use another entry. Number the "
                "groups from 0, as np.unique(labels, return_inverse=True) does, pad any masked "
                "rows with 0, and use jnp.clip(index, 0, n - 1) on one that is meant to overrun."
            )
