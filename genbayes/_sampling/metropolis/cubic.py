"""A cubic that stands in for the energy on large data, where it is right to many digits.

A smooth loss of n rows departs from a quadratic by about n^−½ over the posterior, and from a cubic
by about 1/n. So a few dozen gradients can replace thousands of passes over the rows.
"""

from dataclasses import dataclass

import numpy as np

from genbayes._model.weighting.objective import Objective, at_each
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.proposal import Proposal
from genbayes._sampling.search.whitening import inverse_of, symmetric

# The cubic is checked at this many typical draws, and this many of the furthest from the centre.
_TYPICAL, _FURTHEST = 32, 64


def num_gradients(size: int) -> int:
    """How many gradients fix a cubic in this many coordinates."""
    return (size + 1) * (size + 2) // 2


@dataclass(frozen=True)
class Cubic:
    """value + slope[u] + curvature[u, u] / 2 + skew[u, u, u] / 6, in whitened coordinates u."""

    centre: np.ndarray
    whitening: np.ndarray
    value: float
    slope: np.ndarray
    curvature: np.ndarray
    skew: np.ndarray

    @classmethod
    def through(cls, objective: Objective, proposal: Proposal) -> Cubic:
        """The cubic with the gradients of `objective` one sd along each axis, and each pair."""
        axes = np.eye(size := len(proposal.centre))
        first, second = np.triu_indices(size, 1)
        u = np.vstack([np.zeros(size), axes, -axes, axes[first] + axes[second]])
        values, gradients = at_each(objective, proposal.position(u))
        slopes = gradients @ proposal.cov_root
        ahead, behind, paired = np.split(slopes[1:] - slopes[0], [size, 2 * size])
        skew = np.zeros((size,) * 3)
        skew[first, second] = skew[second, first] = paired - ahead[first] - ahead[second]
        skew[np.diag_indices(size)] = ahead + behind
        curvature, whitening = symmetric(ahead - behind) / 2, inverse_of(proposal.cov_root)
        return cls(proposal.centre, whitening, values[0], slopes[0], curvature, skew)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        u = (z - self.centre) @ self.whitening.T
        third = sum(u[:, j] * np.sum(u @ layer * u, 1) for j, layer in enumerate(self.skew))
        return self.value + u @ self.slope + np.sum(u @ self.curvature * u, 1) / 2 + third / 6

    def error(self, exact: Energies, z: np.ndarray) -> float:
        """An estimate of how far the cubic can move any mean of these draws, in Monte Carlo errors.

        By Cauchy and Schwarz, that is at most the sd of its error in the energy, in posterior sds.
        Most of the draws that measure it are extreme, in their distance, in one coordinate or in
        their prior, because there the error is greatest, and any wall is met.
        """
        typical = np.linspace(0, len(z) - 1, _TYPICAL).astype(int)
        distances = np.linalg.norm((z - self.centre) @ self.whitening.T, axis=1)
        values = np.c_[z, exact.target.log_prior(z)]
        extreme = np.r_[np.argsort(-distances)[:_FURTHEST], values.argmin(0), values.argmax(0)]
        checked = z[np.r_[typical, extreme]]
        with np.errstate(invalid="ignore"):
            misfit = exact(checked) - self(checked)
            return float(np.sqrt(len(z) * np.mean((misfit - misfit[:_TYPICAL].mean()) ** 2)))
