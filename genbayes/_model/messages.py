"""Reading NumPyro's site messages, including the little that it has no public accessor for."""

from typing import Any

from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution

Site = dict[str, Any]


def unwrap(fn: Distribution) -> Distribution:
    """The distribution beneath any plates and masks."""
    while isinstance(fn, ExpandedDistribution | MaskedDistribution):
        fn = fn.base_dist
    return fn


def mask_of(fn: Distribution) -> Any:
    """What all the masks round a distribution keep, or None."""
    mask = None
    while isinstance(fn, ExpandedDistribution | MaskedDistribution):
        if isinstance(fn, MaskedDistribution):
            mask = fn._mask if mask is None else mask & fn._mask
        fn = fn.base_dist
    return mask


def is_in_scan(site: Site) -> bool:
    return "_scan_current_index" in site["infer"]


def scan_step(site: Site) -> Any:
    """The step at which a `scan` is visiting the site. It is None outside one, and afterwards."""
    return site["infer"].get("_scan_current_index")


def is_jacobian(name: str) -> bool:
    """Whether NumPyro's samplers would give this name to a constrained parameter's Jacobian."""
    return name.startswith("_") and name.endswith("_log_det")
