"""The act of least expected loss."""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from genbayes._decisions.outcomes import Atoms, outcomes_of
from genbayes._decisions.precision import in_float64
from genbayes._decisions.search import convex_act, general_act
from genbayes._scoring import losses
from genbayes._scoring.arrays import Array, as_floats, is_traced, nan_unless
from genbayes._scoring.distributions import Normalized, unexpanded
from genbayes._scoring.losses import LossFunction
from genbayes._scoring.rules import Rule
from genbayes._scoring.supports import bounds, checked_observations
from genbayes._scoring.unnormalized import Unnormalized

# Types are compared exactly throughout, because a subclass may have changed the formula.
_SYMMETRIC = (
    dist.Normal,
    dist.StudentT,
    dist.Laplace,
    dist.Logistic,
    dist.Cauchy,
    dist.SoftLaplace,
)
_LOCATION_FAMILIES = (*_SYMMETRIC, dist.Gumbel, dist.AsymmetricLaplace)
_OF_RESIDUAL = (losses.Squared, losses.Absolute, losses.Pinball, losses.Expectile, losses.Huber)


def bayes_act(loss: LossFunction, q: Any) -> Array:
    """The act a that minimises E loss(a, Y), for each row of `q`.

    This is the mean for `Squared`, the median for `Absolute`, a quantile for `Pinball`, the log
    odds for `Logistic` and the likelier label, ±1, for `Hinge`. For any other loss it is found
    numerically, as one number per row, and differentiated implicitly.

    Parameters
    ----------
    loss
        `loss(act, outcome)`, elementwise and written in JAX.
    q
        A NumPyro distribution, or draws on the first axis, such as a site of `fit.predict`.

    Returns
    -------
    One act for each row: a float64 NumPy array, or a JAX array under `jit`, `grad` or `vmap`. Where
    no act can be found, the first raises an error and the second holds NaN.

    References
    ----------
    Grünwald (2016), Contextuality of misspecification and data-dependent losses, Statistical
    Science 31, section 1.

    Examples
    --------
    >>> import genbayes as gb
    >>> import numpyro.distributions as dist
    >>> gb.bayes_act(gb.losses.Absolute(), [[1, 10], [2, 20], [9, 90]]).tolist()
    [2.0, 20.0]
    >>> print(gb.bayes_act(gb.losses.Pinball(0.9), dist.Poisson(20.0)))
    26.0
    """
    require_loss(loss)
    if isinstance(q, Unnormalized):
        raise TypeError("bayes_act needs a NumPyro distribution or draws. Pass draws from q.")
    failure = f"No Bayes act was found for {why_no_act(loss)}"
    if isinstance(q, dist.Distribution):
        while isinstance(q, dist.Independent):
            q = q.base_dist
        return in_float64(partial(best_act, loss), q, failure=f"{failure} If so, pass draws.")
    return in_float64(partial(_act_on_draws, loss), _checked_draws(q), failure=failure)


def require_loss(loss: Any) -> None:
    """Refuse what is not a function of an act and an outcome."""
    if isinstance(loss, type | Rule) or not callable(loss):
        raise TypeError(
            f"loss must be a function loss(act, outcome), such as losses.Absolute() with its "
            f"parentheses, but is {loss!r}. Under a proper scoring rule, the best act is q itself."
        )


def why_no_act(loss: LossFunction) -> str:
    """The end of an error message, which names the loss and says why it may have no Bayes act."""
    return (
        f"{getattr(loss, '__name__', None) or repr(loss)}. The expected loss may be infinite, or "
        f"may have no minimum. Or it could not be computed: the loss may jump or kink away from "
        f"the act, or counts may spread over more than 1,000 values."
    )


def best_act(loss: LossFunction, q: dist.Distribution) -> Array:
    """The Bayes act under a distribution, with no checks, and NaN where there is none."""
    location, centred = without_location(loss, q)
    act = location + _act(loss, centred)
    return jnp.broadcast_to(act, np.broadcast_shapes(act.shape, q.shape()))


def without_location(loss: LossFunction, q: dist.Distribution) -> tuple[Array, dist.Distribution]:
    """Return a location and `q` centred on it, or 0 and `q` if the act does not shift with it.

    The rows of a regression differ only in location, so they can then share one computation.
    """
    q = unexpanded(Normalized(q))
    if type(q) in _LOCATION_FAMILIES and type(loss) in _OF_RESIDUAL:
        return q.loc, type(q)(**{**q.get_args(), "loc": 0.0}, validate_args=False)
    return 0.0, q


def act_shape(loss: LossFunction, rows: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the rows, widened by any settings of the loss that are arrays."""
    row = jax.ShapeDtypeStruct(rows, jnp.result_type(float))
    shape = jax.eval_shape(loss, row, row).shape
    two = jax.ShapeDtypeStruct((2, *shape), row.dtype)
    keeps_rows = np.broadcast_shapes(shape, rows) == shape
    if not keeps_rows or jax.eval_shape(loss, row, two).shape != two.shape:
        raise ValueError(
            "loss(act, outcome) must give one value for each outcome. Remove any sum or mean."
        )
    return shape


def _act(loss: LossFunction, q: dist.Distribution) -> Array:
    shape = act_shape(loss, q.batch_shape)
    kind = type(loss)
    if kind in (losses.Absolute, losses.Huber) and type(q) in _SYMMETRIC:
        return jnp.zeros(shape)
    # NumPyro has no formula for some, and needs TensorFlow Probability for others.
    with suppress(NotImplementedError, ImportError):
        is_categorical = isinstance(q, dist.CategoricalProbs | dist.CategoricalLogits)
        if kind is losses.Squared and not is_categorical:
            return nan_unless(jnp.isfinite(q.mean), as_floats(q.mean))
        if kind in (losses.Absolute, losses.Pinball) and not q.support.is_discrete:
            return jnp.asarray(q.icdf(_level(loss, shape)))
    if kind in (losses.Logistic, losses.Hinge):
        _require_two_labels(loss, q)
        if type(q) is dist.BernoulliLogits:
            return _best_margin(loss, jnp.asarray(q.logits, dtype=float))
    return _act_on_outcomes(loss, q, shape)


def _act_on_draws(loss: LossFunction, draws: Array) -> Array:
    support = getattr(loss, "support", dist.constraints.real)
    draws, inside = checked_observations(draws, support, repr(loss))
    shape = act_shape(loss, draws.shape[1:])
    draws = jnp.expand_dims(draws, tuple(range(1, 2 + len(shape) - draws.ndim)))
    if type(loss) is losses.Squared:
        act = draws.mean(0)
    elif type(loss) in (losses.Absolute, losses.Pinball):
        act = _sample_quantile(draws, _level(loss, shape))
    else:
        act = _act_on_outcomes(loss, draws, shape)
    return act if inside is None else nan_unless(inside.all(0), act)


def _sample_quantile(draws: Array, level: Array) -> Array:
    """The middle of the interval that minimises the pinball loss.

    `jnp.quantile` interpolates between draws, to a point that usually does not minimise it.
    """
    rank, ordered = len(draws) * level, jnp.sort(draws, axis=0)
    # A product of two floats is off by a few eps, which must not decide whether it is whole.
    rounding = 4 * jnp.finfo(rank.dtype).eps * rank
    ends = jnp.stack([jnp.ceil(rank - rounding) - 1, jnp.floor(rank + rounding)]).astype(int)
    return jnp.take_along_axis(ordered, ends, axis=0, mode="clip").mean(0)


def _act_on_outcomes(loss: Any, q: dist.Distribution | Array, shape: tuple[int, ...]) -> Array:
    outcomes, level = outcomes_of(q, shape), _level(loss, shape)
    average = outcomes.average

    def quantile_slope(act: Array) -> Array:
        return average(lambda y: (y < act) - level, act)

    def expectile_slope(act: Array) -> Array:
        return average(lambda y: (act - y) * jnp.abs(level - (y < act)), act)

    def huber_slope(act: Array) -> Array:
        # The clipped residual has two kinks, so it is averaged as two ramps with one each.
        def ramp(kink: Array) -> Array:
            return average(lambda y: jnp.maximum(kink - y, 0), kink)

        return ramp(act + loss.delta) - ramp(act - loss.delta) - loss.delta

    def clipped_slope(act: Array) -> Array:
        return average(lambda y: jnp.clip(act - y, -loss.delta, loss.delta), act)

    on_atoms = isinstance(outcomes, Atoms)
    match type(loss):
        case losses.Squared:
            return average(lambda y: y, None)
        case losses.Absolute | losses.Pinball if on_atoms:
            return outcomes.quantiles(level)
        case losses.Absolute | losses.Pinball:
            return convex_act(quantile_slope, outcomes, level)
        case losses.Expectile:
            return convex_act(expectile_slope, outcomes, level)
        case losses.Huber:
            return convex_act(clipped_slope if on_atoms else huber_slope, outcomes, level)
        case losses.Logistic | losses.Hinge:
            ones = average(lambda y: 1.0 * (y > 0), None)
            others = average(lambda y: 1.0 * (y <= 0), None)
            return _best_margin(loss, jnp.log(ones) - jnp.log(others))
    return general_act(loss, outcomes, level)


def _level(loss: Any, shape: tuple[int, ...]) -> Array:
    """Return the level of a quantile at or near the act, from which a search can start."""
    name = {losses.Pinball: "quantile", losses.Expectile: "level"}.get(type(loss))
    return jnp.broadcast_to(as_floats(getattr(loss, name)) if name else 0.5, shape)


def _best_margin(loss: LossFunction, log_odds: Array) -> Array:
    return jnp.sign(log_odds) if type(loss) is losses.Hinge else log_odds


def _require_two_labels(loss: LossFunction, q: dist.Distribution) -> None:
    lower, upper = bounds(q.support)
    if not q.support.is_discrete or not (is_traced(upper) or np.all((lower >= 0) & (upper <= 1))):
        raise ValueError(
            f"{loss!r} needs labels 0/1, as from dist.Bernoulli, but the support of q is "
            f"{q.support!r}."
        )


def _checked_draws(q: Any) -> Array:
    if isinstance(q, dict):
        raise TypeError(f"q must be the draws of one site. Pick one of {list(q)}.")
    draws = as_floats(q.astype(float) if isinstance(q, pd.DataFrame | pd.Series) else q)
    if draws.ndim == 0 or draws.size == 0:
        raise ValueError(
            f"q must be a NumPyro distribution, or have at least one draw on its first axis, but "
            f"has shape {draws.shape}."
        )
    if not is_traced(draws) and not np.isfinite(draws).all():
        raise ValueError(
            f"The draws hold NaN or infinity, first at index "
            f"{np.argwhere(~np.isfinite(draws))[0].tolist()}. Check the model that made them."
        )
    return draws
