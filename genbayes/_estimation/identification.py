"""Whether the data identify the parameters, or a hierarchy's prior does."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from genbayes._estimation.problem import Minimisation
from genbayes._estimation.refusals import WAY_OUT, refuse_one_unit
from genbayes._sampling.search.convergence import TINY
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import MAX_MODE_SIZE

MAX_CALIBRATED_PARAMETERS = 2_000
MAX_GRADIENTS = 200_000_000
# Columns that differ by a smaller share than this have only four digits above their rounding.
_COLLINEAR = 1e-12
# A rival mode is this many sds from the best, and within this many nats (1 in 150) of its mass.
RIVAL_SDS, _RIVAL_NATS = 5, 5
# A coordinate with a smaller part in the null space is there only by rounding.
_NULL_SHARE = 1e-6


class Identification(NamedTuple):
    """The posterior's modes, best first, and the coordinates that the rows leave open."""

    modes: list[Mode]
    is_unidentified: np.ndarray

    @property
    def has_rival_modes(self) -> bool:
        """Whether a mode that lies well away from the best one holds mass too."""
        best, *others = self.modes
        massive = [mode for mode in others if mode.log_mass > best.log_mass - _RIVAL_NATS]
        return best.cov_root is not None and any(best.distance(m.z) > RIVAL_SDS for m in massive)


def _balanced(u: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' gradients, scaled so that no row or column is lost, and the columns' scales."""
    u = u if np.isfinite(u).all() else np.nan_to_num(u, posinf=1, neginf=-1)
    u = u / np.where(counts > 0, np.maximum(abs(u).max(1), TINY), np.inf)[:, None]
    norms = np.sqrt(np.vecdot(u.T, u.T))
    norms = np.where(norms > 0, norms, 1)
    return u / norms, norms


def flat_directions(problem: Minimisation, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows along which no row's loss changes at `z`, and the scales of their entries.

    A row divided by the scales is a step in z.
    """
    u, scales = _balanced(problem.target.row_gradients(z), problem.design.counts)
    return _null_space(u), scales


def _null_space(u: np.ndarray) -> np.ndarray:
    _, singular, directions = np.linalg.svd(np.linalg.qr(u, mode="r"))
    return directions[np.sum(singular > _COLLINEAR) :]


def _unidentified(problem: Minimisation, z: np.ndarray) -> np.ndarray:
    """Flag the coordinates that the rows leave open. What a sketch of them identifies, all do."""
    u, counts = problem.target.row_gradients(z), problem.design.counts
    if (sketch := problem.target.sketch(counts)) is not None:
        rows = np.flatnonzero(sketch)
        if not len(_null_space(_balanced(u[rows], counts[rows])[0])):
            return np.zeros(len(z), bool)
    return np.linalg.norm(_null_space(_balanced(u, counts)[0]), axis=0) > _NULL_SHARE


def absorbs_clusters(problem: Minimisation, z: np.ndarray) -> bool:
    """Whether most clusters have an effect of their own, in whatever coding."""
    if problem.design.within is None:
        return False
    u, _ = _balanced(problem.target.row_gradients(z), problem.design.counts)
    span, members = orth(u, _COLLINEAR), problem.design.units[0]
    clusters = np.split(members.indices, members.indptr[1:-1])
    if 2 * span.shape[1] <= len(clusters):
        return False
    has_own = [np.linalg.norm(span[rows], 2) > 1 - _NULL_SHARE for rows in clusters]
    return bool(np.mean(has_own) > 0.5)


def identification_of(problem: Minimisation) -> Identification:
    target = problem.target
    if target.size > MAX_CALIBRATED_PARAMETERS or target.size * target.num_rows > MAX_GRADIENTS:
        raise ValueError(
            f"Calibration holds a gradient for each of {target.num_rows:,} rows and "
            f"{target.size:,} parameters, past the limits of "
            f"{MAX_CALIBRATED_PARAMETERS:,} parameters and {MAX_GRADIENTS:,} entries. {WAY_OUT}"
        )
    problem.require_separate_rows("calibration")
    if problem.design.num_units < 2:
        refuse_one_unit(problem)
    first = problem.starts.points[0]
    modes, unidentified = [Mode(first, np.inf, None)], [_unidentified(problem, first)]
    # A gradient can vanish by chance or by underflow at one point. If none has, no other point will
    # identify more, and a hierarchy is spared a long search down its funnel.
    if unidentified[0].any() and not (target.may_flatten or problem.starts.guesses):
        is_used = problem.design.counts > 0
        if np.all(np.linalg.norm(target.row_gradients(first)[is_used], axis=1) > _COLLINEAR):
            return Identification(modes, unidentified[0])
    if target.size <= MAX_MODE_SIZE:
        modes = problem.starts.find_modes(problem.at(1))
    for z in (modes[0].z, *problem.starts.guesses):
        if unidentified[-1].any():
            unidentified.append(_unidentified(problem, z))
    return Identification(modes, min(unidentified, key=np.sum))
