"""The integer seeds that all of a verb's randomness comes from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def seed_of(rng_key: Any) -> int:
    """The integer behind a user's `rng_key`, so that 7 and `jax.random.key(7)` are the same."""
    if isinstance(rng_key, jax.Array) and jnp.issubdtype(rng_key.dtype, jax.dtypes.prng_key):
        rng_key = jax.random.key_data(rng_key)
    words = np.asarray(rng_key)
    if words.dtype.kind not in "iu" or words.shape not in ((), (2,), (4,)) or np.any(words < 0):
        raise ValueError(f"rng_key must be one JAX key or an integer, 0 or more, not {rng_key!r}.")
    return sum(int(word) << 32 * i for i, word in enumerate(words.ravel()[::-1]))


def new_seed(rng: np.random.Generator) -> int:
    """The seed of a task, drawn before it starts so that no result depends on where it runs."""
    return int(rng.integers(2**63))
