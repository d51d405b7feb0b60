"""A minimum that JAX can differentiate to any order, as a local rule must."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_MAX_STEPS = 300
_MAX_HALVINGS = 50


class _Search(NamedTuple):
    point: Array
    steps: Array
    finished: Array
    converged: Array


def local_minimum(terms: Callable[[Array], Array], start: Array) -> Array:
    """The minimum of the sum of `terms` downhill from the vector `start`, or NaN if none is found.

    Derivatives in whatever `terms` closes over come from the implicit function theorem. JAX's
    BFGS would not do: it stops at a fixed size of gradient, which depends on the data's units.
    """

    def off_zero(point: Array) -> Array:
        # NumPyro's log probabilities have the wrong derivative where a logit is exactly 0.
        return terms(point + (point == 0) * jnp.sqrt(jnp.finfo(point.dtype).tiny))

    gradient = jax.grad(lambda point: off_zero(point).sum())

    def search(_: Callable[[Array], Array], start: Array) -> Array:
        end = lax.while_loop(
            lambda state: ~state.finished & (state.steps < _MAX_STEPS),
            lambda state: _advance(terms, gradient, state),
            _Search(start, jnp.array(0), jnp.array(False), jnp.array(False)),
        )
        return jnp.where(end.converged, end.point, jnp.nan)

    def solve_linear(linear: Callable[[Array], Array], target: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(target), target)

    return lax.custom_root(gradient, start, search, solve_linear)


def _advance(
    terms: Callable[[Array], Array], gradient: Callable[[Array], Array], state: _Search
) -> _Search:
    point, eps = state.point, jnp.finfo(state.point.dtype).eps
    values = terms(point)
    hessian, slope = jax.jacfwd(lambda at: (gradient(at),) * 2, has_aux=True)(point)
    step = _downhill_step(slope, hessian)
    promised, size = -slope @ step, jnp.abs(values).sum()
    # Where the sum is nearly flat, Newton's step is astronomical.
    reach = 10 * (1 + jnp.abs(point).max())
    step = step * jnp.minimum(1, reach / jnp.abs(step).max())

    # Rounding hides the last gains from the sum but not from its gradient, so these are trusted.
    close = promised <= jnp.sqrt(eps) * size
    # A perfect fit, such as to a run of failures, is approached without end as its score vanishes.
    perfect = jnp.maximum(promised, size) <= 1e3 * eps * values.size

    def rejected(halvings: Array) -> Array:
        lower = terms(point + step * 0.5**halvings).sum() < values.sum()
        return ~close & ~lower & (halvings < _MAX_HALVINGS)

    halvings = lax.while_loop(rejected, lambda halvings: halvings + 1, jnp.array(0))
    stalled = halvings == _MAX_HALVINGS
    point = jnp.where(stalled, point, point + step * 0.5**halvings)
    return _Search(point, state.steps + 1, stalled | (close & state.converged), close | perfect)


def _downhill_step(slope: Array, hessian: Array) -> Array:
    """Newton's step, with each curvature made positive."""
    limits = jnp.finfo(slope.dtype)
    units = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), jnp.sqrt(limits.tiny)))
    curvatures, axes = jnp.linalg.eigh(hessian / jnp.outer(units, units))
    curvatures = jnp.maximum(jnp.abs(curvatures), 1e3 * limits.eps)
    return -axes @ (axes.T @ (slope / units) / curvatures) / units
