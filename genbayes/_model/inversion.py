"""From the values of the latent sites back to the unconstrained vector."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._compiling.tracing import trace
from genbayes._model import latents
from genbayes._model.predicting.simulation import as_key
from genbayes._model.target import Target
from genbayes._model.visits import Choice


def _unconstrained(target: Target, choose: Choice, key: Any = None) -> dict[str, Any]:
    """The vector z at which the latent sites have the values that `choose` gives."""
    _, notes = target.call.run(partial(latents.unconstrain, choose), key)
    return {"z": jnp.concatenate([notes[latent.name].ravel() for latent in target.latents])}


def unconstrainer(target: Target) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """The inverse of `target.constrain`, for a batch of values."""

    def invert(_: None, values: dict[str, jax.Array]) -> dict[str, Any]:
        return _unconstrained(target, lambda visit, _: values[visit.name][visit.step])

    example = target.constrain(np.zeros((1, target.size)), deterministic=False)
    return partial(trace(invert, None, {k: v[0] for k, v in example.items()}).map, "z")


def strategy_points(target: Target, strategy: Callable[..., Any], keys: np.ndarray) -> np.ndarray:
    """One point for each key, from one of NumPyro's `init_to_*` strategies."""
    # A strategy called with no site returns itself with its options bound.
    choose = strategy if isinstance(strategy, partial) else strategy()

    def initial(_: None, key: jax.Array) -> dict[str, Any]:
        return _unconstrained(target, lambda _, site: choose(site), as_key(key))

    return trace(initial, None, keys[0]).map("z", keys)
