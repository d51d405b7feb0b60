"""Whether the data identify the parameters, or a hierarchy's prior does."""

from typing import NamedTuple

import numpy as np

from genbayes._estimation.problem import Minimisation
from genbayes._estimation.refusals import WAY_OUT, refuse_few_units
from genbayes._sampling.search.convergence import TINY
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import MAX_MODE_SIZE

MAX_CALIBRATED_PARAMETERS = 2_000
MAX_GRADIENTS = 200_000_000
# Fewer rows than this cannot measure a coordinate's spread: in a hierarchy, and outside one.
_FEW_IN_HIERARCHY = 30
_FEW = 15
# Columns that differ by a smaller share than this have only four digits above their rounding.
_COLLINEAR = 1e-12
# A rival mode is this many sds from the best, and within this many nats (1 in 150) of its mass.
_RIVAL_SDS, _RIVAL_NATS = 5, 5
# A coordinate with a smaller part in the null space is there only by rounding.
_NULL_SHARE = 1e-6


class Identification(NamedTuple):
    """The posterior's modes, best first, and what the rows alone say of each coordinate."""

    modes: list[Mode]
    is_unidentified: np.ndarray
    rows_informing: np.ndarray
    num_rows: int

    @property
    def is_regular(self) -> bool:
        """Whether the loss alone can be expected to have a minimum with a standard error."""
        enough = min(_FEW, self.num_rows / 4)
        return not self.is_unidentified.any() and self.rows_informing.min() >= enough

    @property
    def is_well_measured(self) -> np.ndarray:
        """Whether the rows alone identify each coordinate, and enough of them inform it."""
        enough = min(_FEW_IN_HIERARCHY, self.num_rows / 4)
        return ~self.is_unidentified & (self.rows_informing >= enough)

    @property
    def has_rival_modes(self) -> bool:
        """Whether a mode that lies well away from the best one holds mass too."""
        best, *others = self.modes
        massive = [mode for mode in others if mode.log_mass > best.log_mass - _RIVAL_NATS]
        return best.cov_root is not None and any(best.distance(m.z) > _RIVAL_SDS for m in massive)


def _unidentified(u: np.ndarray) -> np.ndarray:
    """The columns that lie in the span of the others."""
    norms = np.linalg.norm(u, axis=0)
    triangle = np.linalg.qr(u / np.where(norms > 0, norms, 1), mode="r")
    _, singular, directions = np.linalg.svd(triangle)
    null = directions[np.sum(singular > _COLLINEAR) :]
    return np.linalg.norm(null, axis=0) > _NULL_SHARE


def identification_of(problem: Minimisation) -> Identification:
    target, counts = problem.target, problem.design.counts
    if target.size > MAX_CALIBRATED_PARAMETERS or target.size * target.num_rows > MAX_GRADIENTS:
        raise ValueError(
            f"Calibration holds a gradient for each of {target.num_rows:,} rows and "
            f"{target.size:,} parameters, past the limits of "
            f"{MAX_CALIBRATED_PARAMETERS:,} parameters and {MAX_GRADIENTS:,} entries. {WAY_OUT}"
        )
    problem.require_separate_rows("calibration")
    if problem.design.num_units < 2:
        refuse_few_units(problem, target.size)
    modes = [Mode(problem.starts.points[0], np.inf, None)]
    if target.size <= MAX_MODE_SIZE:
        modes = problem.starts.find_modes(problem.at(1))
    # A gradient can vanish by chance or by underflow at one point, but hardly at all of these.
    rows_informing, unidentified = [], []
    for z in (problem.starts.points[0], modes[0].z, *problem.starts.guesses):
        u = np.nan_to_num(target.row_gradients(z), posinf=1, neginf=-1)[counts > 0]
        rows_informing.append(counts[counts > 0] @ (u != 0))
        unidentified.append(_unidentified(u / np.maximum(abs(u).max(1, keepdims=True), TINY)))
        if not unidentified[-1].any() and rows_informing[-1].min() >= _FEW_IN_HIERARCHY:
            break
    fewest, most = min(unidentified, key=np.sum), np.max(rows_informing, axis=0)
    return Identification(modes, fewest, most, problem.design.num_rows)
