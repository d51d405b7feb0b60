"""The bias and the degrees of freedom of a jackknife variance (Bell and McCaffrey 2002).

They are those that it would have if each unit's gradient varied in proportion to its Hessian. The
Hessians here are positive, and sum to the identity.
"""

import numpy as np
from scipy import sparse

from genbayes._estimation.hessians import Hessians

# The most multiplications to spend on a refinement, which take about a tenth of a second.
_BUDGET = 2e9
# However large the model, the overlaps between this many of the weightiest units are counted.
_FEWEST_OVERLAPS = 50
# Overlaps that would change the df by less than this share are left out.
_NEGLIGIBLE = 1e-3
_MAX_ENTRIES = 20_000_000
_MAX_ROTATIONS = 30
# Enough to break a tie between directions, and too little to reorder any others.
_TIE_BREAK = 1e-3


def _overlaps(units: Hessians, loadings: np.ndarray, lengths: np.ndarray, most: int) -> float:
    """Σ (b_g · b_h)² over distinct units, where b_g sums `loadings` times unit g's vectors."""
    kept = np.arange(len(lengths))
    if len(kept) > most:
        kept = np.argpartition(-lengths * units.repeats, most)[:most]
    b = np.sqrt(units.repeats[kept, None]) * (units.by_owner(loadings)[kept] @ units.vectors)
    products = b.T @ b if len(b) > b.shape[1] else b @ b.T
    return np.sum(products**2) - units.repeats[kept] @ lengths[kept] ** 2


def bias_and_df(
    units: Hessians, power: float, c: np.ndarray, stretches: sparse.csr_array | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each unit column of `c`, the variance's expectation over the truth, and its df.

    `power` is 1 for the jackknife, and ½ for the unbiased estimate. If neighbouring units are
    dependent, the df are also limited by the number of `stretches` that inform the direction.
    """
    leverage, (size, count) = units.values, c.shape
    stretch = leverage * (1 - leverage) ** -power
    diagonal_of = units.by_owner(leverage * (1 - leverage) ** (1 - 2 * power))
    lengths_of = units.by_owner(stretch**2)
    most = int(max(_BUDGET / (count * (size + _FEWEST_OVERLAPS) ** 2), _FEWEST_OVERLAPS))
    found = []
    for columns in np.array_split(c, min(count, 1 + count * len(leverage) // _MAX_ENTRIES), 1):
        x = units.vectors @ columns
        squares = x**2
        diagonal = diagonal_of @ squares
        bias, noise = units.repeats @ diagonal, units.repeats @ np.square(diagonal, out=diagonal)
        # The overlaps come to at most the square of the total length.
        for j in np.flatnonzero((units.repeats @ lengths_of @ squares) ** 2 > _NEGLIGIBLE * noise):
            noise[j] += _overlaps(units, stretch * x[:, j], lengths_of @ squares[:, j], most)
        df = bias**2 / noise
        if stretches is not None:
            shares = stretches @ (units.by_owner(leverage) @ squares)
            df = np.minimum(df, np.maximum(1 / np.sum(shares**2, axis=0) - 1, 1))
        found.append((bias, df))
    bias, df = np.hstack(found)
    return bias, df


def most_uneven_axes(units: Hessians, sizes: np.ndarray) -> np.ndarray:
    """Orthonormal directions that part what few units inform from what many do, in any coding.

    They start as the eigenvectors of Σ H_g², with ties broken by the `sizes` of the units' steps.
    A quartimax rotation then gathers each direction's curvature into as few units as it can.
    """
    marks = 1 + _TIE_BREAK * sizes / (sizes + units.repeats @ sizes / units.repeats.sum())
    axes = np.linalg.eigh(units.total(units.values**2 * np.nan_to_num(marks[units.owners])))[1]
    summed, weights = units.by_owner(units.values), units.values * units.repeats[units.owners]
    cost = 4 * units.vectors.size * (len(axes) + _FEWEST_OVERLAPS)
    for _ in range(min(_MAX_ROTATIONS, int(_BUDGET / cost)) if len(axes) > 1 else 0):
        x = units.vectors @ axes
        left, _, right = np.linalg.svd(
            units.vectors.T @ (weights[:, None] * x * (summed @ x**2)[units.owners])
        )
        axes = left @ right
    return axes
