"""Losses of a point prediction. Throughout, r = obs − prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, aligned, as_floats
from genbayes._scoring.settings import require_between
from genbayes._scoring.shortcuts.elementary import softplus
from genbayes._scoring.supports import TwoClasses, checked_observations, nan_outside

# A `Loss`, or any elementwise function of a prediction and an outcome.
LossFunction = Callable[[Array, Array], Array]


class Loss(ABC):
    """The cost of a point prediction: one value per observation, and lower is better."""

    support: ClassVar[constraints.Constraint] = constraints.real

    def __call__(self, prediction: Any, obs: Any) -> jax.Array:
        x, inside = checked_observations(obs, self.support, repr(self))
        return nan_outside(self._cost(*aligned(as_floats(prediction), x)), inside)

    @abstractmethod
    def _cost(self, prediction: Array, obs: Array) -> Array:
        """The loss, for arrays of floats of equal rank."""


@dataclass(frozen=True)
class Squared(Loss):
    """Squared error, r², whose best prediction is the mean.

    With weight 1/(2σ²) it is a normal log likelihood, up to a constant. Safe-Bayes with this
    loss is the R-square or I-square of Grünwald and van Ommen (2017).

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Squared()(1.0, [0, 1, 4]).tolist()
    [1.0, 0.0, 9.0]
    """

    def _cost(self, prediction: Array, obs: Array) -> Array:
        return (obs - prediction) ** 2


@dataclass(frozen=True)
class Absolute(Loss):
    """Absolute error, |r|, whose best prediction is the median. Its slope at r = 0 is 0.

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Absolute()(1.0, [0, 1, 4]).tolist()
    [1.0, 0.0, 3.0]
    """

    def _cost(self, prediction: Array, obs: Array) -> Array:
        residual = obs - prediction
        # JAX gives abs the slope 1 at zero, which would push the fit off tied observations.
        return residual * jnp.sign(residual)


@dataclass(frozen=True)
class Pinball(Loss):
    """The check loss, r(τ − [r < 0]), whose best prediction is the τ-quantile.

    Its slope at r = 0 is τ − ½, midway between those on either side. Syring and Martin (2019)
    calibrate the posterior that it gives.

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Pinball(0.75)(1.0, [0, 1, 4]).tolist()
    [0.25, 0.0, 2.25]
    """

    quantile: float

    def __post_init__(self) -> None:
        require_between("Pinball's quantile", self.quantile, 0, 1)

    def _cost(self, prediction: Array, obs: Array) -> Array:
        residual, quantile = aligned(obs - prediction, self.quantile)
        return residual * (quantile - (1 - jnp.sign(residual)) / 2)


@dataclass(frozen=True)
class Expectile(Loss):
    """Asymmetric squared error, r²|τ − [r < 0]|, whose best prediction is the τ-expectile.

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Expectile(0.75)(1.0, [0, 1, 4]).tolist()
    [0.25, 0.0, 6.75]
    """

    level: float

    def __post_init__(self) -> None:
        require_between("Expectile's level", self.level, 0, 1)

    def _cost(self, prediction: Array, obs: Array) -> Array:
        residual, level = aligned(obs - prediction, self.level)
        return residual**2 * jnp.where(residual < 0, 1 - level, level)


@dataclass(frozen=True)
class Huber(Loss):
    """Huber's loss: r²/2 where |r| ≤ δ, and δ(|r| − δ/2) beyond, so outliers pull no harder.

    `delta` is in the units of the observations.

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Huber(2.0)(1.0, [0, 1, 4]).tolist()
    [0.5, 0.0, 4.0]
    """

    delta: float

    def __post_init__(self) -> None:
        require_between("Huber's delta", self.delta, 0)

    def _cost(self, prediction: Array, obs: Array) -> Array:
        residual, delta = aligned(obs - prediction, self.delta)
        size = jnp.abs(residual)
        return jnp.where(size <= delta, residual**2 / 2, delta * (size - delta / 2))


@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(−ym)) for a real margin m and a label y = ±1, where a label 0 counts as −1.

    The best margin is the log odds of the label 1.

    Examples
    --------
    >>> from genbayes import losses
    >>> print(f"{losses.Logistic()(0.0, 1):.4f}")
    0.6931
    """

    support = TwoClasses()

    def _cost(self, prediction: Array, obs: Array) -> Array:
        return softplus(-_signed_margin(prediction, obs))


@dataclass(frozen=True)
class Hinge(Loss):
    """max(0, 1 − ym) for a real margin m and a label y = ±1, where a label 0 counts as −1.

    This is the loss of a support vector machine. The best margin is ±1, for the likelier label.

    Examples
    --------
    >>> from genbayes import losses
    >>> losses.Hinge()(0.5, [0, 1]).tolist()
    [1.5, 0.5]
    """

    support = TwoClasses()

    def _cost(self, prediction: Array, obs: Array) -> Array:
        return jnp.maximum(1 - _signed_margin(prediction, obs), 0.0)


def _signed_margin(margin: Array, labels: Array) -> Array:
    return (2.0 * (labels > 0) - 1) * margin
