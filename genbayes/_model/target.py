"""`Target`: a model reduced to a log prior and a vector of row losses, on a flat vector."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from genbayes._compiling import quadratic, totals
from genbayes._compiling.blocks import MANY_ROWS, Blocked, total_in_blocks
from genbayes._compiling.jaxprs import uses
from genbayes._compiling.program import Traced
from genbayes._compiling.subsets import Subsets
from genbayes._compiling.trial import Trial, uneven
from genbayes._model.call import Call
from genbayes._model.latents import Latent, Layout
from genbayes._model.weighting.objective import Objective, Total, TracedObjective, Weighting
from genbayes._scoring.unnormalized import Field

# In double precision, this many values take 8 GB.
MAX_STORED_VALUES = 1_000_000_000
# Terms of this size round to about 1e-6 nats, which no chain can notice.
_MAX_MAGNITUDE = 1e10
# A sketch has one in this many of the rows, which fit the compiled code for a sixteenth of them.
_SKETCHED = 20


class Axes(NamedTuple):
    """A site's shape, and the plates that name any of its axes, counted from the right."""

    shape: tuple[int, ...]
    plates: dict[int, str]


@dataclass(frozen=True)
class DataSite:
    """What is known of a data site without running the model. `rows` is its part of the terms."""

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
    _last_form: dict[str, Any] = field(default_factory=dict, init=False)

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
    def may_flatten(self) -> bool:
        """Whether the loss may level off far from the data, as a score or a user's own loss can."""
        return any(site.kind == "score" or site.is_custom for site in self.sites)

    @property
    def has_solver(self) -> bool:
        """Whether the loss loops until it converges, which far from the data may take for ever."""
        return uses(self.traced.program.select("terms"), "while")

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

    @cached_property
    def _trial(self) -> Trial:
        def plain(weights: np.ndarray, z: np.ndarray) -> tuple[Any, ...]:
            return self.evaluate(jax.device_put(weights), z, 0.0)

        return Trial(plain, self.size, self.num_rows)

    @cached_property
    def _subsets(self) -> Subsets:
        return Subsets(self.traced, self._trial)

    @cached_property
    def _is_quadratic(self) -> bool:
        def attempt() -> tuple[np.ndarray, Any] | None:
            if quadratic.split(self.traced.program) is None:
                return None
            weights, z = np.ones(self.num_rows), self._trial.point
            return weights, self.evaluate(self._expanded(weights, -z / 2), z, 0.0)

        return self._trial.passes(attempt)

    @cached_property
    def _sums_in_blocks(self) -> bool:
        def attempt() -> tuple[np.ndarray, Any] | None:
            if total_in_blocks(self.traced.program, self.num_rows) is None:
                return None
            weights, z = uneven(self.num_rows), self._trial.point
            return weights, totals.evaluated(self.traced, Blocked(jax.device_put(weights)), z, z)

        return self._trial.passes(attempt)

    def _expanded(self, weights: np.ndarray, z: np.ndarray) -> quadratic.Quadratic:
        """The quadratic form centred at `z`. The same weights as last time reuse its curvature."""
        program = self.traced.program
        known, curvature = self._last_form.get("curvature", (None, None))
        is_new = known is None or not np.array_equal(known, weights)
        form = program.compiled(quadratic.expand)(self.traced.data, weights, z, is_new)
        if not is_new:
            return form._replace(curvature=curvature)
        self._last_form["curvature"] = weights, form.curvature
        return form

    def fastest_total(self, weights: np.ndarray, region: np.ndarray) -> Total:
        """Choose the fastest way to evaluate the total loss that is accurate at `region`.

        It returns the code to run, and the weights in the form that `totals.total_loss` takes. A
        quadratic form squares the condition number of the data, so it is used only if its rounding
        error is small at those points.
        """
        if self._is_quadratic:
            form = self._expanded(weights, region[0])
            if all(self.evaluate(form, z, 0.0)[2][0] < _MAX_MAGNITUDE for z in region[1:]):
                return self.traced, form
        return self._summed(*self._subsets.merged(weights))

    def _summed(self, traced: Traced, weights: np.ndarray) -> Total:
        prepared = jax.device_put(weights)
        in_blocks = traced is self.traced and self._sums_in_blocks
        return traced, Blocked(prepared) if in_blocks else prepared

    def _total_for_search(self, weights: np.ndarray, z: np.ndarray) -> Total:
        """Like `fastest_total`, for the few hundred evaluations of a search that is now at `z`.

        They repay the compilation of one version on fewer rows, if the rows are very many.
        """
        traced = self.traced
        if self.num_rows >= MANY_ROWS:
            traced, weights = self._subsets.merged(weights, self.num_rows // _SKETCHED)
        if traced is self.traced and self._is_quadratic:
            return traced, self._expanded(weights, z)
        return self._summed(traced, weights)

    def sketch(self, weights: np.ndarray) -> np.ndarray | None:
        """Weights on a few of very many rows, whose total is near that of all and far cheaper."""
        if self.num_rows < MANY_ROWS:
            return None
        # The rows are a device of the search, and the same on every call.
        fewer = (
            weights * _SKETCHED * (np.random.default_rng(0).random(len(weights)) < 1 / _SKETCHED)
        )
        traced, _ = self._subsets.merged(fewer, self.num_rows // _SKETCHED)
        return None if traced is self.traced else fewer

    def evaluate(
        self, prepared: Any, z: np.ndarray, prior: float, sites: np.ndarray | None = None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The weighted loss less `prior` times the log prior, its gradient, and some extras.

        `prepared` weights the rows and `sites` the whole sites. The extras are each site's total
        loss, or for a quadratic form the magnitude of its terms.
        """
        weights = np.r_[prior, np.zeros(len(self.sites)) if sites is None else sites]
        value, slope, pull, extras = totals.evaluated(self.traced, prepared, z, z, weights)
        return value, slope + pull, extras

    def objective(
        self, weighting: Weighting, *, prior: float = 1.0, is_one_of_many: bool = False
    ) -> Objective:
        """Minus the log posterior, or with `prior=0` the total loss, with its gradient.

        One of many such objectives shares the cost of compiling a version for batches of points.
        """
        total_near = partial(self._total_for_search, weighting.weights)
        settings = weighting.adjustment, prior, is_one_of_many
        return TracedObjective(self.traced, len(self.sites), total_near, *settings)

    def terms(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Each row's loss, times its site's scale, in batches of shape (points, rows)."""
        return self.traced.stream("terms", points)

    def changes(self, z: np.ndarray, steps: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """How each row's loss changes from `z`, forwards and backwards along each step in turn."""
        points = np.vstack([z, np.stack([z + steps, z - steps], 1).reshape(-1, len(z))])
        losses = (row for batch in self.terms(points) for row in batch)
        middle = next(losses)
        return ((a - middle, b - middle) for a, b in zip(losses, losses, strict=True))

    def sums(self, groups: sparse.csr_array, points: np.ndarray) -> Iterator[np.ndarray]:
        """`groups @ terms`, in batches of shape (points, groups)."""
        traced, columns = self._subsets.with_rows(used := np.unique(groups.indices))
        batches = traced.stream("terms", points)
        if is_identity(groups):
            return batches
        groups = groups[:, used]
        return ((groups @ batch.T[columns]).T for batch in batches)

    def mean_weights(self, groups: sparse.csr_array, z: np.ndarray) -> np.ndarray:
        """The mean weight of the observations in each group of a likelihood's rows, or 1 if none.

        A row of weight w costs −w log E p(y), which is a proper score, and not −log E p(y)ʷ, which
        is not. Where weights differ within a group, their mean stands outside the log, and only
        their ratios to it stand inside.
        """
        if not self.is_scaled:
            return np.ones(groups.shape[0])
        total, entries = (groups @ self.entry(name, z) for name in ("weights", "active"))
        return np.divide(total, entries, out=np.ones(len(total)), where=total > 0)

    def row_gradients(self, z: np.ndarray) -> np.ndarray:
        """The gradient of each row's term, with shape (rows, coordinates)."""
        return totals.jacobian(self.traced, "terms", z)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The log prior of unconstrained points, Jacobians included."""
        return self.traced.map("log_prior", points)

    def log_jacobian(self, points: np.ndarray) -> np.ndarray:
        return self.traced.map("log_jacobian", points)

    def prior_gradients(self, points: np.ndarray) -> np.ndarray:
        return self.traced.map("log_prior", points, apply=totals.gradients)

    def constrain(self, points: np.ndarray, *, deterministic: bool = True) -> dict[str, np.ndarray]:
        """The values of the latent sites, and of the deterministic ones, in the model's order."""
        return dict(self.traced.map("values" if deterministic else "parameters", points))

    def entry(self, name: str, z: np.ndarray) -> Any:
        """One entry of what `build_target` traced, such as "observed" or "weights", at `z`."""
        return self.traced.entry(name, z)

    def with_fields(self, fields: dict[str, np.ndarray]) -> Target:
        """The same target, with these fields or networks observed instead."""
        old = self.traced.replaceable
        new = {name: np.asarray(fields[name], old[name].dtype) for name in old}
        return replace(self, traced=replace(self.traced, replaceable=new))


def is_identity(groups: sparse.csr_array) -> bool:
    """Whether each row is a group of its own."""
    rows, columns = groups.shape
    return rows == columns == groups.nnz == np.count_nonzero(groups.diagonal() == 1)


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, i))}]" if shape else name for i in np.ndindex(shape)]


def some_of(names: list[str]) -> str:
    """The first three names, and a count of any others."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def check_stored(num_draws: int, sizes: dict[str, int], cure: str) -> None:
    """Refuse to hold this many draws of sites of these sizes, if that is too many values."""
    if num_draws * sum(sizes.values()) > MAX_STORED_VALUES:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"{num_draws:,} draws of {sum(sizes.values()):,} values each are past the limit of "
            f"{MAX_STORED_VALUES:,} stored values. Site '{largest}' has {sizes[largest]:,}. {cure}"
        )
