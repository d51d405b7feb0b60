"""Bayes acts that have no closed form, found for all rows at once and differentiated implicitly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from genbayes._decisions.outcomes import Atoms, Density, Outcomes
from genbayes._decisions.tables import focused_quadrature
from genbayes._scoring.arrays import Array, column, nan_unless
from genbayes._scoring.axis import Axis
from genbayes._scoring.derivatives import derivatives_up_to
from genbayes._scoring.losses import LossFunction

Rowwise = Callable[[Array], Array]

_MAX_STEPS = 120
_GOLDEN_SECTION = (3 - 5**0.5) / 2


def convex_act(slope: Rowwise, outcomes: Outcomes, level: Array) -> Array:
    """The root of an increasing slope of the expected loss, sought from the `level` quantile.

    A Newton step that leaves the bracket gives way to bisection.
    """
    spread = lax.stop_gradient(outcomes.spread(level))
    eps = jnp.finfo(spread.dtype).eps
    levels = jnp.stack(jnp.broadcast_arrays(jnp.minimum(eps, level), level, 1.0))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, act, high, _, steps = state
        value, curvature = derivatives_up_to(slope, act, 1)
        low, high = jnp.where(value < 0, act, low), jnp.where(value > 0, act, high)
        newton = jnp.where(value == 0, act, act - value / curvature)
        inside = ((newton > low) & (newton < high)) | (newton == act) | jnp.isnan(value)
        moved = jnp.where(inside, newton, (low + high) / 2)
        moving = jnp.abs(moved - act) > eps**0.75 * spread + 4 * eps * jnp.abs(act)
        return low, moved, high, moving.any() & (steps < _MAX_STEPS), steps + 1

    def solve() -> Array:
        return lax.while_loop(lambda state: state[3], advance, (*bracket, True, 0))[1]

    bracket = lax.stop_gradient(outcomes.quantiles(levels))
    return _root_of(slope, solve, outcomes, spread)


def any_act(loss: LossFunction, outcomes: Outcomes, half: Array) -> Array:
    """The best of many trial acts, refined by golden section, which needs no derivative.

    `half` is ½ in the shape of the acts. The result is NaN where the expected loss keeps falling.
    """

    def risk(act: Array) -> Array:
        return outcomes.average(lambda y: loss(act, y), act)

    def slope(act: Array) -> Array:
        return derivatives_up_to(risk, act, 1)[1]

    spread = lax.stop_gradient(outcomes.spread(half))
    trials = lax.stop_gradient(_trial_acts(outcomes, half, spread))
    rough, least = _undifferentiated(lambda: _golden_section(risk, trials))

    # Comparing values finds half of the digits of a smooth minimum; a Newton step finds the rest.
    near = _off_panel_edge(rough, outcomes, spread)
    step = jnp.divide(*_undifferentiated(lambda: derivatives_up_to(slope, near, 1)))
    smooth = jnp.abs(near - step - rough) < jnp.finfo(step.dtype).eps ** 0.25 * spread
    best = jnp.where(smooth, near - step, rough)

    if isinstance(outcomes, Density):
        act = _root_of(slope, lambda: best, outcomes, spread, smooth)
        sound = _undifferentiated(lambda: _is_reproduced(loss, outcomes, best, least, spread))
        return nan_unless(sound, act)
    # A kinked loss has its minimum at an outcome, and then moves with that outcome.
    atom = _nearest(outcomes, best)
    rounding = 8 * jnp.finfo(step.dtype).eps * jnp.abs(least)
    at_atom = ~smooth & (lax.stop_gradient(risk(atom)) <= least + rounding)
    act = _root_of(slope, lambda: best, outcomes, spread, smooth, ignored=at_atom)
    return jnp.where(at_atom, atom, act)


def _trial_acts(outcomes: Outcomes, half: Array, spread: Array) -> Array:
    """Quantiles, and points far beyond, since an act need not be on the scale of the outcomes."""
    count = 32 if isinstance(outcomes, Density) else 256
    inner = outcomes.quantiles(2 * half * column((np.arange(count) + 0.5) / count, half.ndim))
    outward = 4.0 ** column(np.arange(-1, 12), half.ndim)
    fixed = jnp.broadcast_to(column(np.array([-1, 0, 0.5, 1]), half.ndim), (4, *half.shape))
    lowest, highest = jnp.minimum(inner[0], -1), jnp.maximum(inner[-1], 1)
    reach = jnp.maximum(spread, 1) * outward[-4:]
    beyond = [inner[0] - spread * outward, inner[-1] + spread * outward]
    return jnp.concatenate([inner, fixed, *beyond, lowest - reach, highest + reach])


def _golden_section(risk: Rowwise, trials: Array) -> tuple[Array, Array]:
    def height(act: Array) -> Array:
        # An act at which the loss is undefined, such as a negative rate, is ruled out.
        value = risk(act)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def shrink(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        near, act, far, least = state
        swap = jnp.abs(near - act) > jnp.abs(far - act)
        near, far = jnp.where(swap, far, near), jnp.where(swap, near, far)
        probe = act + _GOLDEN_SECTION * (far - act)
        value = height(probe)
        better, worse = (act, probe, far, value), (near, act, probe, least)
        return tuple(jnp.where(value < least, *pair) for pair in zip(better, worse, strict=True))

    heights = lax.map(height, trials)
    act, least = jnp.take_along_axis(trials, heights.argmin(0)[None], axis=0)[0], heights.min(0)
    low = jnp.where(trials < act, trials, -jnp.inf).max(0)
    high = jnp.where(trials > act, trials, jnp.inf).min(0)
    _, act, _, least = lax.fori_loop(0, _MAX_STEPS, shrink, (low, act, high, least))
    found = jnp.isfinite(low + high + least)
    return jnp.where(found, act, jnp.nan), jnp.where(found, least, jnp.nan)


def _nearest(atoms: Atoms, act: Array) -> Array:
    distances = jnp.where(atoms.weights > 0, jnp.abs(atoms.values - act), jnp.inf)
    return jnp.take_along_axis(atoms.values, distances.argmin(0)[None], axis=0)[0]


def _is_reproduced(
    loss: LossFunction, density: Density, act: Array, risk: Array, spread: Array
) -> Array:
    """Whether other nodes give the same expected loss.

    They do not if the loss has a jump or a sharp kink away from the act, where no panel ends.
    """
    axis = Axis.of(density.q.support)
    width = spread / jnp.exp(axis.to_support(axis.from_support(density.quantiles(0.5)))[1])
    rule = focused_quadrature(density.q, act, width)
    excess = loss(act, rule.nodes) - risk
    return jnp.abs(rule.mean(excess)) <= 1e-4 * rule.mean(jnp.abs(excess))


def _root_of(
    slope: Rowwise,
    solve: Callable[[], Array],
    outcomes: Outcomes,
    spread: Array,
    smooth: Array = True,
    ignored: Array = False,
) -> Array:
    """`solve()`, with the derivative that keeps `slope` at zero, or NaN if it is not `smooth`."""

    def divide(linear: Rowwise, target: Array) -> Array:
        curvature = jnp.where(smooth, linear(jnp.ones_like(target)), jnp.nan)
        return target / jnp.where(ignored, jnp.inf, curvature)

    return lax.custom_root(
        lambda act: slope(_off_panel_edge(act, outcomes, spread)),
        jnp.zeros_like(spread),
        lambda *_: solve(),
        divide,
    )


def _off_panel_edge(act: Array, outcomes: Outcomes, spread: Array) -> Array:
    """A point beside the act, at which to differentiate.

    A kink exactly on the edge of a panel, as at the centre of a symmetric density, makes an empty
    panel. Quadrature drops that, and with it a part of the derivative.
    """
    if isinstance(outcomes, Atoms):
        return act
    eps = jnp.finfo(spread.dtype).eps
    return act + lax.stop_gradient(eps**0.5 * spread + 256 * eps * jnp.abs(act))


def _undifferentiated(compute: Callable[[], Array]) -> Array:
    """`compute()`, with its inputs held fixed, so that `grad` never enters its loops."""
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    leaves = jax.core.eval_jaxpr(traced.jaxpr, lax.stop_gradient(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
