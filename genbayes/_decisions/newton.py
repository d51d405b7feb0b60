"""Newton's method, with a result that JAX can differentiate to any order, as local rules do."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# A perfect fit gains only about one nat a step, and a distant start takes more steps still.
_MAX_STEPS = 300
# After this many halvings a step is lost in double precision's rounding.
_MAX_HALVINGS = 50
# A step is at most this many times the size of the point: on a flat sum, Newton's is astronomical.
_LONGEST_STEP = 10
# A score or a relative curvature below this many times eps cannot be told from 0.
_NEGLIGIBLE = 1e3


class _State(NamedTuple):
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
            lambda state: _newton_step(terms, gradient, state),
            _State(start, jnp.array(0), jnp.array(False), jnp.array(False)),
        )
        return jnp.where(end.converged, end.point, jnp.nan)

    def solve_linear(linear: Callable[[Array], Array], target: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(target), target)

    return lax.custom_root(gradient, start, search, solve_linear)


def _newton_step(
    terms: Callable[[Array], Array], gradient: Callable[[Array], Array], state: _State
) -> _State:
    point, eps = state.point, jnp.finfo(state.point.dtype).eps
    values = terms(point)
    hessian, slope = jax.jacfwd(lambda at: (gradient(at),) * 2, has_aux=True)(point)
    step = _downhill_step(slope, hessian)
    expected_gain, size = -slope @ step, jnp.abs(values).sum()
    reach = _LONGEST_STEP * (1 + jnp.abs(point).max())
    step = step * jnp.minimum(1, reach / jnp.abs(step).max())

    # Rounding hides the last gains from the sum but not from its gradient, so these are trusted.
    close = expected_gain <= jnp.sqrt(eps) * size
    # A perfect fit, such as to a run of failures, is approached without end as its score vanishes.
    perfect = jnp.maximum(expected_gain, size) <= _NEGLIGIBLE * eps * values.size

    def rejected(halvings: Array) -> Array:
        lower = terms(point + step * 0.5**halvings).sum() < values.sum()
        return ~close & ~lower & (halvings < _MAX_HALVINGS)

    halvings = lax.while_loop(rejected, lambda halvings: halvings + 1, jnp.array(0))
    stalled = halvings == _MAX_HALVINGS
    point = jnp.where(stalled, point, point + step * 0.5**halvings)
    return _State(point, state.steps + 1, stalled | (close & state.converged), close | perfect)


def _downhill_step(slope: Array, hessian: Array) -> Array:
    """Return Newton's step with each curvature made positive, so that it always goes downhill."""
    limits = jnp.finfo(slope.dtype)
    units = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), jnp.sqrt(limits.tiny)))
    curvatures, axes = jnp.linalg.eigh(hessian / jnp.outer(units, units))
    curvatures = jnp.maximum(jnp.abs(curvatures), _NEGLIGIBLE * limits.eps)
    return -axes @ (axes.T @ (slope / units) / curvatures) / units
