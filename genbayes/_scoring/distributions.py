"""NumPyro's distributions, seen through the interface of `Unnormalized`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpyro.distributions as dist

from genbayes._scoring.arrays import Array
from genbayes._scoring.unnormalized import Unnormalized


class Normalized(Unnormalized):
    """A NumPyro distribution: the special case in which `log_density` is the log probability."""

    can_sample = True
    is_normalized = True

    def __init__(self, distribution: dist.Distribution) -> None:
        self.distribution = distribution
        self._set_support(distribution.support, tuple(distribution.event_shape))
        self.batch_shape = tuple(distribution.batch_shape)
        self.is_gaussian = type(unexpanded(self)) is dist.MultivariateNormal

    def log_density(self, x: Array) -> jax.Array:
        # NumPyro broadcasts its parameters implicitly.
        with jax.numpy_rank_promotion("allow"):
            return self.distribution.log_prob(self.broadcast(x))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            return self.distribution.sample(key, sample_shape)


def as_density(q: Any) -> Unnormalized:
    """A NumPyro distribution or an `Unnormalized`, behind one interface."""
    if isinstance(q, Unnormalized):
        return q
    if isinstance(q, dist.Distribution):
        return Normalized(q)
    raise TypeError(
        f"A scoring rule needs a NumPyro distribution or an Unnormalized, but got a "
        f"{type(q).__name__}. For a point prediction, use a loss from genbayes.losses."
    )


def name_of(q: Unnormalized) -> str:
    """What the user calls this density."""
    return type(unexpanded(q) or q).__name__


def unexpanded(q: Unnormalized) -> dist.Distribution | None:
    """The NumPyro distribution behind `q`, if any, without the repetition that a plate adds."""
    distribution = q.distribution if isinstance(q, Normalized) else None
    while isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def nested_distributions(q: Any) -> Iterator[Any]:
    """`q` and every distribution that it is built from."""
    if isinstance(q, dist.Distribution | Unnormalized):
        yield q
        q = list(vars(q).values())
    if isinstance(q, list | tuple):
        for part in q:
            yield from nested_distributions(part)
