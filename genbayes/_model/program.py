"""A traced function whose arrays are arguments, so that new data reuses the compiled code."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

# The older of XLA's two CPU code generators compiles in two thirds of the time, to code as fast.
_COMPILER_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_PROGRAMS_KEPT = 16
_BATCH_ELEMENTS = 2**21
# XLA fuses these into their consumers for nothing, whereas storing their results costs memory.
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "copy"}


def _fingerprint(item: Any) -> Hashable:
    """Everything that a jaxpr computes, with the data that inner `jit`s have captured."""
    if isinstance(item, Jaxpr | ClosedJaxpr):
        jaxpr = getattr(item, "jaxpr", item)
        numbers = {v: (i, v.aval) for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atom: Var | Literal) -> Hashable:
            is_literal = isinstance(atom, Literal)
            return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal else numbers[atom]  # type: ignore[union-attr]

        steps = []
        for eqn in jaxpr.eqns:
            # A custom derivative is a new closure on every trace, and follows from its function.
            custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
            params = [eqn.params["call_jaxpr"]] if custom else sorted(eqn.params.items())
            steps.append((eqn.primitive, tuple(map(read, eqn.invars)), _fingerprint(params)))
            numbers |= {v: (len(steps), i) for i, v in enumerate(eqn.outvars)}
        inputs = tuple(v.aval for v in jaxpr.invars)
        captured = _fingerprint(list(getattr(item, "consts", ())))
        return inputs, captured, tuple(steps), tuple(map(read, jaxpr.outvars))
    if isinstance(item, tuple | list):
        return tuple(map(_fingerprint, item))
    if hasattr(item, "shape") and hasattr(item, "__array__") and not isinstance(item, type):
        is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(item) if is_key else item)
        return values.shape, values.dtype, values.tobytes()
    return item


def _hoist(jaxpr: Jaxpr, num_fixed: int, hot: Sequence[Var | Literal]) -> tuple[Jaxpr, Jaxpr]:
    """Split off the work on data alone that the `hot` outputs need, to be done only once."""
    fixed, moving = list(jaxpr.invars[:num_fixed]), list(jaxpr.invars[num_fixed:])
    from_data, varying, steady = set(fixed), set(moving), []
    for eqn in jaxpr.eqns:
        inputs = {v for v in eqn.invars if isinstance(v, Var)}
        if eqn.effects or inputs & varying:
            varying.update(eqn.outvars)
        else:
            steady.append(eqn)
            from_data.update(eqn.outvars if inputs & from_data else ())

    needed = {v for v in hot if isinstance(v, Var)}
    stored: list[Var] = []
    rest = []
    for eqn in reversed(jaxpr.eqns):
        is_needed = not needed.isdisjoint(eqn.outvars)
        if is_needed and eqn.outvars[0] in from_data and eqn.primitive.name not in _FREE:
            stored += [v for v in eqn.outvars if not isinstance(v, DropVar)]
            continue
        rest.append(eqn)
        needed.update(v for v in eqn.invars if is_needed and isinstance(v, Var))
    prepare = jaxpr.replace(invars=fixed, outvars=stored, eqns=steady, effects=frozenset())
    main = jaxpr.replace(invars=fixed + stored + moving, eqns=rest[::-1])
    return dce_jaxpr(prepare, True, instantiate=True)[0], main


class Program:
    """The code of a traced function that returns a dict, and whatever is compiled from it.

    Programs that compute the same thing are equal, and hold no data.
    """

    is_truly_narrow = False

    def __init__(self, jaxpr: Jaxpr, num_fixed: int, outputs: Any, hot: Sequence[str]) -> None:
        self._jaxpr, self._num_fixed, self._hot = jaxpr, num_fixed, hot
        self._outputs: Any = jax.tree.structure(outputs)
        self._key = _fingerprint(jaxpr), num_fixed, self._outputs
        self._hash = hash(self._key)
        self._batch_sizes: dict[str, int] = {}
        self._compiled: dict[Hashable, Any] = {}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def _positions(self, names: Sequence[str]) -> dict[str, Any]:
        positions = jax.tree.unflatten(self._outputs, range(self._outputs.num_leaves))
        return {name: positions[name] for name in names}

    @cached_property
    def _parts(self) -> tuple[Jaxpr, Jaxpr]:
        hot = [self._jaxpr.outvars[i] for i in jax.tree.leaves(self._positions(self._hot))]
        return _hoist(self._jaxpr, self._num_fixed, hot)

    def batch_size(self, name: str) -> int:
        """For how many inputs to evaluate an entry at once, so that no array grows large."""
        if name not in self._batch_sizes:
            jaxpr = self.select(name)
            arrays: list[Any] = [*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
            largest = max([1, *(array.aval.size for array in arrays)])
            self._batch_sizes[name] = int(np.clip(_BATCH_ELEMENTS // largest, 1, 128))
        return self._batch_sizes[name]

    def prepare(self, fixed: list[Any]) -> list[Any]:
        """The `data` that `call` takes: the fixed inputs, and what follows from them alone."""
        return [*fixed, *(self.compiled(_prepare)(fixed) if self._parts[0].outvars else ())]

    def select(self, name: str) -> Jaxpr:
        """The code for one entry of the function's result, from `data` and the inputs."""
        wanted = set(jax.tree.leaves(self._positions([name])))
        used = [i in wanted for i in range(self._outputs.num_leaves)]
        return dce_jaxpr(self._parts[1], used, instantiate=True)[0]

    def call(self, data: list[Any], name: str, *inputs: Any) -> Any:
        """One entry of the function's result. For use under `jit`."""
        results = jax.core.eval_jaxpr(self.select(name), (), *data, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self._positions([name])[name]), results)

    def compiled(self, function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """`function(program, *static, ...)` under `jit`, shared by every equal program."""
        key = function, static
        if key not in self._compiled:
            jitted = jax.jit(partial(function, self, *static), compiler_options=_COMPILER_OPTIONS)
            self._compiled.setdefault(key, jitted)
        return self._compiled[key]


def _prepare(program: Program, fixed: list[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(program._parts[0], (), *fixed)


def _call_batch(program: Program, name: str, data: list[Any], inputs: Any) -> Any:
    return jax.vmap(partial(program.call, data, name))(*inputs)


@lru_cache(maxsize=_PROGRAMS_KEPT)
def first_equal(program: Program) -> Program:
    """The earliest of the recent programs that equal this one, with its compiled code."""
    return program


@dataclass(frozen=True, eq=False)
class Traced:
    """A program with its own copy of the arrays that it was traced with."""

    program: Program
    constants: list[Any]
    replaceable: Any

    @cached_property
    def data(self) -> list[Any]:
        fixed = jax.device_put(jax.tree.leaves([self.constants, self.replaceable]))
        return self.program.prepare(fixed)

    def batches(self, function: Callable[..., Any], name: str, *inputs: Any) -> Iterator[Any]:
        """`function(program, name, data, inputs)` over equal slices of the inputs' first axis."""
        total, size = len(jax.tree.leaves(inputs)[0]), self.program.batch_size(name)
        compiled = self.program.compiled(function, name)
        for start in range(0, total, size):
            padded = np.minimum(np.arange(start, start + size), total - 1)
            batch = jax.tree.map(lambda x, rows=padded: x[rows], inputs)
            result = compiled(self.data, batch)
            yield jax.tree.map(lambda x, stop=total - start: np.asarray(x)[:stop], result)

    def stream(self, name: str, *inputs: Any) -> Iterator[Any]:
        """One entry of the function's result, for a batch of the inputs at a time."""
        return self.batches(_call_batch, name, *inputs)

    def map(self, name: str, *inputs: Any) -> Any:
        """One entry of the function's result, for each of the inputs."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.stream(name, *inputs))
