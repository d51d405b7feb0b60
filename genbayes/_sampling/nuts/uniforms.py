"""Random numbers for NUTS from SplitMix64, the generator of Java's `SplittableRandom`.

JAX's default generator is a loop that XLA compiles anew at each use. This one is a few fused
integer operations, and gives any of its outputs directly.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
# With this many random bits, a half can be added exactly, so that no number is 0 or 1.
_BITS = 52


def word(seed: jax.Array, index: Any) -> jax.Array:
    """The generator's 64-bit output number `index`, counted from 0, which can seed another."""
    x = seed.astype(jnp.uint64) + (jnp.asarray(index, jnp.uint64) + 1) * _GOLDEN_GAMMA
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def uniforms(seed: jax.Array, count: int) -> jax.Array:
    """The first `count` outputs, as numbers strictly between 0 and 1."""
    whole = word(seed, np.arange(count)) >> (64 - _BITS)
    # Without the barrier, XLA would compile the generator into every kernel that reads it.
    return lax.optimization_barrier((whole.astype(float) + 0.5) / 2.0**_BITS)


def normals(seed: jax.Array, count: int) -> jax.Array:
    """Standard normal numbers by Box and Muller's method, which is the shortest to compile."""
    radial, angular = uniforms(seed, 2 * count).reshape(2, count)
    return jnp.sqrt(-2 * jnp.log(radial)) * jnp.cos(2 * np.pi * angular)
