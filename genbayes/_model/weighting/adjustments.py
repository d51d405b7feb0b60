"""The two ways in which `Sandwich` gives the total loss another curvature, leaving the prior be."""

from typing import Any, NamedTuple

import numpy as np

from genbayes._scoring.arrays import namespace

# Up to this size an identity adjustment is nearly free, and lets `Sandwich` share compiled code.
FREE_ADJUSTMENT_SIZE = 32
# A step this much shorter than the posterior's width stays where a row's loss is linear.
_SHORT = 1e-3


class CurvatureAdjustment(NamedTuple):
    """The affine map through which the losses, but not the prior, see the parameters.

    With `basis`, some directions as columns and their coordinates as rows, `matrix` acts in those
    coordinates, and whatever they do not measure stays as it is.
    """

    centre: np.ndarray
    matrix: np.ndarray
    basis: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, z: Any) -> Any:
        return self.centre + self.linear(z - self.centre)

    def linear(self, steps: Any) -> Any:
        if self.basis is None:
            return steps @ self.matrix.T
        moved = steps @ self.basis[1].T
        return steps + (moved @ self.matrix.T - moved) @ self.basis[0].T

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient in z, from the gradient at the point that the losses see."""
        basis = self.basis and (self.basis[1].T, self.basis[0].T)
        return self._replace(matrix=self.matrix.T, basis=basis).linear(gradient)

    def penalty(self, z: Any) -> tuple[Any, Any]:
        """What is added to the energy, and its gradient."""
        return 0.0, 0.0

    def influence(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        """Points, and a multiple of a row's loss at them, that show how the row moves the draws.

        A row also moves the centre, which applies the map a second time.
        """
        return self(self(z)), 1.0

    def shifted(self, step: np.ndarray) -> CurvatureAdjustment:
        return self._replace(centre=self.centre + step)


class NaturalScale(NamedTuple):
    """Coordinates that agree with z round `centre`, but reach some bounds at a finite distance.

    `num_bounds` is 1 where z is a logarithm to be undone, 2 where it is a logit, and otherwise 0.
    """

    centre: np.ndarray
    num_bounds: np.ndarray

    def __call__(self, z: Any) -> tuple[Any, Any]:
        """The offset of `z` from the centre, and the slope of each entry in its own z."""
        xp, is_bounded = namespace(z, self), self.num_bounds > 0
        growth = xp.expm1(xp.where(is_bounded, z - self.centre, 0))
        damping = 1 + growth * (self.num_bounds == 2) * (1 + xp.tanh(self.centre / 2)) / 2
        return xp.where(is_bounded, growth / damping, z - self.centre), (1 + growth) / damping**2

    def beyond(self, offset: np.ndarray) -> np.ndarray:
        """How far each entry of an offset lies past a bound. It is negative within them."""
        share = (self.num_bounds == 2) * (1 + np.tanh(self.centre / 2)) / 2
        with np.errstate(divide="ignore"):
            past = np.maximum(-offset - 1 / (1 - share), offset - 1 / share)
        return np.where(self.num_bounds > 0, past, -np.inf)


class BoundedAdjustment(NamedTuple):
    """A quadratic on the natural scale, which adds the curvature that a low rate leaves out.

    An affine map would ask for the loss beyond a bound, whereas this reads it only at z itself.
    `estimate` is an offset on `scale`, and may lie past a bound. `matrix` is the affine map that
    would give the same curvature.
    """

    scale: NaturalScale
    estimate: np.ndarray
    root: np.ndarray
    matrix: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return self.scale.centre

    def __call__(self, z: Any) -> Any:
        return z

    def linear(self, steps: Any) -> Any:
        return steps @ self.matrix.T

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        return gradient

    def penalty(self, z: Any) -> tuple[Any, Any]:
        offset, slopes = self.scale(z)
        residual = (offset - self.estimate) @ self.root.T
        return (residual**2).sum(-1) / 2, slopes * (residual @ self.root)

    def influence(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        return self.centre + _SHORT * self.linear(self.linear(self.scale(z)[0])), 1 / _SHORT

    def shifted(self, step: np.ndarray) -> BoundedAdjustment:
        return self._replace(estimate=self.estimate + step)


Adjustment = CurvatureAdjustment | BoundedAdjustment
