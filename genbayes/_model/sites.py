"""Reading each observed site as losses arranged in rows."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from genbayes._model import observations
from genbayes._model.factors import Factor
from genbayes._model.messages import Site, is_in_scan, mask_of, support_of, unwrap
from genbayes._model.observations import Observations
from genbayes._scoring.arrays import is_traced, namespace
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.rules.forms import measure
from genbayes._scoring.unnormalized import Field, Unnormalized


def _finite_bounds(fn: dist.IntervalCensoredDistribution, bounds: Any) -> jax.Array:
    """Intervals whose open ends, which may be infinite and are never read, copy the other end."""
    left, right = fn.left_censored, fn.right_censored
    is_open = jnp.stack(jnp.broadcast_arrays(left & ~right, right & ~left), -1)
    return jnp.where(is_open, bounds[..., ::-1], bounds)


def is_data(site: Site) -> bool:
    return site["type"] == "sample" and site["infer"].get("role") == "data"


def field_of(site: Site) -> Field | None:
    """The dependence within a site, if it observes one field or network."""
    fn = site.get("fn")
    if isinstance(fn, Factor) and isinstance(fn.predictive, Unnormalized):
        return fn.predictive.field(fn.observed)
    return None


class Observed:
    """An observed site, whether a factor or a likelihood, read in one way.

    `losses` includes the factor's weight and any mask, and `terms` the site's scale as well. `kept`
    is None where there is no mask, and `mask` is then True. A `replacement` is scored in place of
    what the site observed.
    """

    def __init__(self, site: Site, replacement: Any = None) -> None:
        fn = self.fn = site["fn"]
        self.site, self.name, self.field = site, site["name"], field_of(site)
        self.kept = fn.kept if isinstance(fn, Factor) else mask_of(fn)
        self.mask = True if self.kept is None else self.kept
        if isinstance(fn, Factor):
            self.kind, self.label, self.domain = fn.kind, fn.label, fn.domain
            self.value, self.weight = fn.observed, fn.weight
            self.valid, self.losses = fn.valid, -fn.log_factor
            if replacement is not None and fn.evaluate:
                self.losses = jnp.where(self.mask, fn.evaluate(replacement), 0)
        else:
            self.value, self.weight = site["value"], 1.0
            self._read_density(fn)
        # The label shows neither what a rule takes from the support, nor the traced values that
        # a user's own function closes over.
        self.forms, self.settings = getattr(fn, "forms", ()), getattr(fn, "settings", ())
        self.shape, self.scale = jnp.shape(self.losses), site["scale"]
        if self.scale is not None:
            self.scale = observations.as_observed(self.name, self.scale)
            observations.require_broadcast(self.name, "scale", self.scale, self.shape)
        self.is_serial = is_in_scan(site)
        self.axis, self.rows_key = self._find_rows()

    def _read_density(self, fn: Distribution) -> None:
        support, inner = support_of(fn), unwrap(fn)
        self.domain = str(support)
        if isinstance(inner, dist.Unit):
            self.kind, self.label, self.valid = "loss", f"factor {self.name}", True
            self.losses = -fn.log_prob(self.value)
            return
        self.kind = "likelihood"
        self.label = f"log {measure(support)}"
        # NumPyro's own support check calls NumPy on a NumPy value, even if the bounds are traced.
        value = jnp.asarray(self.value) if is_traced(support) else self.value
        checked = self.value
        if isinstance(inner, dist.Independent) and (kept := mask_of(inner.base_dist)) is not None:
            kept = jnp.reshape(kept, jnp.shape(kept) + (1,) * inner.base_dist.event_dim)
            checked = value = jnp.where(kept, value, support.feasible_like(value))
        elif isinstance(inner, dist.IntervalCensoredDistribution):
            checked = value = _finite_bounds(inner, value)
            support = constraints.independent(support, 1)
        seen = Observations(self.name, checked, support)
        seen.require_aligned(fn.batch_shape, "its distribution or plate has")
        seen.require_valid(seen.valid, self.kept)
        # Our form of a logistic regression's density takes no logarithm, which XLA is slow at.
        is_logistic = type(inner) is dist.BernoulliLogits and self.kept is None
        log_density = Normalized(fn).log_density if is_logistic else fn.log_prob
        self.valid, self.losses = seen.valid, -log_density(value)
        if is_traced(self.valid, self.kept):
            self.losses = jnp.where(self.valid | ~jnp.asarray(self.mask), self.losses, jnp.nan)

    def _find_rows(self) -> tuple[int | None, Hashable]:
        """The axis that indexes rows, and a key that is equal for sites that share them."""
        plates = self.site["cond_indep_stack"]
        if self.field is not None:
            return 0, self.name
        if plates and not self.is_serial:
            return plates[-1].dim, (plates[-1].name, plates[-1].size)
        return (0, self.shape[0]) if self.shape else (None, self.name)

    @property
    def terms(self) -> jax.Array:
        """The losses times the site's own scale."""
        if self.scale is None:
            return self.losses
        return observations.require_fixed_weight(self.name, "scale", self.scale) * self.losses

    @property
    def full_weight(self) -> Any:
        """What multiplies each loss: the factor's weight and the site's scale, or 0 if masked."""
        weight = self.weight * (1.0 if self.scale is None else self.scale)
        return jnp.broadcast_to(jnp.where(self.mask, weight, 0.0), self.shape)

    @property
    def unmasked(self) -> jax.Array:
        """The losses as they were before any mask hid them."""
        if isinstance(fn := self.fn, Factor):
            return jnp.where(fn.valid, fn.losses, 0)
        if self.kept is None or self.kind != "likelihood":
            return self.losses
        return -unwrap(fn).log_prob(jnp.asarray(support_of(fn).feasible_like(self.value)))

    def by_row(self, values: Any) -> jax.Array:
        """Values shaped like the losses, summed within each row."""
        values = jnp.broadcast_to(values, self.shape)
        if self.axis is None:
            return values[None]
        others = [i for i in range(values.ndim) if i != self.axis % values.ndim]
        return values.sum(others) if others else values

    def coupling(self) -> jax.Array:
        """The largest relative change in the losses of some rows when the other rows are altered.

        It is 0 where each row reads only its own observation. Only a user's own loss is tested.
        """
        testable = isinstance(fn := self.fn, Factor) and fn.is_custom and self.field is None
        if not (testable and fn.evaluate and self.shape and jnp.ndim(self.value)):
            return jnp.zeros(())
        xp = namespace(self.value)
        before = xp.nan_to_num(self.value)
        # An irregular half of the rows, so that no pattern of lags escapes.
        stays = np.random.default_rng(0).permutation(len(before)) % 2 == 0
        after = xp.where(stays.reshape((-1,) + (1,) * (before.ndim - 1)), before, before[0])
        old, new = fn.evaluate(before)[stays], fn.evaluate(after)[stays]
        return jnp.nanmax(jnp.abs(new - old)) / jnp.nanmax(jnp.abs(old))
