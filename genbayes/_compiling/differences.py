"""The residuals inside a loss that does not say what it predicts, read from its traced code."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from genbayes._compiling.program import Traced
from genbayes._compiling.rewriting import Rewriter


@dataclass(frozen=True)
class _Subtractions(Rewriter):
    """Runs code, and keeps each difference between an array of data and what a parameter moves."""

    # The values that depend on the parameters, by their identity.
    moving: dict[int, Any]
    found: list[jax.Array]

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        # A value inside a loop or a branch could not be carried out of it.
        results = (super().step if eqn.primitive.name == "jit" else Rewriter().step)(eqn, operands)
        fixed = [x for x in operands if id(x) not in self.moving]
        if len(fixed) < len(operands):
            self.moving.update((id(x), x) for x in results)
            if eqn.primitive.name == "sub" and fixed and getattr(fixed[0], "size", 1) > 1:
                self.found.extend(results)
        return results


def differences(traced: Traced, z: jax.Array) -> list[jax.Array]:
    """The residuals at `z` in a list of one array, or an empty list if there are none.

    They are taken to be the last difference, in the code of the row losses, between an array of
    data and a value that depends on the parameters.
    """
    reader = _Subtractions({id(z): z}, [])
    reader.run(traced.program.select_whole("terms"), *traced.fixed, z)
    return reader.found[-1:]
