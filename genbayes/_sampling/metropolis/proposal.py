"""A normal approximation to a posterior, with a few heavy-tailed draws to guard its tails."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import exprel, gammaln, ndtr

from genbayes._model.weighting.objective import Objective
from genbayes._sampling.search.whitening import either_side, inverse_of, on_spectrum, symmetric

# This share of the draws comes from a multivariate t, which reaches out in every direction at once.
_T_SHARE, _T_DF = 0.05, 4
# At least this share goes far out in one coordinate, by a half-Cauchy of this many sds.
_LEAST_TAIL_SHARE, _TAIL_SCALE = 0.02, 3
# The normal serves a tail that has up to the first multiple of its mass. Any more mass is proposed
# the second number of times as often, which keeps its weights near 1.
_HARMLESS, _TAIL_BOOST = 2, 10
# Each tail is probed at these many sds, until the density has fallen by this many nats.
_PROBES, _DEEP = 3.5 * 2.0 ** np.arange(20), 20
# The gradient is regressed on this many pairs of points, and two more for each coordinate.
_FEWEST_PAIRS = 16
# One update may change a curvature by at most this factor.
_MAX_CHANGE = 10
# A proposal that does not serve is matched to the posterior again, at most so often.
REFINEMENTS = 2
# A proposal that must spend more than this share in the tails is no guide to the posterior.
_MOST_IN_TAILS = 0.4
# With d parameters and under d² over this many rows, a posterior is seldom near enough to normal.
_CROWDED = 4


def is_crowded(size: int, rows: int) -> bool:
    return size**2 > _CROWDED * rows


class Proposal(NamedTuple):
    """Draws are `centre` + `cov_root` · u, where u is mostly a standard normal.

    With the chances in `tails`, shaped (side, coordinate), one coordinate is instead far below or
    above its centre, and the others follow it as they do under the normal.
    """

    centre: np.ndarray
    cov_root: np.ndarray
    tails: np.ndarray
    t_share: float = _T_SHARE

    @classmethod
    def around(cls, centre: np.ndarray, cov_root: np.ndarray) -> Proposal:
        tails = np.full((2, len(centre)), _LEAST_TAIL_SHARE / (2 * len(centre)))
        return cls(centre, cov_root, tails)

    @property
    def normal_share(self) -> float:
        return 1 - self.t_share - self.tails.sum()

    @property
    def _lines(self) -> np.ndarray:
        """For each coordinate, the unit step in u that raises it by one sd."""
        return self.cov_root / np.linalg.norm(self.cov_root, axis=1, keepdims=True)

    def position(self, u: np.ndarray) -> np.ndarray:
        return self.centre + u @ self.cov_root.T

    def whitened(self, z: np.ndarray) -> np.ndarray:
        return (z - self.centre) @ inverse_of(self.cov_root).T

    def moved_to(self, z: np.ndarray, weights: np.ndarray) -> Proposal:
        """The same shape, with the mean and the overall spread of these weighted draws."""
        moved = self._replace(centre=np.average(z, 0, weights))
        spread = np.average(np.mean(moved.whitened(z) ** 2, 1), 0, weights)
        # A surprising row can leave all the weight on one draw.
        return moved._replace(cov_root=self.cov_root * np.sqrt(np.fmax(spread, 1 / _MAX_CHANGE)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent values of u."""
        size = len(self.centre)
        u = rng.normal(size=(count, size))
        part = rng.choice(
            2 * size + 2, count, p=[*self.tails.flat, self.t_share, self.normal_share]
        )
        is_t, is_tail = part == 2 * size, part < 2 * size
        u[is_t] *= np.sqrt(_T_DF / rng.chisquare(_T_DF, (is_t.sum(), 1)))
        side, coordinate = np.divmod(part[is_tail], size)
        lines, far = self._lines[coordinate], _TAIL_SCALE * abs(rng.standard_cauchy(len(side)))
        u[is_tail] += ((2 * side - 1) * far - np.sum(u[is_tail] * lines, 1))[:, None] * lines
        return u

    @np.errstate(divide="ignore")
    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The log density of u, plus the log of the standard normal's normaliser."""
        size, square, x = len(self.centre), np.sum(u**2, 1), u @ self._lines.T
        normaliser = gammaln((_T_DF + size) / 2) - gammaln(_T_DF / 2) - size / 2 * np.log(_T_DF / 2)
        of_t = normaliser - (_T_DF + size) / 2 * np.log1p(square / _T_DF)
        half_cauchy = np.sqrt(8 / np.pi) / (_TAIL_SCALE + x**2 / _TAIL_SCALE)
        shares = np.where(x < 0, *self.tails) * half_cauchy
        of_tails = np.logaddexp.reduce((x**2 - square[:, None]) / 2 + np.log(shares), axis=1)
        parts = [np.log(self.normal_share) - square / 2, np.log(self.t_share) + of_t, of_tails]
        return np.logaddexp.reduce(parts)

    @np.errstate(all="ignore")
    def matched(self, objective: Objective, rng: np.random.Generator) -> Proposal:
        """The normal over whose draws the energy's gradient is 0 and its curvature is its own.

        This is one Newton step towards it. It follows a skew, and sees across kinks.
        """
        size = len(self.centre)
        cloud = np.linalg.qr(rng.normal(size=(count := _FEWEST_PAIRS + 2 * size, size)))[0]
        cloud *= np.sqrt(count)
        gradients = either_side(objective, self.centre, cloud @ self.cov_root.T)
        ahead, behind = np.array(gradients) @ self.cov_root
        if not np.isfinite([ahead, behind]).all():
            return self
        curvature = symmetric(cloud.T @ (ahead - behind)) / (2 * count)
        root = on_spectrum(lambda v: np.clip(v, 1 / _MAX_CHANGE, _MAX_CHANGE) ** -0.5, curvature)
        centre = self.position(-root @ root @ np.mean(ahead + behind, 0) / 2)
        return self._replace(centre=centre, cov_root=self.cov_root @ root)

    @np.errstate(all="ignore")
    def with_tails(self, energies: Callable[[np.ndarray], np.ndarray]) -> Proposal | None:
        """The same proposal, visiting each tail as its mass requires, or None if that is too much.

        Random draws cannot see mass that they never propose. So each tail is followed outwards, and
        its mass is summed as though the density were exponential between the probes.
        """
        lines = np.vstack([-self._lines, self._lines])
        found = energies(self.position(np.vstack([0 * self.centre, _PROBES[0] * lines])))
        least, depths = found[0], found[1:] - found[0]
        masses, is_open = np.zeros(len(lines)), depths < _DEEP
        for near, far in pairwise(_PROBES):
            if not is_open.any():
                break
            inner, outer = depths[is_open], energies(self.position(far * lines[is_open])) - least
            outer = np.where(np.isnan(outer), np.inf, outer)
            masses[is_open] += (far - near) * np.exp(-inner) * exprel(inner - outer)
            depths[is_open] = outer
            is_open &= depths < _DEEP
        excess = masses.reshape(2, -1) / np.sqrt(2 * np.pi) - _HARMLESS * ndtr(-_PROBES[0])
        tails = self.tails + _TAIL_BOOST * np.maximum(excess, 0)
        return self._replace(tails=tails) if tails.sum() < _MOST_IN_TAILS else None
