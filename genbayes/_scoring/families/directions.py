"""Distributions of unit vectors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from genbayes._scoring.arrays import Array, as_floats, with_rank
from genbayes._scoring.families.base import Family, rejection_sample

# The envelope's c is the best of this many. Any c gives exact draws, so a coarse grid will do.
_TRIALS = 50
# Added to ‖linear‖, so that c is positive for a Bingham distribution too.
_LEAST_NORM = 1e-3
# From b = 1, each step at most doubles b, and b is at most the dimension.
_NEWTON_STEPS = 15


class FisherBingham(Family):
    """The Fisher–Bingham distribution, exp(linearᵀx + xᵀ quadratic x), on the unit sphere in Rᴰ.

    Without `quadratic` it is von Mises–Fisher, with concentration ‖linear‖ (Hornik and Grün
    2014); with `linear` zero it is Bingham's. Adding a multiple of the identity to `quadratic`
    changes nothing, so hold its trace or one diagonal entry at 0. Score it with `Hyvarinen`.
    Draws are exact, by rejection, and NaN in the event that 20,000 proposals all fail.

    Parameters
    ----------
    linear
        A vector of length D. Earlier axes run over the observations.
    quadratic
        A D × D matrix, of which only the symmetric part matters.

    Examples
    --------
    >>> from genbayes import rules
    >>> rules.Hyvarinen()(FisherBingham([0.0, 0.0, 2.0]), [[0, 0, 1], [1, 0, 0]]).tolist()
    [-4.0, 2.0]
    """

    def __init__(self, linear: Any, quadratic: Any = None) -> None:
        self.linear = with_rank(as_floats(linear), 1)
        size = self.linear.shape[-1]
        self.quadratic = np.zeros((size, size)) if quadratic is None else as_floats(quadratic)
        if size < 2 or self.quadratic.shape[-2:] != (size, size):
            raise ValueError(
                f"linear must have the shape (D,), with D at least 2, and quadratic the shape "
                f"(D, D), but they have {np.shape(linear)} and {self.quadratic.shape}."
            )
        self._set_support(constraints.sphere, (size,))
        self._set_parameters((self.linear, 1), (self.quadratic, 2))

    def log_density(self, x: Array) -> jax.Array:
        x = self.broadcast(x)
        products = x[..., :, None] * x[..., None, :]
        quadratic = jnp.einsum("...ij,...ij->...", products, with_rank(self.quadratic, x.ndim + 1))
        return quadratic + jnp.einsum("...i,...i->...", x, with_rank(self.linear, x.ndim))

    def _draw(self, key: jax.Array, power: Array, *parameters: Any) -> jax.Array:
        """Draw by rejection, proposing the direction of a normal vector.

        For any c > 0, linearᵀx ≤ (linearᵀx)²/(2c) + c/2, so q lies under a Bingham density. The
        best c is near linearᵀx at the mode, and is picked from a grid.
        """
        linear, quadratic = (power * parameter for parameter in parameters)
        size = len(linear)

        def envelope(c: Array) -> tuple[Array, Array, Array, Array]:
            bingham = quadratic + jnp.outer(linear, linear) / (2 * c)
            eigenvalues, axes = jnp.linalg.eigh((bingham + bingham.T) / 2)
            precisions, log_bound = _angular_gaussian(eigenvalues[-1] - eigenvalues)
            log_bound += c / 2 + eigenvalues[-1]
            return log_bound - jnp.log(precisions).sum() / 2, log_bound, precisions, axes

        grid = (jnp.linalg.norm(linear) + _LEAST_NORM) * np.linspace(1 / _TRIALS, 1, _TRIALS)
        log_masses, *envelopes = jax.vmap(envelope)(grid)
        log_bound, precisions, axes = (each[jnp.argmin(log_masses)] for each in envelopes)

        def propose(key: jax.Array) -> tuple[Array, Array]:
            y = jax.random.normal(key, (size,)) / jnp.sqrt(precisions)
            y /= jnp.linalg.norm(y)
            x = axes @ y
            log_proposal = -size / 2 * jnp.log(precisions @ y**2)
            return x, linear @ x + x @ quadratic @ x - log_bound - log_proposal

        return rejection_sample(key, propose, jnp.full(size, jnp.nan))


def _angular_gaussian(gaps: Array) -> tuple[Array, Array]:
    """Precisions ω and a log M with exp(−Σ gaps · y²) ≤ M (Σ ω y²)^(−D/2) on the sphere.

    The bound holds for every b in (0, D], and is tightest where Σ 1/(b + 2 gaps) = 1.
    """
    size = len(gaps)

    def newton(_: Array, b: Array) -> Array:
        inverses = 1 / (b + 2 * gaps)
        return b + (inverses.sum() - 1) / (inverses**2).sum()

    b = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.ones((), gaps.dtype))
    return 1 + 2 * gaps / b, (b - size) / 2 + size / 2 * jnp.log(size / b)
