"""Elementary functions and short sums, in the forms that XLA runs fastest on a CPU.

In double precision XLA vectorises arithmetic and `exp`, but takes logarithms one at a time. It also
hands each reduction to a library whose overhead swamps a sum of a few terms.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.extend.core import JaxprEqn
from jax.scipy.special import erfc, gammaln

from genbayes._scoring.arrays import Array, is_traced
from genbayes._scoring.shortcuts.interpreting import ELEMENTWISE, as_written, interpret

# An axis up to this long is written out entry by entry. A longer one would be slow to compile.
_SHORT = 8
# atanh(s)/s in powers of s², highest first. At s = 1/3 the next term is below rounding error.
_ATANH_SERIES = 1 / np.arange(31.0, 0, -2)


@jax.custom_jvp
@jax.jit
def softplus(x: Array) -> jax.Array:
    """log(1 + eˣ), from the series of log(1 + t) = 2 atanh(t/(2 + t)) for t = exp(−|x|)."""
    t = jnp.exp(-jnp.abs(x))
    s = t / (2 + t)
    square = s * s
    series = reduce(lambda higher, term: higher * square + term, _ATANH_SERIES.tolist())
    return jnp.maximum(x, 0) + 2 * s * series


@softplus.defjvp
def _softplus_with_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return softplus(*primals), jax.nn.sigmoid(*primals) * tangents[0]


def normal_cdf(z: Array) -> jax.Array:
    """Φ(z). JAX's `ndtr` evaluates three error functions, and keeps one."""
    return erfc(-z / 2**0.5) / 2


def log_factorial(x: Array) -> Array:
    """log x!, in NumPy if x is known."""
    return (gammaln if is_traced(x) else scipy.special.gammaln)(x + 1.0)


def total(values: Array, of: Callable[[Array], Array] = jnp.asarray) -> jax.Array:
    """The sum along the first axis of the values, or `of` an elementwise function of them."""
    return reduce(jnp.add, map(of, values)) if len(values) <= _SHORT else of(values).sum(0)


def inner(first: Array, second: Array) -> jax.Array:
    """The sum of products along the first axis. The other axes broadcast."""
    if len(first) > _SHORT:
        return jnp.einsum("i...,i...->...", first, second)
    return reduce(jnp.add, map(jnp.multiply, first, second, strict=True))


def pick(values: Array, index: Array) -> jax.Array:
    """`values[index[b], b]` for each b. The other axes of `values` broadcast with `index`."""
    if len(values) > _SHORT:
        return jnp.take_along_axis(values, index[None], axis=0)[0]
    return reduce(jnp.add, (jnp.where(index == k, value, 0) for k, value in enumerate(values)))


def map_vectors(function: Callable[..., Array], *arrays: Array) -> jax.Array:
    """The number that `function` gives for each set of vectors along the first axis of `arrays`.

    Its arithmetic on short vectors is written out entry by entry, which makes one loop over the
    batch that stores nothing between its steps.
    """

    def written_out(*vectors: Array) -> Array:
        step = partial(_by_entry, len(vectors[0]))
        return interpret(step, jax.make_jaxpr(function)(*vectors), *map(list, vectors))[0]

    mapped = written_out if len(arrays[0]) <= _SHORT else function
    for _ in arrays[0].shape[1:]:
        mapped = jax.vmap(mapped, in_axes=1)
    return mapped(*jnp.broadcast_arrays(*arrays))


def _joined(value: Any) -> Array:
    return jnp.stack(value) if isinstance(value, list) else value


def _by_entry(size: int, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """One step of `map_vectors`, in which a vector may be a list of its entries."""
    name, shapes = eqn.primitive.name, [getattr(v.aval, "shape", None) for v in eqn.outvars]
    if name == "reduce_sum" and isinstance(operands[0], list) and shapes == [()]:
        return [reduce(jnp.add, operands[0])]
    if name in ELEMENTWISE and shapes == [(size,)]:
        entries = [x if isinstance(x, list) else jnp.broadcast_to(x, (size,)) for x in operands]
        return [[as_written(eqn, each)[0] for each in zip(*entries, strict=True)]]
    return as_written(eqn, [_joined(x) for x in operands])
