"""Running traced code with some of its steps replaced, however deep they lie.

It reaches into inner functions, loops, branches and the rules of custom derivatives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from genbayes._compiling.jaxprs import CUSTOM_DERIVATIVES, derivative

# Each of these calls an inner function once, and names it in this setting.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def _count_of_equal_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


@dataclass(frozen=True)
class Rewriter:
    """Runs traced code as it stands. A subclass overrides `step` for what it would do otherwise."""

    # Code that is only looked at, and never differentiated, needs no custom derivatives.
    keeps_derivatives = True

    def run(self, jaxpr: Any, *operands: Any) -> list[Any]:
        """The results of a jaxpr."""
        known: dict[Var, Any] = dict(zip(jaxpr.invars, operands, strict=True))
        known.update(zip(jaxpr.constvars, jaxpr.consts, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [self.read(a.val if isinstance(a, Literal) else known[a]) for a in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.step(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def read(self, value: Any) -> Any:
        """A value, as the next step should receive it."""
        return value

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """The results of one equation."""
        name = eqn.primitive.name
        if name in _CALLS:
            return self.run(eqn.params[_CALLS[name]], *operands)
        if loop := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
            return loop(eqn, operands)
        if name not in CUSTOM_DERIVATIVES:
            return self.bind(eqn, operands)
        function: Callable[..., Any] = partial(self.run, eqn.params["call_jaxpr"])
        if self.keeps_derivatives:
            attach = self._with_jvp if name == "custom_jvp_call" else self._with_vjp
            function = attach(eqn, function)
        return function(*operands)

    def bind(self, eqn: JaxprEqn, operands: list[Any], **settings: Any) -> Sequence[Any]:
        """Apply an equation's own primitive, with any of its settings changed."""
        result = eqn.primitive.bind(*operands, **eqn.params | settings)
        return result if eqn.primitive.multiple_results else [result]

    def _scan(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        body, settings = eqn.params["jaxpr"], eqn.params
        # What is scanned over, and what is stacked, has one axis more outside than inside.
        unscanned = _count_of_equal_rank(eqn.invars, body.invars)
        carried = _count_of_equal_rank(eqn.outvars, body.outvars)
        constants, xs = operands[: unscanned - carried], operands[unscanned:]

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(body, *constants, *carry, *x)
            return results[:carried], results[carried:]

        options = {key: settings[key] for key in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, operands[len(constants) : unscanned], xs, **options)
        return [*last, *stacked]

    def _while(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            return self.run(eqn.params["cond_jaxpr"], *operands[:tested], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            # Under `vmap` each lane has its own test, and one that has ended stands still.
            results = self.run(eqn.params["body_jaxpr"], *operands[tested:fixed], *carry)
            lanes = partial(lax.broadcast_in_dim, running := goes_on(carry))
            pairs = zip(results, carry, strict=True)
            return [lax.select(lanes(x.shape, range(running.ndim)), new, x) for new, x in pairs]

        return lax.while_loop(lambda carry: goes_on(carry).any(), step, operands[fixed:])

    def _cond(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        branches = [partial(self.run, branch) for branch in eqn.params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])

    def _with_jvp(self, eqn: JaxprEqn, function: Callable[..., Any]) -> Callable[..., Any]:
        def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
            results = self.run(derivative(eqn), *primals, *tangents)
            return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

        custom = jax.custom_jvp(lambda *operands: function(*operands))
        custom.defjvp(rule)
        return custom

    def _with_vjp(self, eqn: JaxprEqn, function: Callable[..., Any]) -> Callable[..., Any]:
        def backward(operands: Any, cotangents: Any) -> tuple[Any, ...]:
            slopes = self.run(derivative(eqn), *operands, *cotangents)
            return *[None] * eqn.params["num_consts"], *slopes

        custom = jax.custom_vjp(lambda *operands: function(*operands))
        custom.defvjp(lambda *operands: (function(*operands), operands), backward)
        return custom
