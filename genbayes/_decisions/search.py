"""Bayes acts that have no closed form, found for all rows at once and differentiated implicitly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from genbayes._decisions.outcomes import Atoms, Density, Outcomes
from genbayes._decisions.tables import focused_quadrature
from genbayes._scoring.arrays import Array, column, nan_unless
from genbayes._scoring.derivatives import derivatives_up_to
from genbayes._scoring.losses import LossFunction
from genbayes._scoring.modes import Link

Rowwise = Callable[[Array], Array]

# Enough for golden section, the slower search, to shrink a bracket by a factor of 1e25.
_MAX_STEPS = 120
_GOLDEN_SECTION = (3 - 5**0.5) / 2
# How many quantiles are tried as acts. Under a density, each costs a quadrature.
_DENSITY_TRIALS, _ATOM_TRIALS = 32, 256
# Acts are also tried this many spreads beyond the outcomes, up to four million.
_OUTWARD = 4.0 ** np.arange(-1, 12)
# Two sets of nodes give a smooth expected loss to about 1e-6, and a jump to far worse than this.
_AGREEMENT = 1e-4


def convex_act(slope: Rowwise, outcomes: Outcomes, level: Array) -> Array:
    """Return the Bayes act of a convex loss, at which `slope`, that of the expected loss, is 0.

    The search starts from the quantile at `level`. It takes Newton steps, and bisects whenever one
    would leave the bracket.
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
        # Stop at three quarters of the digits, or once a step is only the act's own rounding.
        moving = jnp.abs(moved - act) > eps**0.75 * spread + 4 * eps * jnp.abs(act)
        return low, moved, high, moving.any() & (steps < _MAX_STEPS), steps + 1

    def solve() -> Array:
        return lax.while_loop(lambda state: state[3], advance, (*bracket, True, 0))[1]

    bracket = lax.stop_gradient(outcomes.quantiles(levels))
    return _implicit_root(slope, solve, outcomes, spread)


def general_act(loss: LossFunction, outcomes: Outcomes, half: Array) -> Array:
    """Return the Bayes act of any loss, or NaN where the expected loss keeps falling.

    The best of many trial acts is refined by golden section, which needs no derivative, so the loss
    may have kinks and several minima. `half` is ½ in the shape of the acts.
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
        act = _implicit_root(slope, lambda: best, outcomes, spread, smooth)
        sound = _undifferentiated(lambda: _is_accurate(loss, outcomes, best, least, spread))
        return nan_unless(sound, act)
    # A kinked loss has its minimum at an outcome, and then moves with that outcome.
    atom = _nearest(outcomes, best)
    rounding = 8 * jnp.finfo(step.dtype).eps * jnp.abs(least)
    at_atom = ~smooth & (lax.stop_gradient(risk(atom)) <= least + rounding)
    act = _implicit_root(slope, lambda: best, outcomes, spread, smooth, ignored=at_atom)
    return jnp.where(at_atom, atom, act)


def _trial_acts(outcomes: Outcomes, half: Array, spread: Array) -> Array:
    """Return acts to try, on a first axis: quantiles, some round numbers, and distant points.

    An act, such as a log rate, need not be in the units of the outcomes.
    """
    count = _DENSITY_TRIALS if isinstance(outcomes, Density) else _ATOM_TRIALS
    inner = outcomes.quantiles(2 * half * column((np.arange(count) + 0.5) / count, half.ndim))
    outward = column(_OUTWARD, half.ndim)
    fixed = jnp.broadcast_to(column(np.array([-1, 0, 0.5, 1]), half.ndim), (4, *half.shape))
    lowest, highest = jnp.minimum(inner[0], -1), jnp.maximum(inner[-1], 1)
    reach = jnp.maximum(spread, 1) * outward[-4:]
    beyond = [inner[0] - spread * outward, inner[-1] + spread * outward]
    return jnp.concatenate([inner, fixed, *beyond, lowest - reach, highest + reach])


def _golden_section(risk: Rowwise, trials: Array) -> tuple[Array, Array]:
    """Return the minimum of `risk` between the neighbours of the best trial, and its value."""

    def height(act: Array) -> Array:
        # An act at which the loss is undefined, such as a negative rate, is ruled out.
        value = risk(act)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def shrink(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        near, act, far, least = state
        swap = jnp.abs(near - act) > jnp.abs(far - act)
        near, far = jnp.where(swap, far, near), jnp.where(swap, near, far)
        trial = act + _GOLDEN_SECTION * (far - act)
        value = height(trial)
        better, worse = (act, trial, far, value), (near, act, trial, least)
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


def _is_accurate(
    loss: LossFunction, density: Density, act: Array, risk: Array, spread: Array
) -> Array:
    """Whether a quadrature with other nodes confirms that `risk` is the expected loss of `act`.

    It does not if the loss has a jump or a sharp kink away from the act, where no panel ends.
    """
    link = Link.of(density.q.support)
    width = spread / jnp.exp(link.to_support(link.from_support(density.quantiles(0.5)))[1])
    table = focused_quadrature(density.q, act, width)
    excess = loss(act, table.nodes) - risk
    return jnp.abs(table.mean(excess)) <= _AGREEMENT * table.mean(jnp.abs(excess))


def _implicit_root(
    slope: Rowwise,
    solve: Callable[[], Array],
    outcomes: Outcomes,
    spread: Array,
    smooth: Array = True,
    ignored: Array = False,
) -> Array:
    """Return `solve()`, a root of `slope`, with derivatives by the implicit function theorem.

    The derivatives are NaN in rows that are not `smooth`, and 0 in those that are `ignored`.
    """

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
    # Small beside the spread, yet large enough to outlast the rounding of the link and the panels.
    return act + lax.stop_gradient(eps**0.5 * spread + 256 * eps * jnp.abs(act))


def _undifferentiated(compute: Callable[[], Array]) -> Array:
    """`compute()`, with its inputs held fixed, so that `grad` never enters its loops."""
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    leaves = jax.core.eval_jaxpr(traced, lax.stop_gradient(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
