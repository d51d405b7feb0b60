"""Reading NumPyro's site messages, including the little that it has no public accessor for."""

from collections.abc import Container, Mapping
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    MaskedDistribution,
    constraints,
)

Site = dict[str, Any]

_NOTE = "genbayes"


def unwrap(fn: Distribution) -> Distribution:
    """The distribution beneath any plates and masks."""
    while isinstance(fn, ExpandedDistribution | MaskedDistribution):
        fn = fn.base_dist
    return fn


def mask_of(fn: Distribution) -> Any:
    """The entries that every mask round a distribution keeps, or None if it has no mask."""
    mask = None
    while isinstance(fn, ExpandedDistribution | MaskedDistribution):
        if isinstance(fn, MaskedDistribution):
            mask = fn._mask if mask is None else mask & fn._mask
        fn = fn.base_dist
    return mask


def support_of(fn: Distribution) -> constraints.Constraint:
    """A user's own distribution may have nothing but a `log_prob`."""
    return unwrap(fn).support or constraints.independent(constraints.real, fn.event_dim)


def is_in_scan(site: Site) -> bool:
    return "_scan_current_index" in site["infer"]


def leave_note(site: Site, value: Any) -> None:
    """Attach an array to a latent site, in a field that gets out of a `scan` or a `cond`."""
    site["intermediates"] = {_NOTE: value}


def notes_of(sites: dict[str, Site]) -> dict[str, Any]:
    """The notes that were left, by site."""
    fields = {name: site.get("intermediates", ()) for name, site in sites.items()}
    return {name: field[_NOTE] for name, field in fields.items() if isinstance(field, dict)}


def is_part_of_a_prior(name: str, earlier: Container[str]) -> bool:
    """Whether NumPyro itself adds a factor of this name, after the sites named `earlier`.

    Its samplers add one for the Jacobian of a constraint, and `CircularReparam` one for a prior.
    """
    is_circular = name.endswith("_factor") and name.removesuffix("factor") + "unwrapped" in earlier
    return is_circular or (name.startswith("_") and name.endswith("_log_det"))


def arrays_in(name: str, value: Any) -> dict[str, Any]:
    """A site's value by name. A dict or a ragged list gives one name, `site.key`, to each array."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, list | tuple):
        parts = [arrays_in("", entry) for entry in value]
        shapes = {part[""].shape if "" in part else None for part in parts}
        value = dict(enumerate(value)) if len(shapes) > 1 or None in shapes else value
    if not isinstance(value, Mapping):
        return {} if value is None or isinstance(value, str) else {name: jnp.asarray(value)}
    return {k: x for key in value for k, x in arrays_in(f"{name}.{key}", value[key]).items()}
