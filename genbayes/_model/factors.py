"""`loss_factor` and `score_factor`: NumPyro sites that stand where a likelihood would."""

import copy
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, Unit, constraints
from numpyro.primitives import Messenger

from genbayes._model import observations
from genbayes._model.observations import Observations, refuse_shapes
from genbayes._scoring.arrays import is_traced
from genbayes._scoring.losses import Loss
from genbayes._scoring.rules import Rule
from genbayes._scoring.rules.forms import Form
from genbayes._scoring.rules.naming import describe, traced_settings
from genbayes._scoring.unnormalized import Unnormalized


class Factor(Unit):
    """A loss or score, already evaluated: only its arrays may cross the edge of a `scan`."""

    pytree_data_fields = (
        *("log_factor", "losses", "observed", "valid", "weight", "kept"),
        *("prediction", "forms", "settings"),
    )
    pytree_aux_fields = ("name", "kind", "label", "domain", "is_custom")

    name: str
    kind: str
    label: str
    domain: str
    is_custom: bool
    losses: Any
    observed: Any
    valid: Any
    weight: Any
    kept: Any = None
    prediction: Any = None
    forms: tuple[Form, ...]
    settings: tuple[Any, ...]
    # These hold closures, so `scan` drops them.
    predictive: Distribution | Unnormalized | None = None
    rule: Rule | None = None
    evaluate: Callable[[Any], Any] | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.log_factor)

    def expand(self, batch_shape: tuple[int, ...]) -> Factor:
        if np.prod(batch_shape) != np.prod(self.batch_shape):
            refuse_shapes(self.name, "the loss", self.batch_shape, f"its plate has {batch_shape}")
        expanded = copy.copy(self)
        expanded.log_factor = jnp.reshape(self.log_factor, batch_shape)
        return expanded

    def mask(self, mask: Any) -> Factor:
        observations.require_broadcast(self.name, "mask", mask, self.batch_shape)
        masked = copy.copy(self)
        kept = jnp.broadcast_to(mask, self.batch_shape)
        masked.kept = kept if self.kept is None else kept & self.kept
        masked.log_factor = jnp.where(kept, self.log_factor, 0.0)
        return masked


def loss_factor(
    name: str, loss: Callable[[Any, Any], Any], prediction: Any, *, obs: Any, weight: Any = 1.0
) -> None:
    """Multiply the target by exp(−weight · loss(prediction, obs)).

    Parameters
    ----------
    name
        The site's name.
    loss
        One of `gb.losses`, or any `loss(prediction, obs)` with one value per observation.
    prediction
        What the parameters predict for each observation.
    obs
        The observations. With None, the site adds nothing and records `prediction`.
    weight
        Scales the loss of each observation. It does not say that a row stands for several: for a
        frequency table, pass `counts=` to the verb.

    Examples
    --------
    >>> import genbayes as gb, numpyro
    >>> def model():
    ...     gb.loss_factor("y", gb.losses.Squared(), 0.0, obs=[1.0, 3.0], weight=0.5)
    >>> float(numpyro.infer.util.log_density(model, (), {}, {})[0])
    -5.0
    """
    _check_callable(name, loss, "loss(prediction, obs)", Rule, "score_factor")
    if obs is None:
        numpyro.deterministic(name, prediction)
        return
    seen = Observations(name, obs, getattr(loss, "support", constraints.real))
    if is_array := hasattr(prediction, "shape") or isinstance(prediction, Number):
        seen.require_aligned(jnp.shape(prediction), "the prediction has", isinstance(loss, Loss))
    factor = _factor_of(seen, partial(loss, prediction), weight)
    factor.kind, factor.label, factor.is_custom = "loss", _label(loss), not isinstance(loss, Loss)
    factor.settings = traced_settings(loss)
    factor.prediction = prediction if is_array else None
    _add_site(factor)


def score_factor(
    name: str,
    rule: Callable[[Any, Any], Any],
    q: Distribution | Unnormalized,
    *,
    obs: Any,
    weight: Any = 1.0,
) -> None:
    """Multiply the target by exp(−weight · rule(q, obs)).

    Parameters
    ----------
    name
        The site's name.
    rule
        One of `gb.rules`, or any `rule(q, obs)` with one value per observation.
    q
        The predictive distribution: one of NumPyro's, or an `Unnormalized`.
    obs
        The observations. With None, the site adds nothing, and records a draw from `q` if `q` can
        be simulated.
    weight
        Scales the score of each observation. It does not say that a row stands for several: for a
        frequency table, pass `counts=` to the verb.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model():
    ...     gb.score_factor("x", gb.rules.Hyvarinen(), dist.Normal(0, 1), obs=[2.0])
    >>> float(numpyro.infer.util.log_density(model, (), {}, {})[0])
    -1.0
    """
    _check_callable(name, rule, "rule(q, obs)", Loss, "loss_factor")
    if not isinstance(q, Distribution | Unnormalized):
        raise TypeError(
            f"Site '{name}' scores a {type(q).__name__}, but q must be a NumPyro distribution or "
            "a gb.Unnormalized. For a point prediction, use gb.loss_factor."
        )
    if obs is None:
        _record_draw(name, q)
        return
    seen = Observations(name, obs, q.support)
    seen.require_aligned(q.batch_shape, "q has batch shape")
    is_field = isinstance(q, Unnormalized) and q.field(seen.values) is not None
    factor = _factor_of(seen, partial(rule, q), weight, is_field)
    factor.kind, factor.label, factor.is_custom = "score", _label(rule), not isinstance(rule, Rule)
    factor.predictive, factor.settings = q, traced_settings(rule)
    if isinstance(rule, Rule):
        factor.rule, factor.forms = rule, rule._forms(q.support, seen.values.shape)
    _add_site(factor)


def _check_callable(name: str, function: Any, call: str, other: type, other_verb: str) -> None:
    if isinstance(function, type):
        raise TypeError(f"Site '{name}' was given a class. Call it: {function.__name__}(...).")
    if isinstance(function, other):
        raise TypeError(f"Site '{name}' was given {function!r}, which belongs in gb.{other_verb}.")
    if not callable(function):
        raise TypeError(f"Site '{name}' needs a function {call}, not {function!r}.")


def _factor_of(
    seen: Observations, function: Callable[[Any], Any], weight: Any, is_field: bool = False
) -> Factor:
    losses, valid = seen.losses(function, is_field)
    weight = observations.checked_weight(seen.name, weight, losses.shape)
    factor = Factor(-weight * losses)
    factor.name, factor.domain, factor.observed = seen.name, str(seen.support), seen.values
    factor.losses, factor.valid, factor.weight, factor.forms = losses, valid, weight, ()
    if not is_traced(weight) and not np.all(weight):
        factor.kept = np.broadcast_to(weight > 0, losses.shape)
    factor.evaluate = lambda other: weight * function(other)
    return factor


def _label(function: Any) -> str:
    """A name that two losses share only if they compute the same thing."""
    return repr(function) if isinstance(function, Loss) else describe(function)


def _add_site(factor: Factor) -> None:
    empty = jnp.zeros((*factor.batch_shape, 0))
    numpyro.sample(factor.name, factor, obs=empty, infer={"is_auxiliary": True})


class _Simulator(Distribution):
    """An `Unnormalized` as far as plates need it, so that they can repeat its draws."""

    support = constraints.real

    def __init__(self, q: Unnormalized) -> None:
        self.q = q
        shape = jax.eval_shape(q.sample, jax.random.key(0, impl="threefry2x32")).shape
        super().__init__(q.batch_shape, shape[len(q.batch_shape) :])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.q.sample(key, sample_shape)


class _NotLatent(Messenger):
    """Marks a draw as observed, so that no sampler takes it for a parameter."""

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["is_observed"] = True


def simulator(q: Distribution | Unnormalized | None) -> Distribution | None:
    """A distribution that draws from `q`, if anything can."""
    if isinstance(q, Unnormalized):
        return _Simulator(q) if q.can_sample else None
    return q


def _record_draw(name: str, q: Distribution | Unnormalized) -> None:
    """Record a draw from `q` that adds nothing to the density, if the model has a seed."""
    with _NotLatent():
        key = numpyro.prng_key()
        if key is not None and (source := simulator(q)) is not None:
            numpyro.sample(name, source.mask(False), rng_key=key, infer={"role": "prediction"})
