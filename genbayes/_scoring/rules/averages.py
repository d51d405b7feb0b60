"""The mean of a score under a distribution, by the most exact method that its space allows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._scoring.arrays import Array, is_traced
from genbayes._scoring.distributions import name_of
from genbayes._scoring.grids import Grid
from genbayes._scoring.quadrature import Quadrature, quadrature
from genbayes._scoring.supports import bounds, is_grid
from genbayes._scoring.unnormalized import Unnormalized

MOST_STATES = 2**16


def average(
    score: Callable[[Array], Array],
    p: Unnormalized,
    q: Unnormalized | None,
    rng_key: Any,
    num_draws: int,
) -> jax.Array:
    """Return E score(X) for X from `p`. If the score also reads `q`, its modes get nodes too."""
    if p.support.event_dim == 0:
        table = quadrature(p, detail=q)
        return table.mean(score(table.nodes))

    known = p if p.event_shape is not None or q is None else q
    rank = len(np.broadcast_shapes(p.batch_shape, q.batch_shape if q else ()))
    if (states := _states(p, known)) is not None:
        x = states.reshape(len(states), *(1,) * rank, *states.shape[1:])
        log_weights = jax.nn.log_softmax(p.log_density(x), axis=0)
        return Quadrature(jnp.asarray(x), log_weights).mean(score(x))

    if not p.can_sample:
        raise ValueError(
            f"Cannot average over this {name_of(p)}: it has no simulator, and is not known to "
            f"have at most {MOST_STATES:,} states. Give a small finite one an event_shape, or "
            f"average rule(q, draws) over draws of your own."
        )
    key = jax.random.key(rng_key) if isinstance(rng_key, int | np.integer) else rng_key
    return score(p.sample(key, (num_draws,) + (1,) * (rank - len(p.batch_shape)))).mean(0)


def _states(p: Unnormalized, known: Unnormalized) -> np.ndarray | None:
    """Every state of a small finite space, in the event shape of `known`; None for any other."""
    limits = bounds(p.support)
    if not is_grid(p.support) or known.event_shape is None or is_traced(limits):
        return None
    if max(map(np.ndim, limits)) > len(known.event_shape):
        return None
    grid = Grid.at(p, np.zeros(known.event_shape))
    if np.log2(grid.last + 1).sum() > np.log2(MOST_STATES):
        return None
    positions = np.indices((grid.last + 1).astype(int)).reshape(len(grid.last), -1).T
    return known.assemble((grid.lower + grid.step * positions).astype(int))
