"""Rows whose losses read each other through the parameters.

In Cox's loss, or in a moment criterion that is split by row, a value that belongs to one row is
also pooled with those of the others. A row's gradient is then not its influence, and its loss is
not what leaving it out would remove. The traced code shows where that may happen, and nudging one
row's value shows whether it does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from genbayes._compiling.jaxprs import fingerprint, inputs_of, size_of, type_of, uses
from genbayes._compiling.program import PROGRAMS_KEPT, Program, Traced
from genbayes._compiling.rewriting import Rewriter
from genbayes._scoring.shortcuts.interpreting import LINEAR

# To pool is to combine the values of several rows, as these primitives may.
_LINEAR_POOLS = {"reduce_sum", "cumsum", "dot_general", "scatter-add"}
_LOOPS = {"scan", "while"}
_POOLS = {
    *_LINEAR_POOLS,
    *_LOOPS,
    *("reduce_max", "reduce_min", "reduce_prod", "cumlogsumexp", "cummax", "cummin", "cumprod"),
    *("scatter-max", "scatter-min", "scatter-mul", "sort", "top_k"),
}
# A choice, a lookup or a cast also leaves a linear predictor linear.
_KEEPS_LINEAR = {*LINEAR, "select_n", "gather", "convert_element_type", "scatter-add"}
# A kernel matrix that is factorised is the covariance of a prior, and no longer the rows' data.
_FACTORISATIONS = {"cholesky", "eigh", "lu", "svd"}
# Each nudge costs one evaluation, and a few are enough to meet a row that is in a risk set.
_NUDGED_ROWS = 8
# A value moves by this share of itself: far more than rounding, and too little to overflow.
_NUDGE = 0.1
# Far from 0, a row's share of a sum can underflow, so the point is also shrunk by this factor.
_SHRINKAGE = 1000
# XLA may round a loss differently beside a nudged row. One row in 10⁸ still moves a mean by more.
_ROUNDING = 1e-12


class _Inlined(Rewriter):
    """Runs code with its inner functions written out in place."""

    keeps_derivatives = False


def _without_repeats(jaxpr: Jaxpr) -> Jaxpr:
    """The same code, in which a value that was computed twice is one variable."""
    first: dict[Any, JaxprEqn] = {}
    same: dict[Var, Var] = {}

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else same.get(atom, atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=renamed(eqn.invars))
        operands = tuple(repr(v.val) if isinstance(v, Literal) else v for v in eqn.invars)
        is_used = tuple(type(v) is Var for v in eqn.outvars)
        key = eqn.primitive, operands, is_used, fingerprint(sorted(eqn.params.items()))
        same.update(zip(eqn.outvars, first.setdefault(key, eqn).outvars, strict=True))
    return jaxpr.replace(eqns=list(first.values()), outvars=renamed(jaxpr.outvars))


class _Suspect(NamedTuple):
    """A value that is pooled across `rows` rows, which lie along `axis`, or are reshaped if None.

    `evidence` says what would make that a coupling. "own": the value also enters its own row's
    loss, or is a residual. "total": likewise, but it is pooled into one number, which is harmless
    unless the value holds the outcome. "risk set": some rows read it, and others do not.
    """

    variable: Var
    rows: int
    axis: int | None
    evidence: str


class _DataFlow:
    """How the parameters and the data of `rows` rows flow through code with no inner functions."""

    def __init__(self, jaxpr: Jaxpr, rows: int) -> None:
        *fixed, z = *jaxpr.constvars, *jaxpr.invars
        self.jaxpr, self.rows = jaxpr, rows
        self.maker = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self.moving, self.from_data = {z}, set(filter(self._has_rows, fixed))
        # A linear predictor may be centred or smoothed: that only mixes the covariates. With data
        # added to it, it is a residual.
        self.predictors: set[Var] = {z}
        self.residuals: set[Var] = set()
        for eqn in jaxpr.eqns:
            inputs = set(inputs_of(eqn))
            if inputs & self.from_data and eqn.primitive.name not in _FACTORISATIONS:
                self.from_data.update(eqn.outvars)
            if inputs & self.moving:
                self.moving.update(eqn.outvars)
                self._classify(eqn)

    def _has_rows(self, v: Any) -> bool:
        return size_of(v) > 0 and size_of(v) % self.rows == 0

    def _is_mixed(self, v: Var) -> bool:
        """Whether `v` depends on both the parameters and the data."""
        return v in self.moving and v in self.from_data

    def _classify(self, eqn: JaxprEqn) -> None:
        """Record this step's results as linear predictors or as residuals, if they are either."""
        name = eqn.primitive.name
        mixed = [v for v in inputs_of(eqn) if self._is_mixed(v)]
        # A matrix times a latent value for each row is a process, whatever the matrix holds.
        is_process = name == "dot_general" and any(
            v in self.moving and v not in self.from_data for v in self._pooled(eqn)
        )
        is_ratio = name == "div" and not any(v is eqn.invars[1] for v in mixed)
        is_scaling = (name in ("mul", "dot_general") or is_ratio) and len(mixed) < 2
        data = [v for v in inputs_of(eqn) if v in self.from_data and v not in self.moving]
        adds_data = name in _KEEPS_LINEAR and any(type_of(v).dtype.kind == "f" for v in data)
        reads_linear = all(v in self.predictors or v in self.residuals for v in mixed)
        if eqn.outvars[0] not in self.from_data or is_process:
            self.predictors.update(eqn.outvars)
        elif reads_linear and (name in _KEEPS_LINEAR or is_scaling):
            is_residual = adds_data or not self.residuals.isdisjoint(mixed)
            (self.residuals if is_residual else self.predictors).update(eqn.outvars)

    def _pooled(self, eqn: JaxprEqn) -> dict[Var, int | None]:
        """The operands whose rows this step may combine, each with the axis of those rows."""
        if eqn.primitive.name not in _POOLS:
            return {}
        pooled: dict[Var, int | None] = {}
        for position, v in enumerate(eqn.invars):
            if isinstance(v, Literal) or not self._has_rows(v):
                continue
            settings, shape = eqn.params, type_of(v).shape
            axes = settings.get("axes", [settings.get("axis", settings.get("dimension", 0))])
            if eqn.primitive.name == "dot_general":
                axes = settings["dimension_numbers"][0][position]
            # Rows that have been reshaped into groups have no axis of their own.
            along = [axis for axis in axes if shape[axis] == self.rows]
            if along or self.rows not in shape:
                pooled[v] = along[0] if along else None
        return pooled

    def _reaching_losses(self, *, by_lookup: bool) -> set[Var]:
        """The variables that reach the losses without being pooled on the way."""
        reaching = {v for v in self.jaxpr.outvars if isinstance(v, Var)}
        for eqn in reversed(self.jaxpr.eqns):
            name = eqn.primitive.name
            is_open = name not in _FACTORISATIONS and (by_lookup or name != "gather")
            if is_open and not reaching.isdisjoint(eqn.outvars):
                reaching.update(set(inputs_of(eqn)) - set(self._pooled(eqn)))
        return reaching

    def _sources(self, v: Var) -> list[Var]:
        """The values of single rows that `v` was made from."""
        found = [v]
        for known in found:
            if (eqn := self.maker.get(known)) is not None:
                earlier = [u for u in inputs_of(eqn) if u not in self._pooled(eqn)]
                found += [u for u in dict.fromkeys(earlier) if self._is_mixed(u) and u not in found]
        by_row = (u for u in found if self._has_rows(u) and type_of(u).dtype.kind == "f")
        return [u for u in by_row if type_of(u).shape.count(self.rows) < 2]

    def _multiplies_rows(self, pool: JaxprEqn) -> bool:
        """Whether this total goes on to multiply values of single rows, as a mean moment does."""
        totals = set(pool.outvars)
        for eqn in self.jaxpr.eqns:
            inputs, name = set(inputs_of(eqn)), eqn.primitive.name
            by_row = [v for v in inputs - totals if self._is_mixed(v) and self._has_rows(v)]
            if inputs & totals and by_row and name in ("mul", "dot_general"):
                return True
            if inputs & totals and not by_row and not self._has_rows(eqn.outvars[0]):
                totals.update(eqn.outvars)
        return False

    def _suspect(self, v: Var, evidence: str) -> _Suspect:
        shape = type_of(v).shape
        axis = shape.index(self.rows) if self.rows in shape else None
        return _Suspect(v, self.rows, axis, evidence)

    def suspects(self) -> Iterator[_Suspect]:
        """The values that are pooled across rows in a way that might couple their losses."""
        own = {flag: self._reaching_losses(by_lookup=flag) for flag in (True, False)}
        for eqn in self.jaxpr.eqns:
            result, name = max(eqn.outvars, key=size_of, default=None), eqn.primitive.name
            if name not in _POOLS or result not in self.moving:
                continue
            is_linear, is_total = name in _LINEAR_POOLS, size_of(result) == 1
            if is_linear and result in self.predictors and not self._multiplies_rows(eqn):
                continue
            for v, axis in self._pooled(eqn).items():
                is_read = self._is_mixed(v) or (name in _LOOPS and v in self.from_data)
                if is_read and not is_total and type_of(v).dtype.kind == "f":
                    yield _Suspect(v, self.rows, axis, "risk set")
                sources = self._sources(v) if self._is_mixed(v) else []
                shapes = [type_of(u).shape for u in sources if self.rows in type_of(u).shape]
                sides = {shape.index(self.rows) for shape in shapes if len(shape) > 1}
                is_pairwise = type_of(v).shape.count(self.rows) > 1 and len(sides) > 1
                # A table that is looked up, and normalised by its total, is no set of rows.
                is_own = own[not is_total].__contains__
                if is_pairwise or (is_linear and v in self.residuals):
                    yield from (self._suspect(u, "own") for u in sources)
                else:
                    evidence = "total" if is_total else "own"
                    yield from (self._suspect(u, evidence) for u in filter(is_own, sources))


@dataclass(frozen=True, eq=False)
class _Suspects:
    """The code of the row losses, and the values in it to nudge."""

    code: Jaxpr
    jaxpr: Jaxpr
    values: list[_Suspect]


@lru_cache(maxsize=PROGRAMS_KEPT)
def _suspects(program: Program, lengths: tuple[int, ...], is_custom: bool) -> _Suspects | None:
    """The values to nudge in the row losses, or None if nothing is pooled suspiciously."""
    jaxpr = program.select_whole("terms")
    if not uses(jaxpr, *_POOLS):
        return None
    code = jax.make_jaxpr(partial(_Inlined().run, jaxpr))(*(type_of(v) for v in jaxpr.invars))
    flat = _without_repeats(code)
    found = [suspect for rows in lengths for suspect in _DataFlow(flat, rows).suspects()]
    found = [suspect for suspect in found if is_custom or suspect.evidence != "risk set"]
    return _Suspects(code, flat, list(dict.fromkeys(found))) if found else None


@dataclass(frozen=True)
class _Nudged(Rewriter):
    """Runs code with row `row` of suspect number `which` moved a little."""

    suspects: list[_Suspect]
    which: jax.Array
    row: jax.Array

    def moved(self, v: Var, value: Any) -> Any:
        for number, (variable, rows, axis, _) in enumerate(self.suspects):
            if variable is v:
                index = jnp.arange(value.size).reshape(value.shape) // (value.size // rows)
                index = index if axis is None else jax.lax.broadcasted_iota(int, value.shape, axis)
                is_moved = (index == self.row) & (self.which == number)
                # The zeros of a matrix say who is not at risk, and must stay.
                shift = _NUDGE if value.size == rows else 0.0
                value = jnp.where(is_moved, (1 + _NUDGE) * value + shift, value)
        return value

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return list(map(self.moved, eqn.outvars, Rewriter().step(eqn, operands), strict=True))


def _nudged_terms(_: Program, suspects: _Suspects, operands: list[Any], where: Any) -> jax.Array:
    jaxpr, nudged = suspects.jaxpr, _Nudged(suspects.values, *where)
    code = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
    return nudged.run(
        code, *map(nudged.moved, code.invars, [*suspects.code.consts, *operands], strict=True)
    )[0]


def _reads_outcome(suspects: _Suspects, v: Var, fixed: list[Any], outcomes: list[Any]) -> bool:
    """Whether `v` is made from an array that rises with an outcome, as the outcome's log does."""
    needed = {v}
    for eqn in reversed(suspects.jaxpr.eqns):
        needed.update(() if needed.isdisjoint(eqn.outvars) else inputs_of(eqn))
    arrays = [x for u, x in zip(suspects.jaxpr.invars, fixed, strict=False) if u in needed]
    order = partial(np.argsort, axis=None, kind="stable")
    return any(np.array_equal(order(np.asarray(x)), order(y)) for x in arrays for y in outcomes)


def rows_reached(
    traced: Traced, lengths: set[int], z: np.ndarray, is_custom: bool
) -> Iterator[np.ndarray]:
    """Flags for the losses that change when one row's pooled values are nudged, nudge by nudge.

    The nudged rows lie in the middle of the data, and most models yield nothing. `lengths` are the
    sizes that an axis of rows may have. A loss that `is_custom` can hold the outcome anywhere, even
    in the order of its rows.
    """
    suspects = _suspects(traced.program, tuple(sorted(lengths - {1})), is_custom)
    if suspects is None:
        return
    outcomes = [values for values, _, _ in traced.entry("observed", z)]
    # Where the observed values are all the same, the outcome is somewhere in the prediction.
    is_hidden = is_custom or any(np.size(y) and np.ptp(1.0 * y) == 0 for y in outcomes)
    compiled = traced.program.compiled(_nudged_terms, suspects)

    def terms(point: np.ndarray, which: int, row: int) -> np.ndarray:
        found = compiled([*traced.fixed, point], np.array([which, row]))
        return np.nan_to_num(found, posinf=0, neginf=0)

    for which, (variable, rows, _, evidence) in enumerate(suspects.values):
        is_harmless = evidence == "total" and not is_hidden
        if is_harmless and not _reads_outcome(suspects, variable, traced.fixed, outcomes):
            continue
        for point in [z / _SHRINKAGE] if evidence == "risk set" else [z, z / _SHRINKAGE]:
            before = terms(point, -1, 0)
            rounding = _ROUNDING * (abs(before) + np.median(abs(before)))
            middle = np.linspace(rows / 4, 3 * rows / 4, _NUDGED_ROWS).astype(int)
            reached = [abs(terms(point, which, row) - before) > rounding for row in middle]
            # Every entry of a table, or of a grid for an integral, reaches the same rows.
            if evidence != "risk set" or len({flags.sum() for flags in reached}) > 1:
                yield from reached
