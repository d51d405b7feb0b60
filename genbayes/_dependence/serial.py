"""Rows that form a time series."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from scipy import fft, sparse

from genbayes._dependence.design import Dependence, Design, Folds, Rows, membership, random_halves
from genbayes._model.target import Target

# Among columns of length 1, a singular value below this is rounding error.
_RANK_TOLERANCE = 1e-10
# The usual cap in prewhitening, which keeps 1 / (1 − ρ) from exploding near a unit root.
_MAX_AUTOCORRELATION = 0.97
# A fold drops the neighbours that are more correlated than this, up to a quarter of the series on
# each side, so that half of it is always left.
_WEAK_CORRELATION = 0.1
# Each end is one of this many parts, so that it lies well clear of the rows in the middle half.
_PARTS_OF_SERIES = 8
# The width check cuts a series into at least this many blocks.
_FEWEST_BLOCKS = 16
# A series that is worth fewer independent rows than this hides how persistent it is.
_FEWEST_EFFECTIVE = 10


@dataclass(frozen=True)
class Serial(Dependence):
    """Rows are in time order, and near ones are dependent.

    J is the long-run covariance of the gradients. The bootstrap resamples blocks, Safe-Bayes keeps
    the order, and `loo` drops each row's correlated neighbours along with it.

    Parameters
    ----------
    lags
        The number of lags in Newey–West's Bartlett window. With None, first-order autocorrelation
        is removed and restored exactly, and the 0.4 n^⅔ slowest cosines measure the rest (Lazarus,
        Lewis, Stock and Watson 2018).
    """

    lags: int | None = None

    _takes_counts = False

    def __post_init__(self) -> None:
        if self.lags is not None and not (isinstance(self.lags, Integral) and self.lags >= 0):
            raise ValueError(f"lags must be None or a whole number, 0 or more, not {self.lags!r}.")

    def _design(self, target: Target, rows: Rows) -> Design:
        if self.lags is not None and self.lags >= target.num_rows:
            raise ValueError(
                f"lags is {self.lags}, but must be less than the {target.num_rows} rows."
            )
        return SerialDesign(rows, self.lags)


def _newey_west(u: np.ndarray, lags: int) -> np.ndarray:
    total = u.T @ u
    for lag in range(1, lags + 1):
        cross = u[lag:].T @ u[:-lag]
        total += (1 - lag / (lags + 1)) * (cross + cross.T)
    return total


def _autoregressions(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uncorrelated series, their first autocorrelations, and the loadings that give back `u`."""
    norms = np.linalg.norm(u, axis=0)
    left, singular, _ = np.linalg.svd(u / np.where(norms > 0, norms, 1), full_matrices=False)
    white = left[:, singular > _RANK_TOLERANCE]
    cross = white[1:].T @ white[:-1]
    rho, rotation = np.linalg.eigh((cross + cross.T) / 2)
    # Independent rows alone would spread the eigenvalues this far from 0.
    noise = np.sqrt(2 * white.shape[1] / len(u)) + 1 / np.sqrt(len(u))
    unbiased = np.clip(rho + (1 + 3 * rho) / len(u), -_MAX_AUTOCORRELATION, _MAX_AUTOCORRELATION)
    series = white @ rotation
    return series, np.where(abs(rho) > noise, unbiased, 0), series.T @ u


@dataclass(frozen=True, eq=False)
class SerialDesign(Design):
    lags: int | None

    keeps_order = True

    def __str__(self) -> str:
        return f"{self.num_rows:,} rows, taken to be a time series"

    @property
    def _window(self) -> int:
        """The number of lags: the user's, or else Newey and West's rule of thumb."""
        return int(4 * (self.num_rows / 100) ** (2 / 9)) if self.lags is None else self.lags

    def _persistence(self, u: np.ndarray) -> float:
        """The largest first autocorrelation, in size, of any combination of the columns."""
        return np.max(abs(_autoregressions(u * self.counts[:, None])[1]), initial=0)

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        u = u * self.counts[:, None]
        if self.lags is not None:
            return _newey_west(u, self.lags)
        series, rho, loadings = _autoregressions(u)
        innovations = np.vstack([series[0] * np.sqrt(1 - rho**2), series[1:] - rho * series[:-1]])
        count = int(self.max_df(u.shape[1]))
        cosines = fft.dct(innovations / (1 - rho), axis=0, norm="ortho")[1 : count + 1] @ loadings
        return cosines.T @ cosines * len(u) / max(count, 1)

    def max_df(self, size: int) -> float:
        if self.lags is not None:
            return 1.5 * self.num_rows / (self.lags + 1) if self.lags else np.inf
        return min(max(np.ceil(0.4 * self.num_rows ** (2 / 3)), size), self.num_rows - 1)

    @property
    def stretches(self) -> sparse.csr_array | None:
        """Two for each cosine, so that only what is confined to a short time loses freedom."""
        if self.lags is not None:
            return None
        rows, count = len(self.counts), 2 * int(self.max_df(1))
        return membership(np.arange(rows) * count // rows, np.ones(rows), count)

    @property
    def num_parts(self) -> int:
        """Blocks are twice as long as J takes dependence to reach, so that they can test that."""
        return int(np.clip(self.max_df(1) / 2, _FEWEST_BLOCKS, None).clip(max=self.num_rows))

    def halves(self, rng: np.random.Generator, count: int) -> np.ndarray:
        rows, parts = len(self.counts), self.num_parts
        blocks = (np.arange(rows) + rng.integers(rows, size=(count, 1))) % rows * parts // rows
        return self.counts * np.take_along_axis(random_halves(rng, count, parts), blocks, 1)

    def doubts(self, u: np.ndarray) -> tuple[str, ...]:
        rho = np.max(_autoregressions(u * self.counts[:, None])[1], initial=0)
        worth = self.num_rows * (1 - rho) / (1 + rho)
        if not (rho and worth < _FEWEST_EFFECTIVE):
            return ()
        return (
            f"The series is so persistent (autocorrelation {rho:.2f}) that it is worth about "
            f"{worth:.0f} independent rows, which are too few to measure that, so intervals may be "
            "far too narrow. Model the persistence: add the previous response and covariates as "
            "covariates, or fit the differences between successive rows.",
        )

    def allows(self, coupled: np.ndarray) -> bool:
        """A row may be read on one side of it, or nearby, but not at both ends of the series."""
        end = -(-len(coupled) // _PARTS_OF_SERIES)
        return not (coupled[:end].any() and coupled[-end:].any())

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        rows, length = len(self.counts), self._window + 1
        if self.lags is None:
            # The block length of least mean squared error for a first-order autoregression.
            rho = self._persistence(u)
            length = max(length, int(np.ceil((6 * rows * rho**2 / (1 - rho**2) ** 2) ** (1 / 3))))
        starts = rng.integers(rows, size=(count, -(-rows // length), 1))
        picked = ((starts + np.arange(length)) % rows).reshape(count, -1)[:, :rows]
        return np.array([np.bincount(one, minlength=rows) for one in picked]) * self.counts

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        rows, reach = len(self.counts), self.lags
        if reach is None:
            rho = self._persistence(gradients())
            reach = min(int(np.log(_WEAK_CORRELATION) / np.log(rho)), rows // 4) if rho else 0
        offsets = range(-reach, reach + 1)
        band = sparse.diags_array([1.0] * len(offsets), offsets=offsets, shape=(rows, rows))
        alone = super().folds(gradients)
        return alone._replace(dropped=alone.dropped @ band @ alone.dropped)
