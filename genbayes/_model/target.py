"""`Target`: a model reduced to a log prior and a vector of row losses, on a flat vector."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from genbayes._model import latents
from genbayes._model.latents import Latent, Layout
from genbayes._model.program import Program, Traced
from genbayes._model.sites import Call, Observed, field_of, is_data
from genbayes._model.tempering import Site
from genbayes._model.tracing import run_abstractly, trace
from genbayes._scoring.unnormalized import Field

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Warp(NamedTuple):
    """The affine map through which the losses, but not the prior, see the parameters."""

    centre: np.ndarray
    matrix: np.ndarray

    def __call__(self, z: Any) -> Any:
        return self.centre + (z - self.centre) @ self.matrix.T


class Tempering(NamedTuple):
    """One posterior of a target: prior(z) · exp(−weights · terms(warp(z)))."""

    weights: np.ndarray
    warp: Warp | None = None


class Axes(NamedTuple):
    """A site's shape, and the plates that name any of its axes, counted from the right."""

    shape: tuple[int, ...]
    plates: dict[int, str]


@dataclass(frozen=True)
class DataSite:
    name: str
    kind: str
    label: str
    rows: slice
    is_serial: bool
    is_scaled: bool
    is_masked: bool
    is_custom: bool
    field: Field | None

    @property
    def has_dependent_terms(self) -> bool:
        return self.field is not None and (self.field.edges is None or len(self.field.edges) > 0)


def total_loss(weights: jax.Array, terms: jax.Array) -> jax.Array:
    # A row that is left out may have an infinite loss.
    return jnp.sum(jnp.where(weights > 0, weights * terms, 0))


def _probe(program: Program, size: int, data: list[Any], weights: Any, packed: jax.Array) -> Any:
    """A weighted sum of the prior, the rows and the sites; then its gradient; then each site."""
    z, prior, sites = jnp.split(packed, [size, size + 1])

    def energy(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        terms, totals = program.call(data, "terms", z)
        log_prior = program.call(data, "log_prior", z)
        return total_loss(weights, terms) + total_loss(sites, totals) - prior[0] * log_prior, totals

    (value, totals), gradient = jax.value_and_grad(energy, has_aux=True)(z)
    return jnp.concatenate([value[None], gradient, totals])


def _slopes(program: Program, data: list[Any], inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
    points, directions = inputs
    along = partial(jax.jvp, lambda z: program.call(data, "terms", z)[0], (points[0],))
    return jax.vmap(lambda direction: along((direction,))[1])(directions)


@dataclass(frozen=True, eq=False)
class Target:
    """The model as it was when traced. Weights and data are arguments of its compiled code."""

    call: Call
    layout: Layout
    sites: list[DataSite]
    axes: dict[str, Axes]
    traced: Traced

    def __reduce__(self) -> tuple[Any, ...]:
        # A jaxpr does not pickle, so a worker process traces the model again.
        return _rebuild, (self.call, self.traced.replaceable)

    @property
    def latents(self) -> list[Latent]:
        return list(self.layout.values())

    @property
    def size(self) -> int:
        return self.latents[-1].span.stop

    @property
    def num_rows(self) -> int:
        return max(site.rows.stop for site in self.sites)

    @property
    def is_likelihood(self) -> bool:
        return self.kind == "likelihood"

    @property
    def kind(self) -> str:
        kinds = {site.kind for site in self.sites}
        return kinds.pop() if len(kinds) == 1 else "loss"

    @property
    def has_improper_prior(self) -> bool:
        return any(latent.is_improper for latent in self.latents)

    @cached_property
    def names(self) -> list[str]:
        """A label for each coordinate of `z`."""
        return [label for site in self.latents for label in entry_names(site.name, site.shape)]

    def sites_of(self, coordinates: np.ndarray) -> list[str]:
        """The latent sites that hold any of the flagged coordinates."""
        return [site.name for site in self.latents if coordinates[site.span].any()]

    def probe(
        self, weights: Any, z: np.ndarray, prior: float, sites: np.ndarray | None = None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The value and gradient of a sum of energies, and the total loss of each site."""
        sites = np.zeros(len(self.sites)) if sites is None else sites
        compiled = self.traced.program.compiled(_probe, len(z))
        out = np.asarray(compiled(self.traced.data, weights, np.concatenate([z, [prior], sites])))
        return out[0], out[1 : len(z) + 1], out[len(z) + 1 :]

    def objective(self, tempering: Tempering, *, prior: float = 1.0) -> Objective:
        """Minus the log posterior, or with `prior=0` the total loss, with its gradient."""
        weights, warp = jax.device_put(tempering.weights), tempering.warp
        if warp is None:
            return lambda z: self.probe(weights, z, prior)[:2]
        no_rows = jax.device_put(np.zeros(self.num_rows))

        def warped(z: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope, _ = self.probe(weights, warp(z), 0.0)
            energy, gradient, _ = self.probe(no_rows, z, prior)
            return loss + energy, slope @ warp.matrix + gradient

        return warped

    def terms(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Each row's loss, times its site's scale, in batches of shape (points, rows)."""
        return (terms for terms, _ in self.traced.stream("terms", points))

    def losses(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Like `terms`, but with no site's scale applied."""
        is_scaled = any(site.is_scaled for site in self.sites)
        return self.traced.stream("losses", points) if is_scaled else self.terms(points)

    def row_gradients(self, z: np.ndarray) -> np.ndarray:
        """The gradient of each row's term, with shape (rows, coordinates)."""
        points = np.broadcast_to(z, (len(z), len(z)))
        slopes = self.traced.batches(self.traced.program.compiled(_slopes), points, np.eye(len(z)))
        return np.concatenate(list(slopes)).T

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The log prior of unconstrained points, Jacobians included."""
        return self.traced.map("log_prior", points)

    def prior_gradients(self, points: np.ndarray) -> np.ndarray:
        compiled = self.traced.program.compiled(_prior_gradients)
        return np.concatenate(list(self.traced.batches(compiled, points)))

    def constrain(self, points: np.ndarray, *, deterministic: bool = True) -> dict[str, np.ndarray]:
        """The values of the latent sites, and of the deterministic ones, in the model's order."""
        values = self.traced.map("values" if deterministic else "parameters", points)
        return {name: value for entry in values for name, value in entry.items()}

    def once(self, name: str, z: np.ndarray) -> Any:
        """An output that is much the same at any `z`: "active", "observed" or "coupling"."""
        return jax.device_get(self.traced.program.compiled(_once, name)(self.traced.data, z))

    def with_fields(self, fields: dict[str, np.ndarray]) -> "Target":
        """The same target, with these fields or networks observed instead."""
        old = self.traced.replaceable
        new = {name: np.asarray(fields[name], old[name].dtype) for name in old}
        return replace(self, traced=replace(self.traced, replaceable=new))


def _prior_gradients(program: Program, data: list[Any], inputs: tuple[jax.Array]) -> jax.Array:
    return jax.vmap(jax.grad(partial(program.call, data, "log_prior")))(*inputs)


def _once(program: Program, name: str, data: list[Any], z: jax.Array) -> Any:
    return program.call(data, name, z)


def _rebuild(call: Call, fields: dict[str, np.ndarray]) -> Target:
    with jax.enable_x64():
        return build_target(call).with_fields(fields)


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, i))}]" if shape else name for i in np.ndindex(shape)]


def _survey(call: Call) -> tuple[Layout, dict[str, np.ndarray]]:
    """The layout of the latent sites, and the observation of each single field or network."""
    layout: Layout = {}
    fields = {}

    def run() -> None:
        sites, notes = call.run(partial(latents.discover, layout))
        layout.update(latents.with_full_names(layout, notes))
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
            density = -Observed(site).losses
        else:
            density = site["fn"].log_prob(site["value"])
        density = density if site["scale"] is None else site["scale"] * density
        terms[name] = jnp.sum(density) + jnp.sum(jacobians.get(name, 0.0))
    return terms


def _assign_rows(data: list[Observed]) -> list[DataSite]:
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
            site.is_serial,
            is_scaled=site.scale is not None,
            is_masked=site.kept is not None,
            is_custom=getattr(site.site["fn"], "is_custom", False),
            field=field_of(site.site),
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
    return Axes(
        shape,
        {i: p.name for i, p in plates.items() if shape[i:][:1] == (p.size,) and -i <= len(shape)},
    )


def build_target(call: Call) -> Target:
    """Trace the model. This computes nothing, and compiles nothing."""
    layout, fields = _survey(call)
    latent_names = [latent.name for latent in layout.values()]
    data_sites: list[DataSite] = []
    axes = {}

    def evaluate(fields: dict[str, jax.Array], z: jax.Array) -> dict[str, Any]:
        sites, jacobians = call.run(partial(latents.constrain, layout, z))
        data = [Observed(site, fields.get(name)) for name, site in sites.items() if is_data(site)]
        data_sites[:] = _assign_rows(data)
        terms = [site.by_row(site.terms) for site in data]
        recorded = [n for n in sites if n in latent_names or sites[n]["type"] == "deterministic"]
        for name in recorded:
            event = sites[name]["fn"].event_dim if name in latent_names else 0
            axes[name] = _axes(sites[name], sites[name]["value"], event)
        for site in data:
            event = max(jnp.ndim(site.value) - len(site.shape), 0)
            axes[site.name] = _axes(site.site, site.value, event)
        return {
            "log_prior": sum(prior_terms(sites, jacobians).values()),
            "terms": (_join(data, terms), jnp.stack([jnp.sum(rows) for rows in terms])),
            "losses": _join(data, [site.by_row(site.losses) for site in data]),
            # JAX sorts the keys of a dict, whereas users expect the order of the model.
            "parameters": [{name: sites[name]["value"]} for name in latent_names],
            "values": [{name: jnp.asarray(sites[name]["value"])} for name in recorded],
            "active": _join(data, [site.by_row(1.0 * site.mask) for site in data]),
            "observed": [(site.value, site.weight, site.mask) for site in data],
            "coupling": jnp.stack([site.coupling() for site in data]),
        }

    z = np.zeros(max(latent.span.stop for latent in layout.values()))
    traced = trace(evaluate, fields, z, hot=("log_prior", "terms"))
    return Target(call, layout, data_sites, axes, traced)
