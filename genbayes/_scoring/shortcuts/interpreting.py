"""Running the traced code of a user's function step by step, on values of our own kind."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

# Each entry of their result reads only the same entry of each operand.
ELEMENTWISE = {
    *("add", "add_any", "sub", "neg", "mul", "div", "rem", "abs", "sign", "max", "min", "clamp"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic"),
    *("tanh", "sin", "cos", "lgamma", "floor", "ceil", "select_n", "convert_element_type", "copy"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}
# These are linear in all their operands at once.
LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "pad"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "rev", "copy"),
}

# The results of one equation, from its operands.
Step = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def interpret(step: Step, jaxpr: Any, *operands: Any) -> list[Any]:
    """The results of a jaxpr, with `step` doing each equation of it and of any `jit`."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *operands], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        inputs, is_call = read(eqn.invars), eqn.primitive.name == "jit"
        results = interpret(step, eqn.params["jaxpr"], *inputs) if is_call else step(eqn, inputs)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def as_written(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The `Step` that changes nothing."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
