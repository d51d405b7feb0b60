"""A traced function whose arrays are arguments, so that new data reuses the compiled code."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import DropVar, Jaxpr, Var

from genbayes._compiling import jaxprs

# Enough for the models of one analysis, while a loop over many models does not fill the memory.
PROGRAMS_KEPT = 16
# A batch makes no array over 16 MB. A short list of inputs is padded, so its length is capped too.
_BATCH_ELEMENTS = 2**21
_LARGEST_BATCH = 128
# An accelerator has no cache to stay within, and needs large batches to be busy.
_ACCELERATOR_ROOM = 16
# XLA fuses these into their consumers for nothing, whereas storing their results costs memory.
_NOT_STORED = {"broadcast_in_dim", "reshape", "squeeze", "copy"}

# A function of a program, the name of an entry, the data, and a batch of each input.
OnBatch = Callable[..., Any]


def batch_size(entries: int) -> int:
    """For how many inputs to evaluate code at once, if each makes an array of so many entries."""
    room = _BATCH_ELEMENTS * (1 if jax.default_backend() == "cpu" else _ACCELERATOR_ROOM)
    return int(np.clip(room // entries, 1, _LARGEST_BATCH))


def in_batches(function: Callable[..., Any], size: int, *inputs: Any) -> Iterator[Any]:
    """`function` of one batch of the inputs after another. The last is padded to the same size."""
    total = len(jax.tree.leaves(inputs)[0])
    for start in range(0, total, size):
        padded = np.minimum(np.arange(start, start + size), total - 1)
        result = function(*jax.tree.map(lambda x, rows=padded: x[rows], inputs))
        yield jax.tree.map(lambda x, stop=total - start: np.asarray(x)[:stop], result)


def _split_off_data_work(jaxpr: Jaxpr, num_fixed: int, hot: Sequence[Any]) -> tuple[Jaxpr, Jaxpr]:
    """Code for the work on the data alone that the `hot` outputs need, and code for the rest.

    The first runs only once, and its results become further inputs of the second.
    """
    fixed, moving = list(jaxpr.invars[:num_fixed]), list(jaxpr.invars[num_fixed:])
    from_data, varying, constant = set(fixed), set(moving), []
    for eqn in jaxpr.eqns:
        inputs = set(jaxprs.inputs_of(eqn))
        if eqn.effects or inputs & varying:
            varying.update(eqn.outvars)
        else:
            constant.append(eqn)
            from_data.update(eqn.outvars if inputs & from_data else ())

    needed = {v for v in hot if isinstance(v, Var)}
    stored: list[Var] = []
    rest = []
    for eqn in reversed(jaxpr.eqns):
        is_needed = not needed.isdisjoint(eqn.outvars)
        if is_needed and eqn.outvars[0] in from_data and eqn.primitive.name not in _NOT_STORED:
            stored += [v for v in eqn.outvars if not isinstance(v, DropVar)]
            continue
        rest.append(eqn)
        needed.update(jaxprs.inputs_of(eqn) if is_needed else ())
    prepare = jaxpr.replace(invars=fixed, outvars=stored, eqns=constant, effects=frozenset())
    main = jaxpr.replace(invars=fixed + stored + moving, eqns=rest[::-1])
    return jaxprs.pruned(prepare), main


class Program:
    """The code of a traced function that returns a dict, and whatever is compiled from it.

    Each item of the dict is called an entry, and the `hot` ones are those that a sampler evaluates
    at every step. Programs that compute the same thing are equal, and hold no data.
    """

    reads_32_bit_data = False

    def __init__(self, jaxpr: Jaxpr, num_fixed: int, outputs: Any, hot: Sequence[str]) -> None:
        self._jaxpr, self._num_fixed, self._hot = jaxpr, num_fixed, hot
        self._outputs: Any = jax.tree.structure(outputs)
        self._key = jaxprs.fingerprint(jaxpr), num_fixed, self._outputs
        self._hash = hash(self._key)
        self._sizes: dict[str, int] = {}
        self._compiled: dict[Hashable, Any] = {}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def _positions(self, names: Sequence[str]) -> list[Any]:
        positions = jax.tree.unflatten(self._outputs, range(self._outputs.num_leaves))
        return [positions[name] for name in names]

    @cached_property
    def _parts(self) -> tuple[Jaxpr, Jaxpr]:
        hot = [self._jaxpr.outvars[i] for i in jax.tree.leaves(self._positions(self._hot))]
        return _split_off_data_work(self._jaxpr, self._num_fixed, hot)

    def largest(self, name: str) -> int:
        """The size of the largest array that is made on the way to an entry."""
        if name not in self._sizes:
            jaxpr = self.select(name)
            made = [v for eqn in jaxpr.eqns for v in eqn.outvars]
            self._sizes[name] = jaxprs.largest([*jaxpr.outvars, *made])
        return self._sizes[name]

    def batch_size(self, name: str) -> int:
        return batch_size(self.largest(name))

    def precomputed(self, fixed: list[Any]) -> list[Any]:
        """The results of the work on the data alone, which need not be done again at each step."""
        return self.compiled(_precompute)(fixed) if self._parts[0].outvars else []

    def _selected(self, jaxpr: Jaxpr, names: Sequence[str]) -> Jaxpr:
        wanted = [jaxpr.outvars[i] for i in jax.tree.leaves(self._positions(names))]
        return jaxprs.pruned(jaxpr.replace(outvars=wanted))

    def select(self, *names: str) -> Jaxpr:
        """The code for some entries of the function's result, from `data` and the inputs."""
        return self._selected(self._parts[1], names)

    def select_whole(self, *names: str) -> Jaxpr:
        """Like `select`, but from the fixed inputs alone, so with the work on the data left in."""
        return self._selected(self._jaxpr, names)

    def call_many(self, data: list[Any], names: Sequence[str], *inputs: Any) -> list[Any]:
        """Some entries of the function's result, which share their work. For use under `jit`."""
        results = jax.core.eval_jaxpr(self.select(*names), (), *data, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self._positions(names)), results)

    def call(self, data: list[Any], name: str, *inputs: Any) -> Any:
        return self.call_many(data, [name], *inputs)[0]

    def compiled(self, function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """`function(program, *static, ...)` under `jit`, shared by every equal program."""
        key = function, static
        if key not in self._compiled:
            self._compiled.setdefault(key, jax.jit(partial(function, self, *static)))
        return self._compiled[key]


def _precompute(program: Program, fixed: list[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(program._parts[0], (), *fixed)


def _call(program: Program, name: str, data: list[Any], *inputs: Any) -> Any:
    return program.call(data, name, *inputs)


def _call_batch(program: Program, name: str, data: list[Any], *inputs: Any) -> Any:
    return jax.vmap(partial(program.call, data, name))(*inputs)


@lru_cache(maxsize=PROGRAMS_KEPT)
def first_equal(program: Program) -> Program:
    """The earliest of the recent programs that equal this one, with its compiled code."""
    if sys.platform == "linux" and first_equal.cache_info().currsize == PROGRAMS_KEPT:
        # glibc would keep the memory of dropped programs, in pieces too scattered to use again.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
    return program


@dataclass(frozen=True, eq=False)
class Traced:
    """A program with its own copy of the arrays that it was traced with.

    `constants` are the arrays that the function read for itself. `replaceable` is its first
    argument, for which other data of the same shapes may be put.
    """

    program: Program
    constants: list[Any]
    replaceable: Any

    @cached_property
    def fixed(self) -> list[Any]:
        return jax.device_put(jax.tree.leaves([self.constants, self.replaceable]))

    @cached_property
    def data(self) -> list[Any]:
        """What `Program.call` takes: the fixed inputs, and what follows from them alone."""
        return [*self.fixed, *self.program.precomputed(self.fixed)]

    def entry(self, name: str, *inputs: Any) -> Any:
        """One entry of the function's result, for a single input."""
        return jax.device_get(self.program.compiled(_call, name)(self.data, *inputs))

    def stream(self, name: str, *inputs: Any, apply: OnBatch = _call_batch) -> Iterator[Any]:
        """One entry of the function's result, for one batch of the inputs after another.

        `apply` may compute something else from the entry, such as its gradient.
        """
        compiled = partial(self.program.compiled(apply, name), self.data)
        return in_batches(compiled, self.program.batch_size(name), *inputs)

    def map(self, name: str, *inputs: Any, apply: OnBatch = _call_batch) -> Any:
        """The batches of `stream`, joined into one result for each of the inputs."""
        batches = self.stream(name, *inputs, apply=apply)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
