"""Rows whose losses read each other through the parameters.

In Cox's loss, or in a moment criterion that is split by row, a value that belongs to one row is
also pooled with those of the others. A row's gradient is then not its influence, and its loss is
not what leaving it out would remove. The traced code shows where that may happen, and nudging one
row's value shows whether it does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from genbayes._model.jaxprs import fingerprint, opened, type_of, uses
from genbayes._model.program import Program, Traced
from genbayes._model.rewriting import Rewriter

_LINEAR_POOLS = {"reduce_sum", "cumsum", "dot_general", "scatter-add"}
_POOLS = {
    *_LINEAR_POOLS,
    *("reduce_max", "reduce_min", "reduce_prod", "cumlogsumexp", "cummax", "cummin", "cumprod"),
    *("scatter-max", "scatter-min", "scatter-mul", "sort", "top_k", "scan", "while"),
}
_LINEAR = {
    *("add", "add_any", "sub", "neg", "concatenate", "stack", "pad", "select_n", "gather", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "rev"),
    *("convert_element_type", "reduce_sum", "cumsum", "scatter-add"),
}
# A kernel matrix that is factorised is the covariance of a prior, and no longer the rows' data.
_FACTORISATIONS = {"cholesky", "eigh", "lu", "svd"}
_NUDGED_ROWS = 8
# XLA may round a loss differently beside a nudged row. One row in 10⁸ still moves a mean by more.
_ROUNDING = 1e-12


class _Inlined(Rewriter):
    keeps_derivatives = False


def _inputs(eqn: JaxprEqn) -> list[Var]:
    return [v for v in eqn.invars if isinstance(v, Var)]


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


class _Flow:
    """How the parameters and the data of `rows` rows flow through code with no inner functions."""

    def __init__(self, jaxpr: Jaxpr, rows: int) -> None:
        *fixed, z = *jaxpr.constvars, *jaxpr.invars
        self.jaxpr, self.rows = jaxpr, rows
        self.maker = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self.moving, self.from_data = {z}, {v for v in fixed if rows in type_of(v).shape}
        # A linear predictor may be centred or smoothed: that only mixes the covariates.
        self.predictors = {z}
        for eqn in jaxpr.eqns:
            inputs = set(_inputs(eqn))
            if inputs & self.from_data and eqn.primitive.name not in _FACTORISATIONS:
                self.from_data.update(eqn.outvars)
            if inputs & self.moving:
                self.moving.update(eqn.outvars)
                if eqn.outvars[0] not in self.from_data or self._keeps_linear(eqn):
                    self.predictors.update(eqn.outvars)

    def _keeps_linear(self, eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        numbers = [v for v in _inputs(eqn) if type_of(v).dtype.kind == "f"]
        if name in _LINEAR:
            return all(v in self.predictors or v not in self.from_data for v in numbers)
        if self._applies_kernel(eqn):
            return True
        mixed = [v for v in _inputs(eqn) if self._is_mixed(v)]
        is_ratio = name == "div" and not any(v is eqn.invars[1] for v in mixed)
        is_product = name in ("mul", "dot_general") or is_ratio
        return is_product and len(mixed) < 2 and self.predictors.issuperset(mixed)

    def _applies_kernel(self, eqn: JaxprEqn) -> bool:
        """Whether this multiplies a matrix by a latent value for each row, as in a process."""
        latents = [v for v in self._pooled(eqn) if v in self.moving and v not in self.from_data]
        return eqn.primitive.name == "dot_general" and bool(latents)

    def _is_mixed(self, v: Var) -> bool:
        return v in self.moving and v in self.from_data

    def _pooled(self, eqn: JaxprEqn) -> list[Var]:
        """The operands whose rows this step may combine."""
        if eqn.primitive.name not in _POOLS:
            return []
        pooled = []
        for position, v in enumerate(eqn.invars):
            if isinstance(v, Literal) or not type_of(v).size or type_of(v).size % self.rows:
                continue
            settings, shape = eqn.params, type_of(v).shape
            axes = settings.get("axes", [settings.get("axis", settings.get("dimension", 0))])
            if eqn.primitive.name == "dot_general":
                axes = settings["dimension_numbers"][0][position]
            # Rows that have been reshaped into groups have no axis of their own.
            if self.rows not in shape or any(shape[axis] == self.rows for axis in axes):
                pooled.append(v)
        return pooled

    def _reaching_losses(self, *, by_lookup: bool) -> set[Var]:
        """The variables that reach the losses without being pooled on the way."""
        reaching = {v for v in self.jaxpr.outvars if isinstance(v, Var)}
        for eqn in reversed(self.jaxpr.eqns):
            name = eqn.primitive.name
            is_open = name not in _FACTORISATIONS and (by_lookup or name != "gather")
            if is_open and not reaching.isdisjoint(eqn.outvars):
                reaching.update(set(_inputs(eqn)) - set(self._pooled(eqn)))
        return reaching

    def _sources(self, v: Var) -> list[Var]:
        """The values with one entry for each row that `v` was made from."""
        found = [v]
        for known in found:
            if (eqn := self.maker.get(known)) is not None:
                earlier = [u for u in _inputs(eqn) if u not in self._pooled(eqn)]
                found += [u for u in dict.fromkeys(earlier) if self._is_mixed(u) and u not in found]
        return [
            u
            for u in found
            if type_of(u).shape.count(self.rows) == 1 and type_of(u).dtype.kind == "f"
        ]

    def suspects(self) -> Iterator[Var]:
        """Values of single rows that enter their own row's loss, and are pooled as well."""
        own = {flag: self._reaching_losses(by_lookup=flag) for flag in (True, False)}
        for eqn in self.jaxpr.eqns:
            is_linear = eqn.primitive.name in _LINEAR_POOLS and eqn.outvars[0] in self.predictors
            for v in () if is_linear else filter(self._is_mixed, self._pooled(eqn)):
                sources = self._sources(v)
                # A table that is looked up, and normalised by its total, is no set of rows.
                direct = own[type_of(eqn.outvars[0]).size > 1]
                sides = {type_of(u).shape.index(self.rows) for u in sources if type_of(u).ndim > 1}
                if type_of(v).shape.count(self.rows) > 1 and len(sides) > 1:
                    # Each row's value is compared with every other's, in a square matrix.
                    direct = set(sources)
                yield from (u for u in sources if u in direct)


@dataclass(frozen=True, eq=False)
class _Suspects:
    """The code of the row losses, and the variables to nudge, each with its number of rows."""

    code: ClosedJaxpr
    jaxpr: Jaxpr
    variables: list[tuple[Var, int]]


@lru_cache(maxsize=16)
def _suspects(program: Program, lengths: tuple[int, ...]) -> _Suspects | None:
    jaxpr = program.select_whole("terms")
    if not uses(jaxpr, *_POOLS):
        return None
    code = jax.make_jaxpr(partial(_Inlined().run, jaxpr))(*(type_of(v) for v in jaxpr.invars))
    flat = _without_repeats(opened(code))
    found = [(v, rows) for rows in lengths for v in _Flow(flat, rows).suspects()]
    return _Suspects(code, flat, list(dict.fromkeys(found))) if found else None


@dataclass(frozen=True)
class _Nudged(Rewriter):
    """Runs code with row `row` of suspect number `which` moved a little."""

    suspects: list[tuple[Var, int]]
    which: jax.Array
    row: jax.Array

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        results = dict(zip(eqn.outvars, Rewriter().step(eqn, operands), strict=True))
        for number, (v, rows) in enumerate(self.suspects):
            if v in results:
                index = jax.lax.broadcasted_iota(
                    int, type_of(v).shape, type_of(v).shape.index(rows)
                )
                is_moved = (index == self.row) & (self.which == number)
                results[v] = jnp.where(is_moved, 1.1 * results[v] + 0.1, results[v])
        return list(results.values())


def _nudged_terms(_: Program, suspects: _Suspects, operands: list[Any], where: Any) -> jax.Array:
    jaxpr = suspects.jaxpr
    code = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
    return _Nudged(suspects.variables, *where).run(code, *suspects.code.consts, *operands)[0]


def rows_reached(traced: Traced, lengths: set[int], z: np.ndarray) -> Iterator[np.ndarray]:
    """For some rows in the middle of the data, which losses change with that row's own values.

    `lengths` are the sizes that an axis of rows may have. Most models yield nothing.
    """
    suspects = _suspects(traced.program, tuple(sorted(lengths - {1})))
    if suspects is None:
        return
    compiled = traced.program.compiled(_nudged_terms, suspects)
    # Far from 0, a row's share of a pool can underflow.
    for point in (z, z / 1000):
        terms = partial(compiled, [*traced.fixed, point])
        before = np.nan_to_num(terms(np.array([-1, 0])), posinf=0, neginf=0)
        rounding = _ROUNDING * (abs(before) + np.median(abs(before)))
        for which, (_, rows) in enumerate(suspects.variables):
            for row in np.unique(np.linspace(rows / 4, 3 * rows / 4, _NUDGED_ROWS).astype(int)):
                after = np.nan_to_num(terms(np.array([which, row])), posinf=0, neginf=0)
                yield abs(after - before) > rounding
