"""Whether the data identify the parameters, or a hierarchy's prior does."""

from dataclasses import dataclass

import numpy as np

from genbayes._rates.problem import Problem
from genbayes._rates.refusals import WAY_OUT, refuse_few_units
from genbayes._sampling.modes import Mode
from genbayes._sampling.sampler import MAX_MODE_SIZE

MAX_PARAMETERS = 2_000
MAX_GRADIENTS = 200_000_000
# Fewer rows than this cannot measure a coordinate's spread: in a hierarchy, and outside one.
_FEW_IN_HIERARCHY = 30
_FEW = 15
# Columns that differ by a smaller share than this have only four digits above their rounding.
_COLLINEAR = 1e-12


@dataclass(frozen=True)
class Structure:
    """The posterior's modes, best first, and what the rows alone say of each coordinate."""

    modes: list[Mode]
    is_entangled: np.ndarray
    touches: np.ndarray
    num_rows: int

    @property
    def is_regular(self) -> bool:
        """Whether the loss alone can be expected to have a minimum with a standard error."""
        return not self.is_entangled.any() and self.touches.min() >= min(_FEW, self.num_rows / 4)

    @property
    def is_well_measured(self) -> np.ndarray:
        return ~self.is_entangled & (self.touches >= min(_FEW_IN_HIERARCHY, self.num_rows / 4))

    @property
    def has_rival_modes(self) -> bool:
        best, *others = self.modes
        return best.scale is not None and any(
            mode.scale is not None
            and best.distance(mode.z) > 5
            and mode.log_mass > best.log_mass - 5
            for mode in others
        )


def _entangled(u: np.ndarray) -> np.ndarray:
    """The columns that lie in the span of the others."""
    norms = np.linalg.norm(u, axis=0)
    triangle = np.linalg.qr(u / np.where(norms > 0, norms, 1), mode="r")
    _, singular, directions = np.linalg.svd(triangle)
    null = directions[np.sum(singular > _COLLINEAR) :]
    return np.linalg.norm(null, axis=0) > 1e-6


def structure_of(problem: Problem) -> Structure:
    target, counts = problem.target, problem.design.counts
    if target.size > MAX_PARAMETERS or target.size * target.num_rows > MAX_GRADIENTS:
        raise ValueError(
            f"Calibration holds a gradient for each of {target.num_rows:,} rows and "
            f"{target.size:,} parameters, past the limits of {MAX_PARAMETERS:,} parameters and "
            f"{MAX_GRADIENTS:,} entries. {WAY_OUT}"
        )
    problem.require_separate_rows("calibration")
    if problem.design.num_units < 2:
        refuse_few_units(problem, target.size)
    modes = [Mode(problem.sampler.starts[0], np.inf, None)]
    if target.size <= MAX_MODE_SIZE:
        modes = problem.sampler.find_modes(problem.at(1))
    # A gradient can vanish by chance or by underflow at one point, but hardly at all of these.
    touches, entangled = [], []
    for z in (problem.sampler.starts[0], modes[0].z, *problem.sampler.guesses):
        u = np.nan_to_num(target.row_gradients(z), posinf=1, neginf=-1)[counts > 0]
        touches.append(counts[counts > 0] @ (u != 0))
        entangled.append(_entangled(u / np.maximum(abs(u).max(1, keepdims=True), 1e-300)))
        if not entangled[-1].any() and touches[-1].min() >= _FEW_IN_HIERARCHY:
            break
    num_rows = problem.design.num_rows
    return Structure(modes, min(entangled, key=np.sum), np.max(touches, axis=0), num_rows)
