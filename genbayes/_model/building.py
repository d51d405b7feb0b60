"""Tracing a model into a `Target`."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._compiling.tracing import run_abstractly, trace
from genbayes._model import latents
from genbayes._model.call import Call
from genbayes._model.latents import Layout
from genbayes._model.messages import Site, arrays_in
from genbayes._model.sites import Observed, field_of, is_data
from genbayes._model.target import Axes, DataSite, Target


def _layout_and_fields(call: Call) -> tuple[Layout, dict[str, np.ndarray]]:
    """The layout of the latent sites, and the observation of each single field or network."""
    layout: Layout = {}
    fields = {}

    def run() -> None:
        sites, _ = call.run(partial(latents.discover, layout))
        for name, site in sites.items():
            if is_data(site) and field_of(site) and isinstance(site["fn"].observed, np.ndarray):
                fields[name] = site["fn"].observed

    run_abstractly(run)
    if not any(latent.span.stop for latent in layout.values()):
        raise ValueError("The model has no parameters. Give each a prior with numpyro.sample.")
    return layout, fields


def prior_terms(sites: dict[str, Site], jacobians: dict[str, Any]) -> dict[str, jax.Array]:
    """The log density of each site that is not data."""
    terms = {}
    for name, site in sites.items():
        if site["type"] != "sample" or is_data(site):
            continue
        if site["is_observed"]:
            density = -Observed(site).terms
        else:
            density = site["fn"].log_prob(site["value"])
            density = density if site["scale"] is None else site["scale"] * density
        terms[name] = jnp.sum(density) + jnp.sum(jacobians.get(name, 0.0))
    return terms


def _share_plates(data: list[Observed]) -> None:
    """Give a site that is in no plate the rows of any plate that has its length."""
    plates = list(dict.fromkeys(s.rows_key for s in data if isinstance(s.rows_key, tuple)))
    for site in data:
        alike = [plate for plate in plates if plate[1] == site.rows_key]
        if len(alike) > 1:
            raise ValueError(
                f"Site '{site.name}' has {site.rows_key} rows and is in no plate, so they could be "
                f"the rows of any of the plates {[name for name, _ in alike]}. Put it in the plate "
                "whose rows it shares, or in one of its own."
            )
        site.rows_key = alike[0] if alike else site.rows_key


def _assign_rows(data: list[Observed]) -> list[DataSite]:
    """Each site's description, with its place in the vector of all rows."""
    if not data:
        raise ValueError(
            "The model has no data: no loss_factor, score_factor or sample site has obs=, or "
            "data_sites is empty. Check that the observations reach the model."
        )
    blocks: dict[Hashable, slice] = {}
    for site in data:
        if 0 in site.shape:
            raise ValueError(f"Site '{site.name}' has no rows. Check any filter on the data.")
        start = max((block.stop for block in blocks.values()), default=0)
        length = 1 if site.axis is None else site.shape[site.axis]
        blocks.setdefault(site.rows_key, slice(start, start + length))
    return [
        DataSite(
            site.name,
            site.kind,
            site.label,
            blocks[site.rows_key],
            max(math.prod(site.shape), jnp.size(site.value) if site.field is None else 0),
            site.is_serial,
            is_scaled=site.scale is not None,
            is_masked=site.kept is not None,
            is_custom=getattr(site.fn, "is_custom", site.kind == "loss"),
            field=site.field,
        )
        for site in data
    ]


def _join(data: list[Observed], values: list[jax.Array]) -> jax.Array:
    """Sum the sites that share rows, and put the other rows after them."""
    blocks: dict[Hashable, jax.Array] = {}
    for site, value in zip(data, values, strict=True):
        key = site.rows_key
        blocks[key] = blocks[key] + value if key in blocks else value
    return jnp.concatenate(list(blocks.values()))


def _axes(site: Site, value: Any, event_dim: int) -> Axes:
    shape = jnp.shape(value)
    plates = {plate.dim - event_dim: plate for plate in site["cond_indep_stack"]}
    # A deterministic site is not broadcast to its plates.
    filled = [i for i in plates if -i <= len(shape) and shape[i] == plates[i].size]
    return Axes(shape, {i: plates[i].name for i in filled})


def build_target(call: Call) -> Target:
    """Trace the model. This computes nothing, and compiles nothing."""
    layout, fields = _layout_and_fields(call)
    data_sites: list[DataSite] = []
    axes = {}

    def evaluate(fields: dict[str, jax.Array], z: jax.Array) -> dict[str, Any]:
        """All that is ever asked of the model at `z`. Each entry is compiled only when needed."""
        sites, jacobians = call.run_at(layout, z)
        data = [Observed(site, fields.get(name)) for name, site in sites.items() if is_data(site)]
        _share_plates(data)
        data_sites[:] = _assign_rows(data)
        terms = [site.by_row(site.terms) for site in data]
        # JAX sorts the keys of a plain dict, whereas users expect the order of the model.
        recorded = OrderedDict()
        for name, site in sites.items():
            if name in layout or site["type"] == "deterministic":
                for part, value in arrays_in(name, site["value"]).items():
                    event = site["fn"].event_dim if name in layout else 0
                    recorded[part], axes[part] = value, _axes(site, value, event)
        for observed in data:
            event = max(jnp.ndim(observed.value) - len(observed.shape), 0)
            axes[observed.name] = _axes(observed.site, observed.value, event)
        return {
            "log_prior": sum(prior_terms(sites, jacobians).values()),
            "log_jacobian": sum(jnp.sum(value) for value in jacobians.values()),
            "terms": _join(data, terms),
            "site_totals": jnp.stack([jnp.sum(rows) for rows in terms]),
            "parameters": OrderedDict((name, sites[name]["value"]) for name in layout),
            "values": recorded,
            "active": _join(data, [site.by_row(1.0 * site.mask) for site in data]),
            "observed": [(site.value, site.weight, site.mask) for site in data],
            "weights": _join(data, [site.by_row(site.full_weight) for site in data]),
            "scoring": [(site.full_weight, site.forms, site.settings) for site in data],
            "coupling": jnp.stack([site.coupling() for site in data]),
        }

    z = jax.ShapeDtypeStruct((max(latent.span.stop for latent in layout.values()),), float)
    traced = trace(evaluate, fields, z, hot=("log_prior", "terms"))
    return Target(call, layout, data_sites, axes, traced)
