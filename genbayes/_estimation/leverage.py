"""Each row's gradient and Hessian round one point, for a smooth or a kinked loss."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from genbayes._estimation.hessians import Hessians
from genbayes._estimation.minimum import fine_step
from genbayes._estimation.problem import Minimisation
from genbayes._model.weighting.adjustments import NaturalScale
from genbayes._sampling.search.whitening import inverse_of, symmetric

# Kinks are averaged over this many steps. Those of the first length, in standard errors, spread
# the leverage beyond the few rows that happen to lie nearest the fit. Away from the minimum the
# steps must give H too, which they would blur, so they have the second length.
_KINK_STEPS, _LONG_STEP, _SHORT_STEP = 32, 4.0, 1.5
# A change in a row's gradient has a new direction if it leaves the known ones by this share.
_NEW_DIRECTION = 1e-6
# Among this many rows or more, those of a unit with less leverage than this are not probed.
_FEWEST_TO_SKIP, _SLIGHT_LEVERAGE = 2000, 0.002


@dataclass(frozen=True)
class Frame:
    """The loss at the rate `eta`, round `z`, in the coordinates of the columns of `basis`.

    A frame that `is_at_minimum` is whitened, so that the total Hessian is the identity. A step of
    `width` is about one standard error; or, if the frame `is_coarse`, half of the longer way from
    tied rows to the next value. With a `scale`, the loss is differentiated on that.
    `known` holds the rows' `gradients`, if they have been computed already.
    """

    problem: Minimisation
    eta: float
    z: np.ndarray
    basis: np.ndarray
    is_smooth: bool
    is_at_minimum: bool
    width: float = 1.0
    is_coarse: bool = False
    scale: NaturalScale | None = None
    known: np.ndarray | None = None

    def gradients_at(
        self, step: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step as it counts on the frame's scale, and the gradients of `rows` after it."""
        z, basis = self.z + self.basis @ step, self.eta * self.basis
        if self.scale is not None:
            offset, slopes = self.scale(z)
            step, basis = inverse_of(self.basis) @ offset, basis / slopes[:, None]
        u = self.problem.target.row_gradients(z)[rows] @ basis
        u[~np.isfinite(u)] = 0
        u[self.problem.design.counts[rows] == 0] = 0
        return step, u

    @cached_property
    def gradients(self) -> np.ndarray:
        if self.known is not None:
            return self.known
        return self.gradients_at(np.zeros(self.basis.shape[1]))[1]


def _traces(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The sum of the diagonal of each row's Hessian, and of its absolute values."""
    target = frame.problem.target
    traces = np.zeros((2, target.num_rows))
    for ahead, behind in target.changes(frame.z, frame.width * frame.basis.T):
        bend = np.nan_to_num(ahead + behind, copy=False) * (frame.eta / frame.width**2)
        traces[0] += bend
        traces[1] += abs(bend)
    return traces[0], traces[1]


def _probed(frame: Frame, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of these rows' Hessians, from changes in their gradients.

    A row's loss usually reads only a few functions of the parameters, so a few random steps find
    all the directions in which its gradient can change. They go on until one finds nothing new.
    """
    size, rng = frame.basis.shape[1], np.random.default_rng(0)
    length = (_LONG_STEP if frame.is_at_minimum else _SHORT_STEP) * frame.width
    length = fine_step(frame.z, frame.basis) if frame.is_smooth else length
    axes, (ranks, largest) = np.zeros((len(rows), 1, size)), np.zeros((2, len(rows)))
    steps: list[np.ndarray] = []
    changes, is_new = [], np.ones(1, bool)
    while is_new.any() or len(steps) < (2 if frame.is_smooth else _KINK_STEPS):
        step = length * rng.normal(size=(size,))
        (ahead, after), (behind, before) = (frame.gradients_at(s, rows) for s in (step, -step))
        rest = change = after - before
        for _ in range(2):  # A second pass removes the rounding errors of the first.
            rest = rest - np.einsum("nk,nkd->nd", np.einsum("nkd,nd->nk", axes, rest), axes)
        norms = np.linalg.norm(rest, axis=1)
        largest = np.maximum(largest, norms)
        is_new = (norms > _NEW_DIRECTION * largest) & (ranks < size)
        if ranks[is_new].max(initial=0) == axes.shape[1]:
            axes = np.pad(axes, [(0, 0), (0, 1), (0, 0)])
        axes[is_new, ranks[is_new].astype(int)] = rest[is_new] / norms[is_new, None]
        # On a kinked loss there is always one more row that a step has crossed for the first time.
        ranks, is_new = ranks + is_new, is_new & (ranks + 1 >= len(steps))
        steps.append(ahead - behind)
        changes.append(np.einsum("nkd,nd->nk", axes, change))
    rank = axes.shape[1]
    y = np.stack([np.pad(change, [(0, 0), (0, rank - change.shape[1])]) for change in changes], 1)
    x = (axes.reshape(-1, size) @ np.transpose(steps)).reshape(len(rows), rank, len(steps))
    unused = np.eye(rank) * (np.arange(rank) >= ranks[:, None])[:, None]
    values, rotation = np.linalg.eigh(symmetric(np.linalg.solve(x @ x.mT + unused, x @ y)))
    return values, rotation.mT @ axes


@np.errstate(all="ignore")
def row_hessians(frame: Frame) -> Hessians:
    """The Hessian of one copy of each row. For a kinked loss it is an average round the point.

    At the minimum, a row of slight leverage is taken to curve only along its own gradient, which is
    exact for a linear predictor.
    """
    counts, u = frame.problem.design.counts, frame.gradients
    is_probed, traces = counts > 0, np.zeros(len(counts))
    if frame.is_at_minimum and len(counts) >= _FEWEST_TO_SKIP:
        (traces, leverage), (members, _) = _traces(frame), frame.problem.design.units
        is_probed &= (members @ leverage > _SLIGHT_LEVERAGE) @ members > 0
    lengths = np.sqrt(np.vecdot(u, u))
    rest = np.flatnonzero((counts > 0) & ~is_probed & (traces != 0) & (lengths > 0))
    parts = [(rest, traces[rest], u[rest] / lengths[rest, None])]
    if len(rows := np.flatnonzero(is_probed)):
        values, vectors = _probed(frame, rows)
        kept = abs(values) > _NEW_DIRECTION * abs(values).max(1, keepdims=True)
        parts.append((np.repeat(rows, kept.sum(1)), values[kept], vectors[kept]))
    owners, values, vectors = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(owners, kind="stable")
    return Hessians(owners[order], values[order], vectors[order], counts)
