"""Densities known up to a constant, with the ratios and derivatives that local rules read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, as_floats, is_traced, namespace, vmap_leading
from genbayes._scoring.derivatives import derivatives_along, map_coordinates
from genbayes._scoring.shortcuts.pairwise import pairwise_log_ratios
from genbayes._scoring.supports import DiscreteSupport, Entrywise


@dataclass(frozen=True, eq=False)
class Field:
    """How the terms of one observed field or network depend on each other.

    `edges`, of shape (E, 2), lists each pair of adjacent terms once. It is empty where the terms
    are independent, and None where the dependence reaches too far to list.
    """

    edges: np.ndarray | None


class Patterns(NamedTuple):
    """The distinct neighbourhoods that the nodes of a field can have, so each is scored once.

    `density` and `values` hold one node's conditional density and value for each pattern. `index`,
    shaped like the coordinates, gives each node's pattern, and `counts` says how often each pattern
    occurs in each observation.
    """

    density: Unnormalized
    values: Array
    index: Array
    counts: Array


class Unnormalized:
    """A density or mass function q, known only up to its normalising constant.

    Local rules such as `Hyvarinen` and `Count` can score it, because they read only ratios and
    derivatives of q (Parry 2014, section 3). It cannot act as a likelihood.

    Parameters
    ----------
    log_density
        `log_density(x, *given_row)` is log q(x), plus any constant, for one observation. On a
        discrete support `x` holds integers.
    support
        A NumPyro constraint on one observation. Rules read it to choose their form. For a vector
        use `constraints.real_vector` or `constraints.independent(entry, 1)`.
    given
        Arrays with one row per observation, such as a linear predictor.
    event_shape
        The shape of one observation. Only `rule.entropy` needs it, having no data to look at.

    Examples
    --------
    >>> from numpyro.distributions import constraints
    >>> from genbayes import rules
    >>> q = Unnormalized(
    ...     lambda x, mean: -((x - mean) ** 2) / 2, support=constraints.real, given=([0.0, 1.0],)
    ... )
    >>> rules.Hyvarinen()(q, [2.0, 2.0]).tolist()
    [1.0, -0.5]
    """

    support: constraints.Constraint
    batch_shape: tuple[int, ...] = ()
    # None where only the observations say how long a vector is.
    event_shape: tuple[int, ...] | None
    can_sample: bool = False
    is_normalized: bool = False
    # Whether log q is known to be quadratic on the whole space, so that conditionals are normal.
    is_gaussian: bool = False

    def __init__(
        self,
        log_density: Callable[..., Any],
        *,
        support: constraints.Constraint,
        given: Any = (),
        event_shape: tuple[int, ...] | None = None,
    ) -> None:
        if not callable(log_density):
            raise TypeError("log_density must be a function of one observation, not its value.")
        self._function = log_density
        self._set_support(support, event_shape)
        self._given = [_as_rows(a) for a in (given if isinstance(given, tuple | list) else [given])]
        lengths = {len(array) for array in self._given if array.ndim}
        if len(lengths) > 1:
            raise ValueError(
                f"Each array in given needs one row per observation, but their lengths are "
                f"{sorted(lengths)}. Let log_density close over anything that rows share."
            )
        self.batch_shape = tuple(lengths)

    def _set_support(
        self, support: constraints.Constraint, event_shape: tuple[int, ...] | None
    ) -> None:
        if not isinstance(support, constraints.Constraint):
            raise TypeError(
                f"support must be a NumPyro constraint, such as constraints.real or "
                f"constraints.interval(0, 1), but is {support!r}."
            )
        self.support = (
            support
            if isinstance(support, DiscreteSupport) or not support.event_dim
            else Entrywise(support, 0)
        )
        if event_shape is not None and len(event_shape) != support.event_dim:
            raise ValueError(
                f"event_shape is {event_shape}, but an observation in {support!r} has "
                f"{support.event_dim} axes. For a vector, use constraints.independent(entry, 1)."
            )
        self.event_shape = event_shape if support.event_dim else ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(support={self.support!r}, batch_shape={self.batch_shape})"

    def log_density(self, x: Array) -> jax.Array:
        """log q(x) up to a constant, for each of a batch of observations inside the support."""
        x = self.broadcast(x)
        leading = x.ndim - self.support.event_dim - len(self.batch_shape)
        if not self.batch_shape:
            return vmap_leading(lambda one: self._one(one, *self._given), leading)(x)
        rows = x.shape[leading]
        given = [namespace(a).broadcast_to(a, (rows, *a.shape[1:])) for a in self._given]
        return vmap_leading(lambda batch: jax.vmap(self._one)(batch, *given), leading)(x)

    def _one(self, x: Array, *given_row: Array) -> jax.Array:
        value = jnp.asarray(self._function(x, *given_row), dtype=float)
        if value.shape:
            raise ValueError(
                f"log_density must return one number for one observation, but gave shape "
                f"{value.shape} for an x of shape {x.shape}. Pass per-observation arrays in "
                f"given=(...), and give a vector observation a support such as "
                f"constraints.real_vector."
            )
        return value

    def log_prob(self, value: Any) -> NoReturn:
        """Refuse, because the normalising constant is unknown."""
        raise TypeError(
            f"{type(self).__name__} has no normalising constant, so it is not a likelihood. Use "
            f"score_factor(name, rule, q, obs=...) with a local rule, such as rules.Hyvarinen(), "
            f"rules.Pseudolikelihood() or rules.Count()."
        )

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws of shape `sample_shape + batch_shape + event_shape`, if `can_sample`."""
        raise TypeError(
            f"This {type(self).__name__} has no simulator. Use one of genbayes.families, or "
            f"subclass it with a sample method and can_sample = True."
        )

    def field(self, obs: Any) -> Field | None:
        """The dependence among a rule's terms if `obs` is one field or network, else None."""
        return None

    def probabilities(self, rank: int) -> jax.Array | None:
        """Return q(0), q(1), … in front of `rank` batch axes, if cheaper than their logs."""
        return None

    # What follows is all that local rules use. A family overrides it with cheaper formulas.

    def broadcast(self, x: Array) -> Array:
        """Observations repeated to the batch shape, and as integers if they are discrete."""
        xp = namespace(x)
        x = xp.asarray(x, dtype=int if self.support.is_discrete else float)
        split = x.ndim - self.support.event_dim
        if self.event_shape not in (None, x.shape[split:]):
            raise ValueError(
                f"One observation of this {type(self).__name__} has shape {self.event_shape}, but "
                f"obs has shape {x.shape}. Put replicates first, and flatten a grid row by row."
            )
        try:
            batch_shape = np.broadcast_shapes(x.shape[:split], self.batch_shape)
        except ValueError:
            raise ValueError(
                f"obs holds observations in the shape {x.shape[:split]}, which does not broadcast "
                f"with the batch shape {self.batch_shape} of q. Give q one row per observation."
            ) from None
        return xp.broadcast_to(x, batch_shape + x.shape[split:])

    def coordinates(self, x: Array) -> Array:
        """The free entries of each observation, on one last axis."""
        split = x.ndim - self.support.event_dim
        return x.reshape((*x.shape[:split], math.prod(x.shape[split:])))

    def assemble(self, coordinates: Array) -> Array:
        """The inverse of `coordinates`, where the event shape is known."""
        return coordinates.reshape((*coordinates.shape[:-1], *(self.event_shape or ())))

    def patterns(self, x: Array) -> Patterns | None:
        """Return the distinct neighbourhoods in `x`, or None if that would save no work."""
        return None

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        """∂ⱼ log q and ∂ⱼ² log q for each coordinate j, shaped like `coordinates(x)`."""
        size = self.coordinates(x).shape[-1]
        event_shape = x.shape[x.ndim - self.support.event_dim :]

        def along_axis(j: Array) -> tuple[Array, Array]:
            axis = (jnp.arange(size) == j).reshape(event_shape)
            return derivatives_along(self.log_density, x, axis)

        return map_coordinates(along_axis, size)

    def log_ratios(self, x: Array, values: Array) -> Array:
        """log q(y) − log q(x), where y is x with coordinate j alone set to `values[k, ..., j]`.

        `values` has a first axis of alternatives, followed by the shape of `coordinates(x)`.
        """
        if (ratios := self._pairwise_log_ratios(x, values)) is not None:
            return ratios
        size = values.shape[-1]
        current = self.coordinates(x)[None]

        def moved(j: Array) -> Array:
            chosen = (jnp.arange(size) == j).reshape((1,) * (values.ndim - 1) + (size,))
            return self.log_density(jnp.where(chosen, values, current).reshape(-1, *x.shape))

        return map_coordinates(moved, size) - self.log_density(x)[None, ..., None]

    def _pairwise_log_ratios(self, x: Array, values: Array) -> Array | None:
        """`log_ratios` of a discrete vector from one gradient, if log q allows that."""
        # Only this class says how a batch splits into observations.
        is_by_row = not self.batch_shape or type(self).log_density is Unnormalized.log_density
        if not (self.support.is_discrete and self.support.event_dim == 1 and is_by_row):
            return None
        function, given = (self._one, self._given) if self.batch_shape else (self.log_density, [])
        given = [namespace(a).broadcast_to(a, (x.shape[-2], *a.shape[1:])) for a in given]
        # Where every observation has the same alternatives, their features are found just once.
        shared = _shared_alternatives(values)

        def one(x: Array, values: Array, *given_row: Array) -> Array | None:
            alternatives = values if shared is None else shared
            return pairwise_log_ratios(lambda y: function(y, *given_row), x, alternatives)

        def batch(x: Array, values: Array) -> Array | None:
            return jax.vmap(one)(x, values, *given) if given else one(x, values)

        leading = x.ndim - 1 - len(self.batch_shape)
        ratios = vmap_leading(batch, leading)(x, namespace(values).moveaxis(values, 0, -2))
        return None if ratios is None else jnp.moveaxis(ratios, -2, 0)


def _shared_alternatives(values: Array) -> np.ndarray | None:
    """The values in the shape (alternatives, coordinates), if all observations have the same."""
    if is_traced(values) or not values.size:
        return None
    rows = np.reshape(values, (len(values), -1, values.shape[-1]))
    return rows[:, 0] if np.all(rows == rows[:, :1]) else None


def _as_rows(value: Any) -> Array:
    """An array of floats, unless it holds integers or booleans, which may serve as an index."""
    array = namespace(value).asarray(value)
    if array.dtype.kind in "iu":
        return array.astype(int)
    return array if array.dtype.kind == "b" else as_floats(value)
