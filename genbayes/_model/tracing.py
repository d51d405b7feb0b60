"""Running a model under JAX's tracer, so that nothing is computed and nothing is compiled."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from genbayes._model.program import Program, Traced, first_equal

# NumPyro's handler stack is shared by all threads, so only one may run a model at a time.
_MODEL_LOCK = threading.RLock()
_NARROW = {"float32", "int32"}


def _forget_narrowed_globals() -> None:
    """Make JAX read the model's global arrays afresh.

    While any cached trace holds a 32-bit copy of an array, as after a plain NumPyro run, JAX hands
    out that copy, rounded and perhaps stale, even in 64-bit mode.
    """
    jax.clear_caches()
    gc.collect()


def _make_jaxpr(function: Callable[..., Any], *inputs: Any) -> tuple[ClosedJaxpr, Any]:
    errors = []

    # A new function each time, because JAX caches traces and the model's globals may change.
    def fresh(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            # A trace that ends in an error never lets go of its arrays.
            errors.append(error)

    with _MODEL_LOCK:
        result = jax.make_jaxpr(fresh, return_shape=True)(*inputs)
    if errors:
        raise errors.pop()
    return result


def run_abstractly(function: Callable[..., Any], *inputs: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr of a function that runs a model, and the shapes of its result."""
    try:
        return _make_jaxpr(function, *inputs)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model passes a parameter, or the result of a jax.numpy function, to NumPy or to "
            "a Python `if`. Use jax.numpy and jnp.where on parameters, and NumPy on data. The "
            "error above shows the line."
        ) from error
    except TypeError as error:
        if not any(dtype in str(error) for dtype in _NARROW):
            raise
    _forget_narrowed_globals()
    return _make_jaxpr(function, *inputs)


def trace(
    function: Callable[..., dict[str, Any]],
    replaceable: Any,
    *inputs: Any,
    hot: Sequence[str] = (),
) -> Traced:
    """Trace `function(replaceable, *inputs)`, where `replaceable` is data that may be swapped."""

    def once() -> Traced:
        closed, outputs = run_abstractly(function, replaceable, *inputs)
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
        constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
        num_fixed = len(constants) + len(jax.tree.leaves(replaceable))
        return Traced(first_equal(Program(jaxpr, num_fixed, outputs, hot)), constants, replaceable)

    traced = once()
    types = {c.dtype.name for c in traced.constants if isinstance(c, np.ndarray)}
    if types & _NARROW and not traced.program.is_truly_narrow:
        _forget_narrowed_globals()
        traced = once()
        traced.program.is_truly_narrow = True
    return traced
