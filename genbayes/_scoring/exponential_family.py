"""Unnormalised densities whose logarithm is linear in the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, as_floats, vmap_leading, with_rank
from genbayes._scoring.unnormalized import Unnormalized


class ExponentialFamily(Unnormalized):
    """The density with log q(x) = natural · statistics(x) + log_base(x), up to a constant.

    Local rules then need only the statistics and their derivatives or differences at the data,
    which do not change with the parameters. The Hyvärinen score is quadratic in `natural`
    (Hyvärinen 2005).

    Parameters
    ----------
    statistics
        Maps one observation to a vector, or to a sequence of arrays that are laid end to end.
    natural
        The natural parameters, on the last axis. Any axes before it run over the observations,
        which makes a regression.
    support
        A NumPyro constraint on one observation.
    log_base
        Maps one observation to the part of log q that has no parameter.
    event_shape
        The shape of one observation. Only `rule.entropy` needs it.

    Examples
    --------
    >>> from numpyro.distributions import constraints
    >>> from genbayes import rules
    >>> normal = ExponentialFamily(lambda x: (x, x**2), [0.0, -0.5], support=constraints.real)
    >>> rules.Hyvarinen()(normal, [0.0, 2.0]).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        statistics: Callable[[Any], Any],
        natural: Any,
        *,
        support: constraints.Constraint,
        log_base: Callable[[Any], Any] | None = None,
        event_shape: tuple[int, ...] | None = None,
    ) -> None:
        self._set_support(support, event_shape)
        self.statistics = statistics
        self.natural = with_rank(as_floats(natural), 1)
        self._base = None if log_base is None else Unnormalized(log_base, support=support)
        self.batch_shape = self.natural.shape[:-1]

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        statistics = vmap_leading(self._flat_statistics, x.ndim - self.support.event_dim)(x)
        linear = jnp.einsum("...p,...p->...", statistics, with_rank(self.natural, statistics.ndim))
        return linear if self._base is None else linear + self._base.log_density(x)

    def _flat_statistics(self, x: Array) -> jax.Array:
        parts = jax.tree.leaves(self.statistics(x))
        flat = jnp.concatenate([jnp.ravel(part) for part in parts]).astype(float)
        if flat.shape != self.natural.shape[-1:]:
            raise ValueError(
                f"statistics gives {flat.size} numbers for one observation, but natural has shape "
                f"{self.natural.shape}. Its last axis needs one entry per statistic."
            )
        return flat
