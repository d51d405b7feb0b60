"""What a data site observes, converted and checked: for factors and for sample sites alike."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions.constraints import Constraint, independent, real

from genbayes._model.inputs.widening import as_array
from genbayes._scoring.arrays import is_traced, namespace, require_constant
from genbayes._scoring.supports import contains

Shape = tuple[int, ...]

# Enough rows to find the fault by, in a message that stays short.
_ROWS_LISTED = 5


def as_observed(name: str, obs: Any) -> Any:
    """`obs` as a NumPy array of numbers, unless it is being traced."""
    if isinstance(obs, jax.core.Tracer):
        return obs
    array = as_array(obs)
    if array.dtype.kind not in "bif":
        raise ValueError(
            f"Site '{name}' observes values that are not numbers, such as {array.flat[0]!r}. "
            "Encode them first, for example with pandas.factorize."
        )
    return array


class Observations:
    """A site's `obs` as an array, with whether each observation is `valid`.

    Both are NumPy's unless `obs` is traced. If the support moves with a parameter, any finite
    observation is valid.
    """

    def __init__(self, name: str, obs: Any, support: Constraint) -> None:
        self.name, self.values, self.support = name, as_observed(name, obs), support
        fixed = independent(real, support.event_dim) if is_traced(support) else support
        with jax.ensure_compile_time_eval():
            self.valid = contains(fixed, self.values)

    def require_aligned(self, shape: Shape, other: str, is_entrywise: bool = True) -> None:
        """Refuse predictions of a shape that would pair an observation with several of them."""
        batch = self.values.shape[: max(self.values.ndim - self.support.event_dim, 0)]
        # A custom loss may take any shapes, such as (n, classes) with (n,), but a column is a slip.
        is_column = shape == (*batch, 1) or batch == (*shape, 1)
        if batch and not broadcasts_to(shape, batch) and (is_entrywise or is_column):
            refuse_shapes(self.name, "obs", self.values.shape, f"{other} {shape}")

    def require_valid(self, valid: Any, mask: Any) -> None:
        """Raise at once where the values are known. Traced ones are left to `Target`'s checks."""
        if not is_traced(valid, mask):
            bad = ~np.asarray(valid) & (True if mask is None else np.asarray(mask))
            if bad.any():
                refuse_observations(self.name, self.values, bad, str(self.support))

    def losses(self, function: Callable[[Any], Any], is_field: bool) -> tuple[jax.Array, Any]:
        """The loss that `function` gives each observation, and whether that one is valid.

        An invalid observation has a loss of NaN, if it is not refused at once.
        """
        mask, obs, valid = numpyro.get_mask(), self.values, self.valid
        usable = valid & mask if mask is not None and jnp.shape(mask) == valid.shape else valid
        losses = jnp.asarray(function(self._filled(usable)))
        if obs.ndim and not is_field and losses.shape != obs.shape[: losses.ndim]:
            refuse_shapes(self.name, "the loss", losses.shape, f"obs has {obs.shape}")
        valid = valid.all(tuple(range(losses.ndim, valid.ndim)))
        if mask is None or broadcasts_to(jnp.shape(mask), losses.shape):
            self.require_valid(valid, mask)
        if is_traced(valid) or not valid.all():
            losses = jnp.where(valid, losses, jnp.nan)
        return losses, jnp.broadcast_to(valid, losses.shape)

    def _filled(self, usable: Any) -> Any:
        """The values with harmless ones in the gaps, because a masked NaN spoils a gradient."""
        obs, support = self.values, self.support
        xp = namespace(obs, usable, support)
        if xp is np and usable.all():
            return obs
        if support is real:
            # A custom loss has a domain of its own, and a real observation is sure to be in it.
            first = xp.ravel(obs)[xp.argmax(usable)]
            return xp.where(usable, obs, xp.where(usable.any(), first, 1))
        with jax.ensure_compile_time_eval():
            filler = xp.asarray(support.feasible_like(obs))
        return xp.where(usable.reshape(usable.shape + (1,) * (obs.ndim - usable.ndim)), obs, filler)


def first_rows(flags: np.ndarray) -> str:
    """The first flagged indexes of the leading axis, for a message."""
    rows = np.flatnonzero(np.reshape(flags, (len(np.atleast_1d(flags)), -1)).any(1))
    listed, more = ", ".join(map(str, rows[:_ROWS_LISTED])), len(rows) - _ROWS_LISTED
    return f"row{'s' * (len(rows) > 1)} {listed}" + f" and {more} more" * (more > 0)


def refuse_observations(name: str, obs: np.ndarray, bad: np.ndarray, support: str) -> NoReturn:
    if not np.isfinite(obs[bad] if obs.shape[: bad.ndim] == bad.shape else obs).all():
        raise ValueError(
            f"Site '{name}' observes NaN or infinity in {first_rows(bad)}. Drop those rows, or "
            "leave them out with numpyro.handlers.mask(mask=np.isfinite(obs))."
        )
    raise ValueError(
        f"Site '{name}' observes values outside its support, {support}, in {first_rows(bad)}. "
        "Recode the data, or choose a loss or distribution that suits them."
    )


def refuse_shapes(name: str, what: str, shape: Shape, other: str) -> NoReturn:
    raise ValueError(
        f"At site '{name}', {what} has shape {shape}, but {other}, so observations would be "
        "counted more than once or matched wrongly. Give one value per observation: drop an "
        "axis of length 1 with .squeeze(), and do not sum over the rows."
    )


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


def require_broadcast(name: str, what: str, value: Any, shape: Shape) -> None:
    """Refuse a weight, scale or mask that does not fit losses of this shape."""
    if not broadcasts_to(jnp.shape(value), shape):
        refuse_shapes(name, "the loss", shape, f"its {what} has {jnp.shape(value)}")


def checked_weight(name: str, weight: Any, shape: Shape) -> Any:
    weight = as_observed(name, weight)
    require_broadcast(name, "weight", weight, shape)
    if not is_traced(weight) and (bad := ~(np.isfinite(weight) & (weight >= 0))).any():
        raise ValueError(
            f"The weight of site '{name}' must be finite and not negative, but is not in "
            f"{first_rows(bad)}. To leave rows out, give them weight 0."
        )
    return require_fixed_weight(name, "weight", 1.0 * weight)


def require_fixed_weight(name: str, what: str, value: Any) -> Any:
    return require_constant(
        value,
        f"The {what} of site '{name}' depends on a parameter. With no normaliser to hold it up, "
        f"a learned {what} collapses to 0. Fix it, let a selector choose eta, or learn it in "
        "gb.ExtendedLikelihood, which is normalised.",
    )
