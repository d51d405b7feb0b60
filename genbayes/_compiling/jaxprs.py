"""Reading JAX's traced code: its shapes, its inner functions, and what it computes."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def type_of(atom: Any) -> Any:
    """The shape and dtype of a variable or a literal."""
    return atom.aval


def size_of(atom: Any) -> int:
    return atom.aval.size


def largest(atoms: Iterable[Any]) -> int:
    """The size of the largest of these arrays, or 1 if there are none."""
    return max([1, *map(size_of, atoms)])


def shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]


def inputs_of(eqn: JaxprEqn) -> list[Var]:
    """The variables that an equation reads, which leaves out its literals."""
    return [v for v in eqn.invars if isinstance(v, Var)]


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """The same code with the same inputs, less the steps that no output needs."""
    return dce_jaxpr(jaxpr, True, instantiate=True)[0]


def uses(jaxpr: Jaxpr, *primitives: str) -> bool:
    """Whether any step of the code, however deep, is one of these primitives."""
    return any(
        eqn.primitive.name in primitives
        or any(uses(code, *primitives) for code in jaxprs_in_params(eqn.params))
        for eqn in jaxpr.eqns
    )


@lru_cache(maxsize=32)
def derivative(eqn: JaxprEqn) -> Jaxpr | None:
    """The rule of a function with a custom derivative, unless it refuses to be differentiated.

    For `custom_jvp`, it maps the operands and their tangents to the results and theirs. For
    `custom_vjp`, it maps the operands and the results' cotangents to the operands' cotangents.
    """
    body = eqn.params["call_jaxpr"]
    call = eqn.replace(invars=[*body.invars])
    alone = body.replace(constvars=(), outvars=eqn.outvars, eqns=[call])
    function, primals = partial(jax.core.eval_jaxpr, alone, ()), [type_of(v) for v in body.invars]

    def backward(values: Any, cotangents: Any) -> Any:
        captured = eqn.params["num_consts"]
        return jax.vjp(partial(function, *values[:captured]), *values[captured:])[1](cotangents)

    try:
        if eqn.primitive.name == "custom_vjp_call":
            cotangents = [v.aval.to_tangent_aval() for v in eqn.outvars]
            return jax.make_jaxpr(backward)(primals, cotangents)
        tangents = [aval.to_tangent_aval() for aval in primals]
        return jax.make_jaxpr(partial(jax.jvp, function))(primals, tangents)
    except Exception:
        # The rule is the user's, and need never run if no parameter reaches it.
        return None


def fingerprint(item: Any, with_rules: bool = True) -> Hashable:
    """A hashable value that is equal for two jaxprs only if they compute the same thing.

    It includes the data that inner functions have captured, and `with_rules` the code of any custom
    derivatives.
    """
    if isinstance(jaxpr := item, Jaxpr):
        numbers: dict[Var, Hashable] = {
            v: (i, v.aval) for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])
        }

        def read(atom: Var | Literal) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return numbers[atom]

        steps = []
        for eqn in jaxpr.eqns:
            steps.append((eqn.primitive, tuple(map(read, eqn.invars)), _settings(eqn, with_rules)))
            numbers |= {v: (len(steps), i) for i, v in enumerate(eqn.outvars)}
        inputs = tuple(v.aval for v in jaxpr.invars)
        captured = fingerprint(list(jaxpr.consts))
        return inputs, captured, tuple(steps), tuple(map(read, jaxpr.outvars))
    if isinstance(item, tuple | list):
        return tuple(fingerprint(part, with_rules) for part in item)
    if hasattr(item, "shape") and hasattr(item, "__array__") and not isinstance(item, type):
        is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(item) if is_key else item)
        return values.shape, values.dtype, values.tobytes()
    return item


def _settings(eqn: JaxprEqn, with_rules: bool) -> Hashable:
    if eqn.primitive.name not in CUSTOM_DERIVATIVES:
        return fingerprint(sorted(eqn.params.items()), with_rules)
    # A derivative's rule is a new closure on every trace, so its code stands for it. That code
    # calls the function again, whose rule must not be read a second time.
    rule = fingerprint(derivative(eqn), with_rules=False) if with_rules else None
    return fingerprint(eqn.params["call_jaxpr"], with_rules=False), rule
