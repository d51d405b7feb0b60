"""Local rules for continuous data, which read the derivatives of log q at the observation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from genbayes._scoring import supports
from genbayes._scoring.arrays import Array, as_floats, namespace, require_constant, vmap_leading
from genbayes._scoring.derivatives import derivatives_along, map_coordinates
from genbayes._scoring.distributions import nested_distributions
from genbayes._scoring.rules.base import Rule
from genbayes._scoring.rules.forms import Form, space
from genbayes._scoring.shortcuts.elementary import softplus
from genbayes._scoring.unnormalized import Unnormalized

_MOVING_BOUND = (
    "Hyvarinen() is not proper when the boundary of the support depends on a parameter. "
    "Fix the boundary, or use rules.Log() or rules.CRPS()."
)
_KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
_WITH_ATOMS = (
    dist.Delta,
    dist.HurdleProbs,
    dist.ZeroInflatedProbs,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


class SmoothRule(Rule):
    """A local rule that reads derivatives of log q. By default it ignores the support's limits."""

    _reads_derivatives = True

    def check(self, q: Unnormalized) -> None:
        """Refuse the NumPyro densities whose derivatives at a point hide what the rule must see."""
        for part in nested_distributions(q):
            if isinstance(part, _KINKED + _WITH_ATOMS):
                flaw = "a kink" if isinstance(part, _KINKED) else "a point mass"
                raise ValueError(
                    f"{self!r} needs a smooth density, but {type(part).__name__} has {flaw}, "
                    f"where the rule is not proper. Use rules.Log()"
                    + (", rules.CRPS() or rules.DensityPower(beta)." if flaw == "a kink" else ".")
                )
            if isinstance(part, dist.TransformedDistribution) and _hides_boundary(part):
                raise ValueError(
                    f"{self!r} reads the boundary from the support, but this "
                    f"TransformedDistribution reports {part.support!r} for a base on "
                    f"{part.base_dist.support!r}. Pass the base's support as the transform's "
                    f"domain=, or use rules.Log()."
                )

    def _forms(self, support: constraints.Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        return (Form.of(self, space(support), shape),)


def _hides_boundary(q: dist.TransformedDistribution) -> bool:
    """Whether the first transform takes the whole line, although the base covers less."""
    is_plain = type(q) is dist.TransformedDistribution
    return is_plain and _is_line(q.transforms[0].domain) and not _is_line(q.base_dist.support)


def _is_line(support: constraints.Constraint) -> bool:
    return supports.is_kind(supports.entry_support(support), constraints.real)


def has_no_boundary(support: constraints.Constraint) -> bool:
    """Whether each entry ranges over the whole line or the circle."""
    return supports.is_kind(supports.entry_support(support), constraints.real, constraints.circular)


@dataclass(frozen=True, repr=False)
class Hyvarinen(SmoothRule):
    """Score matching (Hyvärinen 2005; Parry 2014, equation 9), in the form that suits the support.

    With u = ∇ log q(x), the score is

    - on the line, the circle and their products: Σⱼ ∂ⱼuⱼ + uⱼ²/2;
    - with a boundary: Σⱼ hⱼ(∂ⱼuⱼ + uⱼ²/2) + uⱼ∂ⱼhⱼ, where h is (x − a)² on a half-line and
      ((x − a)(b − x)/(b − a))² on an interval;
    - on the sphere in Rᴰ: ½‖Pu‖² + tr(P∇u) − (D − 1)xᵀu, where P = I − xxᵀ;
    - on the simplex: Σ over j < k of xⱼ²xₖ²((∂ⱼ − ∂ₖ)v + v²/2) + 2xⱼxₖ(xₖ − xⱼ)v, where
      v = uⱼ − uₖ.

    log q must be twice differentiable, and periodic on the circle. The score barely sees the
    weights of well-separated modes.

    Parameters
    ----------
    weight
        Replaces h. It maps one observation to one weight, or to one per coordinate. It must be
        positive inside the support, vanish on the boundary, and not depend on the parameters.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> Hyvarinen()(dist.Normal(0, 1), [0.0, 2.0]).tolist()
    [-1.0, 1.0]
    """

    weight: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and not callable(self.weight):
            raise TypeError(
                "Hyvarinen's weight is a function h(x) of one observation. To scale the score, "
                "write 2.0 * Hyvarinen(), or give score_factor a weight."
            )

    def check(self, q: Unnormalized) -> None:
        if self.weight is not None and not supports.is_box(q.support):
            self._refuse(q, "a line, an interval or a box for its weight")
        if not supports.is_differentiable(q.support):
            self._refuse(q, "continuous data in a box, on a sphere or on a simplex")
        super().check(q)

    def _forms(self, support: constraints.Constraint, shape: tuple[int, ...]) -> tuple[Form, ...]:
        if self.weight is not None or not supports.is_box(support):
            return super()._forms(support, shape)
        limits = (-np.inf, np.inf) if has_no_boundary(support) else supports.bounds(support)
        return (Form.of(self, space(support), shape, *limits),)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        if supports.is_sphere(q.support):
            return _on_sphere(q, x)
        if supports.is_simplex(q.support):
            return _on_simplex(q, x)
        slope, curvature = q.derivatives(x)
        plain = curvature + slope**2 / 2
        if self.weight is not None:
            h, h_slope = _given_weight(self.weight, q, x)
        elif has_no_boundary(q.support):
            return plain
        else:
            h, h_slope = map(q.coordinates, _boundary_weight(q.support, x))
        return h * plain + h_slope * slope

    def _derivative_weight(self, q: Unnormalized, x: Array) -> Array:
        if self.weight is not None:
            return _given_weight(self.weight, q, x)[0].reshape(x.shape)
        if has_no_boundary(q.support):
            return super()._derivative_weight(q, x)
        return _boundary_weight(q.support, x)[0]


def _boundary_weight(support: constraints.Constraint, x: Array) -> tuple[Array, Array]:
    """The default h and its derivative. One side of a box may be open where another is closed."""
    limits = [as_floats(bound) for bound in supports.bounds(support)]
    xp = namespace(x, limits)
    lower, upper = (xp.broadcast_to(require_constant(b, _MOVING_BOUND), x.shape) for b in limits)
    has_lower, has_upper = xp.isfinite(lower), xp.isfinite(upper)
    above, below = xp.where(has_lower, x - lower, 1.0), xp.where(has_upper, upper - x, 1.0)
    width = xp.where(has_lower & has_upper, upper - lower, 1.0)
    root = above * below / width
    return root**2, 2 * root * (has_lower * below - has_upper * above) / width


def _given_weight(weight: Callable[[Any], Any], q: Unnormalized, x: Array) -> tuple[Array, Array]:
    def with_slopes(one: Array) -> tuple[Array, Array]:
        def flat(entries: Array) -> Array:
            h = jnp.asarray(weight(entries.reshape(one.shape)), dtype=float)
            return jnp.broadcast_to(h, one.shape).ravel()

        def own_slope(j: Array) -> Array:
            axis = (jnp.arange(one.size) == j).astype(one.dtype)
            return jax.jvp(flat, (one.ravel(),), (axis,))[1][j]

        return flat(one.ravel()), map_coordinates(own_slope, one.size)

    return vmap_leading(with_slopes, x.ndim - q.support.event_dim)(jnp.asarray(x))


def _on_sphere(q: Unnormalized, x: Array) -> Array:
    slope, curvature = q.derivatives(x)
    radial, radial_curvature = derivatives_along(q.log_density, x, x)
    tangential = slope - radial[..., None] * x
    laplacian = curvature.sum(-1) - radial_curvature - (x.shape[-1] - 1) * radial
    return ((tangential**2).sum(-1) / 2 + laplacian)[..., None]


def _on_simplex(q: Unnormalized, x: Array) -> Array:
    first, second = np.triu_indices(x.shape[-1], 1)
    axes = np.eye(x.shape[-1])
    directions = jnp.asarray(axes[first] - axes[second])
    slope, curvature = map_coordinates(
        lambda pair: derivatives_along(q.log_density, x, directions[pair]), len(first)
    )
    a, b = x[..., first], x[..., second]
    return (a * b) ** 2 * (curvature + slope**2 / 2) + 2 * a * b * (b - a) * slope


@dataclass(frozen=True, repr=False)
class LogCosh(SmoothRule):
    """A local rule that outliers move less: Σⱼ uⱼ tanh uⱼ − log cosh uⱼ + ∂ⱼuⱼ(1 − tanh² uⱼ).

    Here u = ∇ log q(x). It is equation 8 of Parry (2014) with φ = −q log cosh(q′/q). It is close
    to `Hyvarinen` where |u| is small and levels off beyond |u| ≈ 1, so the units of x matter.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> print(f"{LogCosh()(dist.Normal(0, 1), 100.0):.4f}")
    0.6931
    """

    def check(self, q: Unnormalized) -> None:
        if not has_no_boundary(q.support):
            self._refuse(q, "continuous data on the whole line or the circle")
        super().check(q)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        slope, curvature = q.derivatives(x)
        tanh = jnp.tanh(slope)
        log_cosh = softplus(2 * slope) - slope - np.log(2)
        return slope * tanh - log_cosh + curvature * (1 - tanh**2)
