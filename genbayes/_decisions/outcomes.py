"""What an act is chosen against: draws or a discrete distribution, or else a density."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from genbayes._decisions.tables import atom_quantiles, quantiles
from genbayes._scoring.arrays import Array
from genbayes._scoring.quadrature import expectation, quadrature


class Atoms:
    """Sorted values with weights, both of shape (atoms, *rows)."""

    def __init__(self, values: Array, weights: Array) -> None:
        self.values, self.weights = values, weights

    def average(self, function: Callable[[Array], Array], kink: Array) -> Array:
        values = jnp.where(self.weights != 0, function(self.values), 0.0)
        return (self.weights * values).sum(0)

    def quantiles(self, levels: Array) -> Array:
        return atom_quantiles(self.values, self.weights, levels)

    def spread(self, level: Array) -> Array:
        """Return the outcomes' mean distance from the quantile at `level`, or 1 if that is 0."""
        centre = self.quantiles(level)
        deviation = self.average(lambda y: jnp.abs(y - centre), centre)
        return jnp.where(deviation == 0, 1.0, deviation)


class Density:
    """A continuous distribution, integrated afresh for each position of a kink."""

    def __init__(self, q: dist.Distribution) -> None:
        self.q, self._table = q, quadrature(q)

    def average(self, function: Callable[[Array], Array], kink: Array) -> Array:
        return expectation(self.q, function, split=kink)

    def quantiles(self, levels: Array) -> Array:
        return quantiles(self._table, levels)

    def spread(self, level: Array) -> Array:
        """A length over which the density changes little, near the quantile at `level`."""
        offsets = jnp.minimum(level, 1 - level) / 2
        levels = jnp.stack([level - offsets, level, level + offsets])
        return jnp.diff(self.quantiles(levels), axis=0).min(0)


Outcomes = Atoms | Density


def outcomes_of(q: dist.Distribution | Array, shape: tuple[int, ...]) -> Outcomes:
    """Return the outcomes of `q` for acts of this shape. Draws need one axis more than that."""
    if not isinstance(q, dist.Distribution):
        return Atoms(jnp.sort(q, axis=0), np.full((len(q),) + (1,) * len(shape), 1 / len(q)))
    if not q.support.is_discrete:
        return Density(q.expand(shape))
    nodes, log_weights = quadrature(q.expand(shape))
    return Atoms(nodes.astype(float), jnp.exp(log_weights))
