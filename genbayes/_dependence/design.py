"""The questions that every kind of dependence answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from genbayes._model.target import Target

# A pass keeps a sparse row for each step, so with huge counts it would fill the memory.
MAX_STEPS = 10_000_000
# J's diagonal is found in blocks of this many columns, which are still quick as matrices.
_BLOCK = 32


class Folds(NamedTuple):
    """Leave-one-out folds by rows: what each drops, what it scores, and how often it occurs."""

    dropped: sparse.csr_array
    scored: sparse.csr_array
    repeats: np.ndarray


def membership(groups: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix, groups by rows, that takes the weighted sum of each group."""
    kept = np.flatnonzero(weights)
    return sparse.csr_array((weights[kept], (groups[kept], kept)), shape=(count, len(groups)))


def outer_sum(u: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Σ repeatsᵢ uᵢuᵢᵀ, which is the variance of the sum of independent rows with mean 0."""
    return (u.T * repeats) @ u


def _multinomial(rng: np.random.Generator, count: int, copies: np.ndarray) -> np.ndarray:
    """How often each unit occurs in each of `count` bootstrap resamples of all their copies."""
    total = int(copies.sum())
    return rng.multinomial(total, copies / total, size=count)


def random_halves(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """`count` rows of `size` weights, of which a random half are 2 and the others 0."""
    return 2.0 * (rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1) % 2)


class Rows(NamedTuple):
    """What the model and `counts=` say of the rows, whatever their dependence.

    Each stands for `counts` copies, and a masked one for none.
    """

    counts: np.ndarray
    has_counts: bool
    is_in_scan: bool
    entries_per_row: float


@dataclass(frozen=True, eq=False)
class Design(ABC):
    """The rows of one target under one kind of dependence.

    A kind names its independent units. The defaults suit units that are single rows.
    """

    rows: Rows

    unit = "rows"
    # Whether each row is one independent observation, as other libraries assume.
    is_plain = False
    # Whether replicates of the data must be simulated, because they cannot be resampled.
    is_simulated = False
    # Whether the rows can be cut into parts that are nearly independent.
    has_halves = True

    @abstractmethod
    def __str__(self) -> str:
        """How many rows there are and how they relate, for the first line of a printed fit."""

    @property
    def counts(self) -> np.ndarray:
        return self.rows.counts

    @property
    def keeps_order(self) -> bool:
        return self.rows.is_in_scan

    @property
    def num_rows(self) -> int:
        return int(self.counts.sum())

    @property
    def num_units(self) -> int:
        """How many independent pieces the data have."""
        return self.num_rows

    @property
    def units(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The matrix, units by rows, that sums one copy of each unit, and how often each occurs."""
        return sparse.diags_array(1.0 * (self.counts > 0), format="csr"), self.counts

    @property
    def within(self) -> Design | None:
        """A finer design, which measures whatever one unit alone informs."""
        return None

    def contributions(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum of `u` over each independent piece, and how often that piece occurs."""
        return u, self.counts

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        """J, the covariance of the sum of the rows of `u`. `simulate` draws such sums."""
        return outer_sum(*self.contributions(u))

    def variances(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        """The diagonal of `variability`, at a cost linear in the number of columns."""

        def block(columns: slice) -> np.ndarray:
            return np.diag(self.variability(u[:, columns], lambda: simulate()[:, columns]))

        starts = range(0, u.shape[1], _BLOCK)
        return np.concatenate([block(slice(start, start + _BLOCK)) for start in starts])

    def spread_of_steps(self, steps: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The estimate's covariance, from its step without each unit, and the rows' gradients."""
        return self.variability(steps, lambda: u[:0])

    @property
    def stretches(self) -> sparse.csr_array | None:
        """Where neighbouring units are dependent, the matrix that sums runs which count as one."""
        return None

    @property
    def caution(self) -> float:
        """How far to distrust the loss's skew. `Sandwich` divides it by the root of this."""
        return 1.0

    def max_df(self, size: int) -> float:
        """The most degrees of freedom that `variability` has, for this many columns."""
        return np.inf

    def allows(self, coupled: np.ndarray) -> bool:
        """Whether the flagged rows may read each other: whether they lie within one unit."""
        return bool(np.count_nonzero(coupled) < 2)

    def stata(self, size: int) -> tuple[float, float]:
        """Stata's factor for the shrinking of J by fitting `size` parameters, and its df."""
        units, entries = self.num_units, self.num_rows * self.rows.entries_per_row
        factor = units / max(units - 1, 1) * max(entries - 1, 1) / max(entries - size, 1)
        return factor, min(max(min(units - 1, entries - size), 1), self.max_df(size))

    @property
    def num_parts(self) -> int:
        """How many parts `halves` chooses among."""
        return self.num_units

    def halves(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Row weights for `count` random halves of the units, each of which then counts twice."""
        if self.rows.has_counts:
            return 2.0 * rng.binomial(self.counts.astype(int), 0.5, (count, len(self.counts)))
        return self.counts * random_halves(rng, count, len(self.counts))

    def parts(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        """Which of `count` random parts each row falls in, if the units can be dealt out so."""
        return None

    def doubts(self, u: np.ndarray) -> tuple[str, ...]:
        """Notices, if rows with these gradients are too dependent for J to be measured."""
        return ()

    def overcount(self, u: np.ndarray) -> np.ndarray | float:
        """The variance of each column's sum over `halves`, over the variance that it has."""
        return 1.0

    def resample(self, rng: np.random.Generator, count: int, u: np.ndarray) -> np.ndarray:
        """Row weights for `count` bootstrap replicates. `u` holds the rows' gradients."""
        return _multinomial(rng, count, self.counts)

    def steps(self, rng: np.random.Generator | None) -> sparse.csr_array:
        """The rows that arrive at each step of a pass through the data, shuffled by `rng`."""
        if self.num_rows > MAX_STEPS:
            raise ValueError(
                f"A pass through the data would take {self.num_rows:,} steps, past the limit of "
                f"{MAX_STEPS:,}. Choose eta on a subsample, or use gb.InformationMatching()."
            )
        rows = np.repeat(np.arange(len(self.counts)), self.counts.astype(int))
        return sparse.eye_array(len(self.counts), format="csr")[rows[self._order(len(rows), rng)]]

    def _order(self, count: int, rng: np.random.Generator | None) -> np.ndarray:
        return np.arange(count) if rng is None or self.keeps_order else rng.permutation(count)

    def folds(self, gradients: Callable[[], np.ndarray]) -> Folds:
        """The folds of leave-one-out. `gradients` gives the rows' gradients, if they are needed."""
        rows = len(self.counts)
        one_copy = membership(np.arange(rows), 1.0 * (self.counts > 0), rows)
        return Folds(one_copy, one_copy, self.counts)

    def standard_error(self, by_fold: np.ndarray) -> float:
        """The standard error of the sum of `by_fold`, which has one value for each fold."""
        centred = (by_fold - self.counts @ by_fold / self.num_rows) * (self.counts > 0)
        return float(np.sqrt(self.variability(centred[:, None], lambda: np.zeros((2, 1)))[0, 0]))


@dataclass(frozen=True, eq=False)
class GroupedDesign(Design):
    """A design whose independent units are groups of rows, which `members` sums."""

    members: sparse.csr_array

    @property
    def num_units(self) -> int:
        return self.members.shape[0]

    @property
    def units(self) -> tuple[sparse.csr_array, np.ndarray]:
        return self.members, np.ones(self.num_units)

    def contributions(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.members @ u, np.ones(self.num_units)

    def spread_of_steps(self, steps: np.ndarray, u: np.ndarray) -> np.ndarray:
        return steps.T @ steps

    def halves(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return random_halves(rng, count, self.num_units) @ self.members

    def _resample_units(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """How often each unit occurs in each of `count` bootstrap replicates."""
        return _multinomial(rng, count, np.ones(self.num_units))


class Dependence(ABC):
    """A user's account of how the rows relate. The protocol is private."""

    _takes_counts = True

    @abstractmethod
    def _design(self, target: Target, rows: Rows) -> Design: ...
