"""Indexes that are out of range. JAX would clamp or wrap them, and so quietly merge two groups.

The check runs the code with a made-up number in place of each entry that does not exist. If the
results depend on that number, an index is at fault; one that a mask hides is harmless.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jax.lax import GatherScatterMode

from genbayes._compiling.jaxprs import type_of, uses
from genbayes._compiling.program import Program, Traced
from genbayes._compiling.rewriting import Rewriter

# Two are valid as probabilities or variances, and two are far enough apart to cross any kink.
_STAND_INS = (0.37, 0.81, -30.0, 30.0)
# A negative index is moved this far down, to tell it from one that was never going to wrap.
_WRAPPED = 2**30
_DISTRIBUTIONS = str(Path(numpyro.distributions.__file__).parent)
_SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
_INDEXING = {"gather", "dynamic_slice", *_SCATTERS}

_IN_A_FIT = (
    "Number the groups from 0, as np.unique(labels, return_inverse=True) does, and drop or mask "
    "rows whose group is missing, which pandas codes as -1. For an index that is meant to overrun "
    "or wrap, write jnp.clip(index, 0, n - 1) or index % n."
)


def _is_deliberate(eqn: JaxprEqn) -> bool:
    """Whether a lookup says what to do past the end: to clip, or to fill with a chosen value."""
    if eqn.params["mode"] == GatherScatterMode.CLIP:
        # Under `vmap`, a plain lookup of one entry also clips, but keeps an axis of length 1.
        return bool(eqn.params["dimension_numbers"].collapsed_slice_dims)
    fill, dtype = eqn.params["fill_value"], type_of(eqn.outvars[0]).dtype
    if fill is None or dtype == np.bool_:
        return fill is not None and not fill
    return not (np.isnan(fill) or (dtype.kind == "i" and fill == np.iinfo(dtype).min))


@dataclass(frozen=True)
class _WithStandIns(Rewriter):
    """Runs code with `stand_in` for each missing entry, and tells `report` where one is missing."""

    stand_in: Any
    report: Callable[..., None] | None = None
    # Each sum of an index and a constant, with the index, by the identity of the sum.
    shifted: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    keeps_derivatives = False

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        # NumPyro's distributions count from the end on purpose, and check their own values.
        if source_info_util.summarize(eqn.source_info).startswith(_DISTRIBUTIONS):
            return Rewriter().step(eqn, operands)
        name, results = eqn.primitive.name, super().step(eqn, operands)
        if name == "add" and isinstance(eqn.invars[1], Literal):
            self.shifted[id(results[0])] = results[0], operands[0]
        elif name == "select_n" and self._wraps(operands[1], operands[-1]):
            mark = _WRAPPED if operands[1].dtype.itemsize >= 4 else 0
            return [jnp.where(operands[1] < 0, operands[1] - mark, results[0])]
        elif name in _INDEXING and _is_number(results[0]) and results[0].size:
            check = {"gather": self._gather, "dynamic_slice": self._slice}.get(name, self._scatter)
            return [check(eqn, results[0], *operands).astype(results[0].dtype)]
        return results

    def _wraps(self, index: Any, alternative: Any) -> bool:
        """Whether this is JAX's choice between i and i + n, for an i that is not a literal."""
        is_shifted = self.shifted.get(id(alternative), (None, None))[1] is index
        is_literal = np.ndim(index) == 0 and not isinstance(index, jax.core.Tracer)
        return is_shifted and not is_literal and index.dtype.kind == "i"

    def _outside(
        self, indexes: Any, shape: Sequence[int], axes: Sequence[int], is_strict: Sequence[bool]
    ) -> jax.Array:
        """Whether each vector of indexes on the last axis wraps, or leaves a strict axis."""
        found = jnp.zeros(indexes.shape[:-1], bool)
        for position, (axis, strict) in enumerate(zip(axes, is_strict, strict=True)):
            index = indexes[..., position].astype(int)
            is_wrapped = index <= -_WRAPPED
            is_outside = (index < 0) | (index >= shape[axis]) if strict else is_wrapped
            if self.report:
                first = jnp.ravel(index + _WRAPPED * is_wrapped)[jnp.argmax(is_outside)]
                tell = partial(jax.debug.callback, partial(self.report, axis, shape[axis]))
                jax.lax.cond(is_outside.any(), tell, lambda _: None, first)
            found |= is_outside
        return found

    def _gather(self, eqn: JaxprEqn, result: Any, table: Any, indexes: Any) -> jax.Array:
        numbers = eqn.params["dimension_numbers"]
        axes, is_plain = numbers.start_index_map, not _is_deliberate(eqn)
        # A window of several entries slides no further than the end, as JAX documents.
        is_strict = [is_plain and eqn.params["slice_sizes"][axis] == 1 for axis in axes]
        outside = self._outside(jnp.asarray(indexes), table.shape, axes, is_strict)
        return jnp.where(jnp.expand_dims(outside, numbers.offset_dims), self._like(result), result)

    def _slice(self, eqn: JaxprEqn, result: Any, table: Any, *starts: Any) -> jax.Array:
        is_strict = [size == 1 for size in eqn.params["slice_sizes"]]
        outside = self._outside(jnp.array(starts), table.shape, range(len(starts)), is_strict)
        return jnp.where(outside, self._like(result), result)

    def _scatter(self, eqn: JaxprEqn, result: Any, table: Any, indexes: Any, updates: Any) -> Any:
        """JAX drops what is written out of range, so a stand-in carries that to the result."""
        # JAX's own functions count by dropping integers, and loops often drop one last write.
        is_by_group = result.dtype.kind == "f" and np.ndim(indexes) > 1
        if not is_by_group or eqn.params["mode"] == GatherScatterMode.CLIP:
            return result
        numbers = eqn.params["dimension_numbers"]
        axes = numbers.scatter_dims_to_operand_dims
        outside = self._outside(jnp.asarray(indexes), table.shape, axes, [True] * len(axes))
        lost = jnp.where(jnp.expand_dims(outside, numbers.update_window_dims), abs(updates), 0)
        # The pattern is uneven, so that it does not cancel in a difference of two entries.
        pattern = jnp.cos(jnp.arange(result.size)).reshape(result.shape)
        return result + self.stand_in * lost.sum() * pattern

    def _like(self, result: Any) -> jax.Array:
        """The stand-in in the type of `result`. As a boolean, it is rounded to the nearer one."""
        return (self.stand_in > 0.5 if result.dtype == bool else self.stand_in).astype(result.dtype)


def _is_number(array: Any) -> bool:
    return not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _with_stand_in(
    program: Program, names: tuple[str, ...], operands: list[Any], stand_in: Any, report: Any = None
) -> list[Any]:
    return _WithStandIns(stand_in, report).run(program.select_whole(*names), *operands)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.any((first != second) & np.isfinite(first) & np.isfinite(second)))


def check_ranges(
    traced: Traced,
    *inputs: Any,
    names: tuple[str, ...] = ("terms", "log_prior", "values"),
    cure: str = _IN_A_FIT,
) -> None:
    """Refuse an index that is out of range, if it changes any of these entries at these inputs."""
    program = traced.program
    if not uses(program.select_whole(*names), *_INDEXING):
        return
    operands = [*traced.fixed, *jax.tree.leaves(inputs)]
    run = partial(program.compiled(_with_stand_in, names), operands)
    first = jax.device_get(run(np.float64(_STAND_INS[0])))
    others = (jax.device_get(run(np.float64(stand_in))) for stand_in in _STAND_INS[1:])
    if not any(any(map(_differ, first, other, strict=True)) for other in others):
        return

    found: list[tuple[int, int, int]] = []
    locate = partial(_with_stand_in, program, names, report=lambda *where: found.append(where))
    jax.block_until_ready(jax.jit(locate)(operands, np.float64(_STAND_INS[0])))
    jax.effects_barrier()
    axis, size, index = max(found, key=lambda where: int(where[2]))
    raise ValueError(
        f"In the model, index {index} is out of bounds for axis {axis} with size {size}, and JAX "
        f"would silently use another entry or none. {cure}"
    )
