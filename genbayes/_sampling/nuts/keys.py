"""Random keys for NUTS from SplitMix64, the generator of Java's `SplittableRandom`.

JAX's default generator is a loop that XLA compiles anew at each of NUTS's uses of it, which is
about 40% of the whole compilation. This one is a few fused integer operations.
"""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _output(state: jax.Array, index: jax.Array) -> jax.Array:
    """The generator's output number `index`, counted from 0, when seeded with `state`."""
    x = state + (index.astype(jnp.uint64) + 1) * _GOLDEN_GAMMA
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _outputs(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    state = lax.bitcast_convert_type(key, jnp.uint64)
    return _output(state, jnp.arange(prod(shape)).reshape(shape))


def _as_key(word: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(word, jnp.uint32)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _as_key(seed.astype(jnp.uint64)),
    split=lambda key, shape: _as_key(_outputs(key, shape)),
    random_bits=lambda key, width, shape: _outputs(key, shape).astype(f"uint{width}"),
    fold_in=lambda key, data: _as_key(_output(_outputs(key, ()), jnp.asarray(data))),
    name="splitmix64",
    tag="splitmix",
)


def key_at(seed: jax.Array, index: jax.Array) -> jax.Array:
    """The key of a chain's step `index`, however the chain is cut into calls."""
    word = _output(seed.astype(jnp.uint64), index)
    return jax.random.wrap_key_data(_as_key(word), impl=_SPLITMIX)
