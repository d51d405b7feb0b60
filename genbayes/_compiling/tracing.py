"""Running a model under JAX's tracer, so that nothing is computed and nothing is compiled."""

import gc
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from numpyro.distributions import Distribution

from genbayes._compiling.jaxprs import type_of, uses
from genbayes._compiling.precision import WideCallbacks, Widened, narrowed
from genbayes._compiling.program import Program, Traced, first_equal
from genbayes._compiling.rewriting import Rewriter

# NumPyro's handler stack is shared by all threads, so only one may run a model at a time.
_MODEL_LOCK = threading.RLock()
# JAX keeps the traces of functions such as the body of a `scan`, with the globals that they read
# then. It reuses none that was made under another value of this.
_RUN = jax.make_user_context()
_RUN_NUMBERS = itertools.count()
_NARROW = {"float32", "int32"}
# Common slips, by the words of the error that each one causes inside JAX or NumPy.
_ADVICE = {
    "Indexer must have integer|non-tuple sequence for": (
        "The model indexes a parameter with something other than integers, such as labels, or "
        "codes with gaps. Fill or drop any gaps, and number the groups first: "
        "labels, codes = np.unique(groups, return_inverse=True)."
    ),
    "Invalid type for 'fn'": (
        "numpyro.sample needs a NumPyro distribution. A gb.Unnormalized, or one of gb.families, "
        "is not a likelihood: use gb.score_factor(name, rule, q, obs=...) with a local rule, such "
        "as rules.Hyvarinen(), rules.Pseudolikelihood() or rules.Count()."
    ),
    "as an abstract array": (
        "The model does arithmetic between a parameter and something other than numbers, such as "
        "text, dates or a list. Encode it as an array of numbers first."
    ),
    "'numpy.ndarray' object has no attribute '(cat|dt|str|i?loc|map|values|to_numpy)'": (
        "The model calls one of pandas's methods on a NumPy array. Pass a series, or use NumPy: "
        "np.unique(groups, return_inverse=True) for codes."
    ),
}


def _forget_narrowed_globals() -> None:
    """Make JAX read the model's global arrays afresh.

    While any cached trace holds a 32-bit copy of an array, as after a plain NumPyro run, JAX hands
    out that copy, rounded and perhaps stale, even in 64-bit mode.
    """
    jax.clear_caches()
    gc.collect()


@contextmanager
def _new_run() -> Iterator[None]:
    """A run of a model that reuses no trace, except in NumPyro's checks of its arguments.

    Those compute on constants at once, and would compile each of their steps again in every run.
    """
    validate = Distribution.validate_args

    def as_before(*args: Any, **kwargs: Any) -> None:
        with _RUN(None):
            validate(*args, **kwargs)

    with _RUN(next(_RUN_NUMBERS)):
        Distribution.validate_args = as_before
        try:
            yield
        finally:
            Distribution.validate_args = validate


def _make_jaxpr(function: Callable[..., Any], *inputs: Any) -> tuple[Jaxpr, Any]:
    errors = []

    def guarded(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            # A trace that ends in an error never lets go of its arrays.
            errors.append(error)

    with _MODEL_LOCK, _new_run():
        result = jax.make_jaxpr(guarded, return_shape=True)(*inputs)
    if errors:
        raise errors.pop()
    return result


def run_abstractly(function: Callable[..., Any], *inputs: Any) -> tuple[Jaxpr, Any]:
    """The jaxpr of a function that runs a model, and the shapes of its result."""
    try:
        return _make_jaxpr(function, *inputs)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model passes a parameter, or the result of a jax.numpy function, to NumPy or to "
            "a Python `if`. Use jax.numpy and jnp.where on parameters, and NumPy on data. The "
            "error above shows the line."
        ) from error
    except Exception as error:
        for advice in (text for symptom, text in _ADVICE.items() if re.search(symptom, str(error))):
            raise TypeError(f"{advice} The error above shows the line.") from error
        if not _mixes_widths(error):
            raise
    _forget_narrowed_globals()
    try:
        return _make_jaxpr(function, *inputs)
    except TypeError as error:
        if not _mixes_widths(error):
            raise
    # The model insists on 32 bits somewhere, as in the carry of a loop, so it is traced in them.
    with jax.enable_x64(False):
        narrow = _make_jaxpr(function, *jax.tree.map(narrowed, inputs))
    return _rewritten(Widened(), *narrow, inputs)


def _mixes_widths(error: Exception) -> bool:
    """Whether JAX has complained that 32-bit numbers met 64-bit ones."""
    return isinstance(error, TypeError) and any(dtype in str(error) for dtype in _NARROW)


def _rewritten(rewriter: Rewriter, closed: Jaxpr, outputs: Any, inputs: Any) -> tuple[Jaxpr, Any]:
    """The same code and shapes, traced anew through `rewriter`."""

    def function(*inputs: Any) -> Any:
        # Integers take the width that they were traced with; real numbers are never rounded.
        pairs = zip(jax.tree.leaves(inputs), closed.invars, strict=True)
        operands = [x if x.dtype.kind == "f" else x.astype(type_of(v).dtype) for x, v in pairs]
        return jax.tree.unflatten(jax.tree.structure(outputs), rewriter.run(closed, *operands))

    return _make_jaxpr(function, *inputs)


def trace(
    function: Callable[..., dict[str, Any]], replaceable: Any, *inputs: Any, hot: Sequence[str] = ()
) -> Traced:
    """Trace `function(replaceable, *inputs)`, where `replaceable` is data that may be swapped."""

    def run() -> Traced:
        closed, outputs = run_abstractly(function, replaceable, *inputs)
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            raise TypeError(
                "The model reads a traced value from outside its own run. NumPyro leaks one if a "
                "handlers.scale varies inside a scan: put it round the scan, with an entry for "
                "each step. And do not call a verb under jax.jit, grad or vmap."
            )
        if uses(closed, "pure_callback"):
            closed, outputs = _rewritten(WideCallbacks(), closed, outputs, (replaceable, *inputs))
        jaxpr = closed.replace(constvars=(), invars=[*closed.constvars, *closed.invars])
        constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
        num_fixed = len(constants) + len(jax.tree.leaves(replaceable))
        return Traced(first_equal(Program(jaxpr, num_fixed, outputs, hot)), constants, replaceable)

    traced = run()
    # A 32-bit constant may be a stale copy of a 64-bit array. If it survives, it is genuine.
    types = {c.dtype.name for c in traced.constants if isinstance(c, np.ndarray)}
    if types & _NARROW and not traced.program.reads_32_bit_data:
        _forget_narrowed_globals()
        traced = run()
        traced.program.reads_32_bit_data = True
    return traced
