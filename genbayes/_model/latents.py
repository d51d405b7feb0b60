"""A model's latent sites, laid end to end in one unconstrained vector."""

from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import ImproperUniform, biject_to, constraints
from numpyro.distributions.transforms import Transform

from genbayes._model.messages import Site, leave_note, mask_of, unwrap
from genbayes._model.tempering import refuse_discrete
from genbayes._model.visits import Choice, Visit


@dataclass(frozen=True)
class Latent:
    """A latent site's place in the unconstrained vector, and its shape there.

    `num_bounds` is 1 if its coordinates are logarithms, as for a scale, and 2 if they are logits.
    """

    name: str
    start: int
    shape: tuple[int, ...]
    is_improper: bool
    num_bounds: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + prod(self.shape))


Layout = dict[str, Latent]


def _bijection(site: Site) -> Transform:
    support = site["fn"].support
    if support.is_discrete:
        refuse_discrete(site["name"])
    try:
        return biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"NUTS cannot move on the support of site '{site['name']}', {support}. "
            "Reparametrise the site with numpyro.handlers.reparam."
        ) from None


def _num_bounds(support: constraints.Constraint) -> int:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.ordered_vector or support is constraints.positive_ordered_vector:
        return 1
    ends = hasattr(support, "lower_bound") + hasattr(support, "upper_bound")
    return 2 if support is constraints.simplex else ends


def discover(layout: Layout, visit: Visit, site: Site) -> Any:
    """Add the site to the layout, and give it any value that it can take."""
    if len(visit.steps) > 1:
        raise ValueError(
            f"Site '{visit.name}' is a latent variable inside nested scans, which NumPyro cannot "
            "index. Flatten them into one scan, or use a plate for the inner one."
        )
    transform = _bijection(site)
    shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
    start = max((latent.span.stop for latent in layout.values()), default=0)
    is_improper = isinstance(unwrap(site["fn"]), ImproperUniform) or mask_of(site["fn"]) is False
    place = visit.name, start, (*visit.steps, *shape)
    layout.setdefault(visit.name, Latent(*place, is_improper, _num_bounds(site["fn"].support)))
    return transform(jnp.zeros(shape))


def constrain(layout: Layout, z: jax.Array, visit: Visit, site: Site) -> Any:
    """The site's value at `z`.

    The log Jacobian is left as a note on the site, so that no mask or scale touches it.
    """
    latent, transform = layout[visit.name], _bijection(site)
    free = z[latent.span].reshape(latent.shape)[visit.step]
    value = transform(free)
    log_jacobian = jnp.sum(transform.log_abs_det_jacobian(free, value))
    missing = numpyro.get_mask() if site["name"].endswith("_unobserved") else None
    if missing is not None:
        # `obs_mask` also makes a latent for each entry that was observed, with no density at
        # all. Nothing reads those, so a standard normal keeps them from drifting for ever.
        squares = jnp.reshape(free**2, (*site["fn"].batch_shape, -1)).sum(-1)
        log_jacobian -= 0.5 * jnp.sum(jnp.where(missing, 0, squares))
    leave_note(site, log_jacobian)
    return value


def unconstrain(choose: Choice, visit: Visit, site: Site) -> Any:
    """The value that `choose` gives. Its unconstrained form is left as a note on the site."""
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    value = jnp.broadcast_to(jnp.asarray(choose(visit, site), float), shape)
    leave_note(site, _bijection(site).inv(value))
    return value
