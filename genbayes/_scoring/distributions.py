"""NumPyro's distributions, seen through the interface of `Unnormalized`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from genbayes._scoring.arrays import Array, aligned, as_floats, with_rank
from genbayes._scoring.shortcuts.elementary import log_factorial, softplus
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

    @property
    def _base(self) -> Any:
        return unexpanded(self)

    def log_density(self, x: Array) -> jax.Array:
        x, base = self.broadcast(x), self._base
        if type(base) is dist.BernoulliLogits:
            return -softplus(jnp.multiply(*aligned(1.0 - 2 * x, base.logits)))
        # NumPyro broadcasts its parameters implicitly.
        with jax.numpy_rank_promotion("allow"):
            return self.distribution.log_prob(x)

    def probabilities(self, rank: int) -> jax.Array | None:
        if type(base := self._base) is dist.BernoulliLogits:
            logits = with_rank(as_floats(base.logits), rank + 1)
            return jnp.concatenate([jax.nn.sigmoid(-logits), jax.nn.sigmoid(logits)])
        if type(base) is dist.CategoricalLogits:
            return jnp.moveaxis(jax.nn.softmax(with_rank(as_floats(base.logits), rank + 1)), -1, 0)
        return None

    def log_ratios(self, x: Array, values: Array) -> Array:
        if type(base := self._base) is not dist.Poisson:
            return super().log_ratios(x, values)
        x = x[None, ..., None]
        # A rate may be 0, and 0 · ∞ would spoil the ratio of a count to itself.
        steps, log_rate = aligned(values - x, jnp.log(as_floats(base.rate))[..., None])
        linear = jnp.where(steps == 0, 0.0, steps * log_rate)
        return linear - (log_factorial(values) - log_factorial(x))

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
