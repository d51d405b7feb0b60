"""The normaliser of an extended likelihood, Z = E exp(−weight · loss(act, Y)) under its base."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import erf, erfc, ndtri
from scipy.special import factorial2

from genbayes._decisions.tables import focused_quadrature, reweighted
from genbayes._scoring import losses
from genbayes._scoring.arrays import Array, column
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.modes import Link, find_modes
from genbayes._scoring.quadrature import Quadrature, quadrature

# The widest trial, as a share of the base's width. A power of 2 would repeat the base's panels.
_WIDEST = 0.7
# Narrower trials go down to 1e-12 of that, near the limit of double precision.
_HALVINGS = 0.5 ** np.arange(40)
# √π x erfcx(x), as a polynomial in −1/(2x²), and the x beyond which that is exact to rounding.
_ERFCX_SERIES = [*factorial2(np.arange(29, 0, -2)).tolist(), 1.0]
_SERIES_FROM = 8.0


def log_normalizer(base: Any, loss: Any, weight: Array, act: Array) -> Array:
    """log Z, in closed form where there is one."""
    match type(base), type(loss):
        case dist.Normal, losses.Squared:
            return -jnp.log1p(2 * weight * base.scale**2) / 2
        case dist.Normal, losses.Absolute:
            return _log_erfcx(weight * base.scale / np.sqrt(2))
        case dist.Normal, losses.Pinball:
            return _normal_pinball(base.scale, jnp.asarray(loss.quantile), weight)
        case dist.Normal, losses.Huber:
            return _normal_huber(base.scale, jnp.asarray(loss.delta), weight)
        case dist.Laplace, losses.Absolute:
            return -jnp.log1p(weight * base.scale)
    return tilt(base, loss, weight, act)[1]


def tilt(base: dist.Distribution, loss: Any, weight: Array, act: Array) -> tuple[Quadrature, Array]:
    """Return the quadrature table of the extended likelihood, and log Z."""
    shape = np.broadcast_shapes(base.batch_shape, np.shape(weight), np.shape(act))
    act = jnp.broadcast_to(act, shape)
    if base.support.is_discrete:
        table = quadrature(base.expand(shape))
    else:
        table = focused_quadrature(base, act, _width(base, lambda y: weight * loss(act, y), act))
    return reweighted(table, -weight * loss(act, table.nodes.astype(float)), base.support)


def _width(base: dist.Distribution, cost: Callable[[Array], Array], act: Array) -> Array:
    """Return the distance from the act, after the base's `Link`, at which `cost` rises by 1.

    It is at most about the base's own width. Nodes must be this close to resolve exp(−cost).
    """
    link = Link.of(base.support)
    _, left, right = find_modes(Normalized(base), link)[0]
    halvings = column(_HALVINGS, act.ndim)
    widths = jax.lax.stop_gradient(_WIDEST * jnp.minimum(left, right) * halvings)
    t = link.from_support(act)
    centre, *sides = (cost(link.to_support(t + side * widths)[0]) for side in (0, -1, 1))
    gentle = jnp.maximum(*sides) - centre <= 1
    return jnp.maximum(jnp.where(gentle, widths, 0).max(0), widths[-1])


def _log_erfcx(x: Array) -> Array:
    """log(exp(x²) erfc(x)).

    JAX's `erfcx` overflows far below 0, and its derivative loses its digits far above.
    """
    small, large = jnp.where(x < _SERIES_FROM, x, 0.0), jnp.where(x < _SERIES_FROM, _SERIES_FROM, x)
    series = jnp.polyval(jnp.array(_ERFCX_SERIES), -0.5 / large**2) / (np.sqrt(np.pi) * large)
    return jnp.where(x < _SERIES_FROM, small**2 + jnp.log(erfc(small)), jnp.log(series))


def _log_normal_tail(z: Array, rate: Array) -> Array:
    """log E[exp(−rate (X − z)); X > z] for a standard normal X."""
    return _log_erfcx((z + rate) / np.sqrt(2)) - z**2 / 2 - np.log(2)


def _normal_pinball(scale: Array, level: Array, weight: Array) -> Array:
    rate, z = weight * scale, ndtri(level)
    above = _log_normal_tail(z, rate * level)
    return jnp.logaddexp(above, _log_normal_tail(-z, rate * (1 - level)))


def _normal_huber(scale: Array, delta: Array, weight: Array) -> Array:
    z, narrowing = delta / scale, jnp.sqrt(1 + weight * scale**2)
    middle = jnp.log(erf(z * narrowing / np.sqrt(2)) / narrowing)
    tail = _log_normal_tail(z, weight * delta * scale) - weight * delta**2 / 2
    return jnp.logaddexp(middle, tail + np.log(2))
