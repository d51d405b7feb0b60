"""`Target`: a model reduced to a log prior and a vector of row losses, on a flat vector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from genbayes._model import energy, quadratic
from genbayes._model.latents import Latent, Layout
from genbayes._model.program import Traced
from genbayes._model.sites import Call
from genbayes._scoring.unnormalized import Field

# A quadratic form is expanded anew when its terms are this much larger than their sum.
_MAX_CANCELLATION = 100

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
    num_entries: int
    is_serial: bool
    is_scaled: bool
    is_masked: bool
    is_custom: bool
    field: Field | None

    @property
    def has_dependent_terms(self) -> bool:
        return self.field is not None and (self.field.edges is None or len(self.field.edges) > 0)


@dataclass(frozen=True, eq=False)
class Target:
    """The model as it was when traced. Weights and data are arguments of its compiled code."""

    call: Call
    layout: Layout
    sites: list[DataSite]
    axes: dict[str, Axes]
    traced: Traced
    rebuild: Callable[[Call, dict[str, np.ndarray]], "Target"]
    _last_bound: dict[str, Any] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jaxpr does not pickle, so a worker process traces the model again.
        return self.rebuild, (self.call, self.traced.replaceable)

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
    def is_scaled(self) -> bool:
        return any(site.is_scaled for site in self.sites)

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

    def bind(self, weights: np.ndarray, z: np.ndarray) -> Any:
        """Row weights as compiled code takes them: if possible, a quadratic form round `z`."""
        program = self.traced.program
        if quadratic.split(program) is None:
            return jax.device_put(weights)
        known, curvature = self._last_bound.get("curvature", (None, None))
        expand = partial(program.compiled(quadratic.expand), self.traced.data, weights, z)
        if known is not weights:
            curvature = expand(True).curvature
            curvature = curvature if quadratic.is_well_conditioned(curvature) else None
            self._last_bound["curvature"] = weights, curvature
        if curvature is None:
            return jax.device_put(weights)
        return expand(False)._replace(curvature=curvature)

    def probe(
        self, bound: Any, z: np.ndarray, prior: float, sites: np.ndarray | None = None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The value and gradient of a sum of energies, and the extras of `energy.probe`."""
        sites = np.zeros(len(self.sites)) if sites is None else sites
        compiled = self.traced.program.compiled(energy.probe, len(z))
        out = np.asarray(compiled(self.traced.data, bound, np.concatenate([z, [prior], sites])))
        return out[0], out[1 : len(z) + 1], out[len(z) + 1 :]

    def objective(self, tempering: Tempering, *, prior: float = 1.0) -> Objective:
        """Minus the log posterior, or with `prior=0` the total loss, with its gradient."""
        (weights, warp), bound = tempering, None

        def plain(z: np.ndarray, prior: float = prior) -> tuple[float, np.ndarray]:
            nonlocal bound
            bound = self.bind(weights, z) if bound is None else bound
            value, gradient, extras = self.probe(bound, z, prior)
            if isinstance(bound, quadratic.Quadratic) and not extras[0] <= _MAX_CANCELLATION * abs(
                value
            ):
                bound = self.bind(weights, z)
                value, gradient, _ = self.probe(bound, z, prior)
            return value, gradient

        def warped(z: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = plain(warp(z), 0.0)  # type: ignore[misc]
            value, gradient, _ = self.probe(jax.tree.map(np.zeros_like, bound), z, prior)
            return loss + value, slope @ warp.matrix + gradient  # type: ignore[union-attr]

        return plain if warp is None else warped

    def terms(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Each row's loss, times its site's scale, in batches of shape (points, rows)."""
        return (terms for terms, _ in self.traced.stream("terms", points))

    def losses(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Like `terms`, but with no site's scale applied."""
        return self.traced.stream("losses", points) if self.is_scaled else self.terms(points)

    def row_gradients(self, z: np.ndarray) -> np.ndarray:
        """The gradient of each row's term, with shape (rows, coordinates)."""
        points = np.broadcast_to(z, (len(z), len(z)))
        slopes = self.traced.batches(energy.slopes, "terms", points, np.eye(len(z)))
        return np.concatenate(list(slopes)).T

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The log prior of unconstrained points, Jacobians included."""
        return self.traced.map("log_prior", points)

    def log_jacobian(self, points: np.ndarray) -> np.ndarray:
        return self.traced.map("log_jacobian", points)

    def prior_gradients(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.traced.batches(energy.gradients, "log_prior", points)))

    def constrain(self, points: np.ndarray, *, deterministic: bool = True) -> dict[str, np.ndarray]:
        """The values of the latent sites, and of the deterministic ones, in the model's order."""
        values = self.traced.map("values" if deterministic else "parameters", points)
        return {name: value for entry in values for name, value in entry.items()}

    def once(self, name: str, z: np.ndarray) -> Any:
        """An output that is much the same at any `z`: "active", "observed" or "coupling"."""
        return jax.device_get(
            self.traced.program.compiled(energy.output, name)(self.traced.data, z)
        )

    def with_fields(self, fields: dict[str, np.ndarray]) -> "Target":
        """The same target, with these fields or networks observed instead."""
        old = self.traced.replaceable
        new = {name: np.asarray(fields[name], old[name].dtype) for name in old}
        return replace(self, traced=replace(self.traced, replaceable=new))


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, i))}]" if shape else name for i in np.ndindex(shape)]
