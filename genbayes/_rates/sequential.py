"""The cost of predicting each row from the rows before it, without a refit for every row.

A sampler follows the posterior through the data. Its draws are carried forward by importance
weights until their effective size halves; only then does it move.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from genbayes._estimation.informing import check_refits, has_private_latents
from genbayes._estimation.problem import Problem
from genbayes._model.inversion import unconstrainer
from genbayes._model.weighting.objective import Weighting
from genbayes._rates.costs import Costs
from genbayes._sampling.engine import Follower, Run
from genbayes._sampling.search.starts import MAX_MODE_SIZE
from genbayes._scoring.importance import effective_size, relative_weights

# The jackknife leaves out this many batches in turn, which is enough to measure an error.
_BATCHES = 16
# A segment gets this many draws for each nat by which one draw's tempered loss varied in the last.
_DRAWS_PER_NAT = 160
# The most draws that a segment gets for that reason, for its autocorrelation, and in all.
_MOST_FOR_NOISE, _MOST_FOR_BATCHES, _MAX_DRAWS = 1024, 2048, 65_536
# The most steps whose losses are held at once, and the most whose arrays fit in the cache.
_HELD, _CACHED = 4096, 128
# Losses are found for this multiple of the steps of a recent segment, and at least for so many.
_LOOKAHEAD, _FEWEST_AHEAD = 2, 32
# The in-model loss is evaluated at this many knots, or at as many as cost this many rows.
_FEWEST_KNOTS = 8
_KNOT_ROWS = 20_000
# A mean rests on a few draws if fewer than this, in effect, make up its spread. Of 256 draws, a
# normal loss has about 160, a squared error 100, and a lognormal one with a log sd of 3 about 10.
_FEW_DRAWS = 16
# With fewer draws than this for each control variate, fitting them adds more noise than it removes.
# The ridge only keeps the fit defined when a control never varies.
_DRAWS_PER_CONTROL, _RIDGE = 12, 1e-9
# A predictive density needs this many effective draws, for an error of about a tenth of a nat.
_PREDICTIVE_DRAWS = 100
# This many draws are compared with the landmarks.
_COMPARED_DRAWS = 100
# More draws are made only if they are wanted by this factor, since each call has a fixed cost.
_WORTH_DRAWING = 1.2


class Pass(NamedTuple):
    """One pass through the data: the rate, the order of the rows and a seed."""

    eta: float
    steps: sparse.csr_array
    seed: int


class _Block(NamedTuple):
    """Some steps, with each draw's loss on each, and its weight before each and `after` all."""

    steps: sparse.csr_array
    weights: np.ndarray
    terms: np.ndarray
    after: np.ndarray


def _jackknife_weights(count: int) -> np.ndarray:
    """Weights on the draws: a row for all of them, and then a row for all but each batch."""
    batch = np.arange(count) * _BATCHES // count
    return 1.0 * (batch != np.arange(-1, _BATCHES)[:, None])


def _controlled(kept: np.ndarray, run: Run) -> np.ndarray:
    """The jackknife's weights, with control variates.

    The run's controls have mean 0, so weights that give them mean 0 in the sample too remove most
    of the noise in a posterior mean.
    """
    count, size = run.z.shape
    if run.controls is None or count < _DRAWS_PER_CONTROL * size:
        return kept
    controls = np.column_stack([np.ones(count), run.controls])
    moments = (kept[:, None] * controls.T) @ controls
    inverse = np.linalg.inv(moments + _RIDGE * np.eye(size + 1))
    return kept * (inverse[:, 0] @ controls.T)


def _means(
    plain: np.ndarray, controlled: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean under each row of jackknife weights, and whether it rests on a few draws.

    Those that do get the plain weights. A controlled one can be negative, and on the one draw with
    a vast loss it would turn the worst prediction into the best.
    """
    weighted = np.where(weights > 0, weights * values, 0)
    means = controlled @ weighted / (controlled @ weights)
    spread = abs(weighted - weights * (weighted.sum(0) / weights.sum(0)))
    few = ~(effective_size(spread) >= _FEW_DRAWS)
    means[:, few] = plain @ weighted[:, few] / (plain @ weights[:, few])
    return means, few


@dataclass(frozen=True)
class Scorer:
    """How to score a pass.

    `variant` is "randomized", "in-model" or "predictive". An error below `nat` is negligible.
    `landmarks` are places where the mass may come to lie, if the posterior can have several modes.
    """

    problem: Problem
    variant: str
    start: int
    landmarks: tuple[np.ndarray, ...]
    nat: float = 1.0
    min_draws: int = 256

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached functions do not pickle, so another process makes its own.
        return Scorer, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _unconstrain(self) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        return unconstrainer(self.problem.target)

    def _losses(self, points: np.ndarray, steps: sparse.csr_array) -> np.ndarray:
        """The loss of each step, with shape (points, steps)."""
        losses = np.concatenate(list(self.problem.target.sums(steps, points)))
        return np.where(np.isnan(losses), np.inf, losses)

    def _losses_at_means(
        self, z: np.ndarray, base: np.ndarray, block: _Block, means: np.ndarray, few: np.ndarray
    ) -> np.ndarray:
        """Each step's loss at the mean of the constrained parameters.

        Evaluating one mean costs a pass over all rows, so on large data it is done at a few knots.
        Between them the loss is taken to drift as its posterior mean does, which is in `means`,
        unless that rests on a `few` draws.
        """
        steps, weights, losses, _ = block
        target, index = self.problem.target, np.arange(weights.shape[1])
        count = min(len(index), max(_FEWEST_KNOTS, _KNOT_ROWS // target.num_rows))
        knots = np.linspace(0, index[-1], count).round().astype(int)
        joint = (base[:, None] * weights[:, knots].T).reshape(-1, len(z))
        joint /= joint.sum(1, keepdims=True)
        values = target.constrain(z, deterministic=False)
        centres = {name: np.tensordot(joint, value, 1) for name, value in values.items()}
        shape = len(base), count, len(index)
        at_knots = self._losses(self._unconstrain(centres), steps).reshape(shape)
        drift = means[:, None] - (joint @ np.where(weights > 0, losses, 0)).reshape(shape)
        shares = np.array([np.interp(index, knots, hat) for hat in np.eye(count)])
        return np.where(shares > 0, shares * (at_knots + np.where(few, 0, drift)), 0).sum(1)

    def _estimates(
        self, z: np.ndarray, plain: np.ndarray, controlled: np.ndarray, block: _Block
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each step's cost under each row of jackknife weights, and whether few draws make it."""
        steps, weights, losses, _ = block
        if self.variant == "predictive":
            power = self.problem.target.mean_weights(steps, self.problem.starts.points[0])
            least = losses.min(0)
            means, few = _means(plain, controlled, weights, np.exp((least - losses) / power))
            return least - power * np.log(means), few
        means, few = _means(plain, controlled, weights, losses)
        if self.variant == "in-model":
            return self._losses_at_means(z, controlled, block, means, few), few
        return means, few

    def _costs(self, run: Run, blocks: Iterable[_Block]) -> tuple[np.ndarray, Costs]:
        """The draws' weights after the last block, and the costs with their jackknife errors."""
        plain = _jackknife_weights(len(run.z))
        controlled, found = _controlled(plain, run), []
        for block in blocks:
            found.append(self._estimates(run.z, plain, controlled, block))
        estimates, few = (np.hstack(parts) for parts in zip(*found, strict=True))
        if run.autocorrelation_time == np.inf:
            # The batches of a chain that has stalled agree, however wrong they are.
            estimates[1:] = np.nan
        return block.after, Costs.from_jackknife(estimates, few, self.nat)

    def _blocks(self, run: Run, eta: float, steps: sparse.csr_array) -> Iterator[_Block]:
        """One block of the steps after another, until the draws' effective size has halved."""
        log_weights = run.log_weights
        least = effective_size(relative_weights(log_weights)) / 2
        # The in-model loss takes a pass over the rows for each block, so it has few of them.
        width = _HELD if self.variant == "in-model" else _CACHED
        for start in range(0, steps.shape[0], _HELD):
            losses = self._losses(run.z, held := steps[start : start + _HELD])
            for first in range(0, held.shape[0], width):
                terms = np.ascontiguousarray(losses[:, first : first + width])
                running = np.cumsum(np.column_stack([log_weights, -eta * terms]), 1)
                weights, log_weights = relative_weights(running), running[:, -1]
                reach = np.argmax(np.append(effective_size(weights)[:-1] < least, True))
                some = held[first : first + reach]
                if reach:
                    yield _Block(some, weights[:, :reach], terms[:, :reach], weights[:, reach])
                if reach < terms.shape[1]:
                    return

    def _wanted_draws(self, run: Run, first: _Block) -> int:
        """How many draws a segment needs, to judge by its `first` block."""
        count, length = first.terms.shape
        # The jackknife's batches must each span a few autocorrelation times.
        wanted = min(4 * _BATCHES * run.autocorrelation_time, 64 * length, _MOST_FOR_BATCHES)
        if self.variant == "predictive":
            # Early on, few draws from a vague posterior come near the next row.
            useful = effective_size(relative_weights(run.log_weights - first.terms[:, 0]))
            wanted = max(wanted, min(count * _PREDICTIVE_DRAWS / max(useful, 1), _MAX_DRAWS))
        return int(wanted)

    def _missed(self, z: np.ndarray, eta: float, seen: np.ndarray) -> float:
        """By how much a landmark beats all these draws on the rows `seen`, if beyond chance.

        A pass that stays in the wrong mode has a total that is too high by about as much. The lead
        must show in both the loss and the energy, since a funnel's neck is low only in energy.
        """
        if not self.landmarks:
            return 0.0
        target = self.problem.target
        points = np.vstack([z[:: -(-len(z) // _COMPARED_DRAWS)], *self.landmarks])
        losses = eta * self._losses(points, sparse.csr_array(seen[None]))[:, 0]
        values = np.stack([losses, losses - target.log_prior(points)])
        of_draws, of_landmarks = np.hsplit(values, [-len(self.landmarks)])
        lead = np.nan_to_num(of_draws.min(1, keepdims=True) - of_landmarks).min(0).max()
        return lead / eta if lead > target.size else 0.0

    def _segment(
        self, follower: Follower, eta: float, ahead: sparse.csr_array, wanted: int
    ) -> tuple[np.ndarray, np.ndarray, Costs]:
        """Score the steps `ahead` for as far as reweighting `wanted` draws or more can reach.

        Returns the draws, their weights after the last of those steps, and the steps' costs.
        """
        made = 0
        while wanted > _WORTH_DRAWING * made:
            run = follower.draw(wanted - made)
            blocks, made = self._blocks(run, eta, ahead), len(run.z)
            wanted = self._wanted_draws(run, first := next(blocks))
        return run.z, *self._costs(run, itertools.chain([first], blocks))

    @np.errstate(all="ignore")
    def run(self, one: Pass) -> Costs:
        """The cost of each step of one pass, from `start` on."""
        done, wanted, segments = self.start, _MOST_FOR_NOISE, list[Costs]()
        first = Weighting(one.eta * one.steps[:done].sum(0))
        follower = self.problem.engine.follow(first, np.random.default_rng(one.seed))
        while True:
            recent = [_LOOKAHEAD * len(costs.pointwise) for costs in segments[-3:]]
            count = max(min(done, max(recent, default=done)), _FEWEST_AHEAD)
            ahead = one.steps[done : done + count]
            z, weights, costs = self._segment(follower, one.eta, ahead, max(wanted, self.min_draws))
            if follower.has_restarted():
                continue
            done += len(costs.pointwise)
            seen = one.steps[:done].sum(0)
            segments.append(costs._replace(missed=self._missed(z, one.eta, seen)))
            if done == one.steps.shape[0]:
                return Costs.joined(segments)
            # A total's error is least when each segment's draws are in proportion to its noise.
            noise = one.eta * np.sqrt(len(weights) * costs.variance())
            wanted = int(min(_DRAWS_PER_NAT * noise, _MOST_FOR_NOISE))
            follower.move(Weighting(one.eta * seen), weights)


def checked_scorer(
    problem: Problem, steps: sparse.csr_array, variant: str, start: int, verb: str
) -> Scorer:
    """A scorer for these steps, unless `verb` could not predict them one from another."""
    if start >= steps.shape[0]:
        other_cure = ", or fix eta" * (verb == "SafeBayes")
        raise ValueError(
            f"{verb} leaves the first {start} {problem.design.unit} unscored, but there are only "
            f"{steps.shape[0]}. Pass a smaller start={other_cure}."
        )
    problem.require_separate_rows(verb)
    check_refits(problem, has_private_latents(problem, steps, problem.starts.points[0]).sum(), verb)
    return Scorer(problem, variant, start, _landmarks(problem))


def _landmarks(problem: Problem) -> tuple[np.ndarray, ...]:
    """The modes of all the rows, unless the loss pulls towards a single one from anywhere."""
    modes = problem.starts.find_modes(problem.at(1)) if problem.target.size <= MAX_MODE_SIZE else []
    modes = [mode for mode in modes if mode.cov_root is not None]
    has_rivals = problem.starts.guesses or any(modes[0].distance(mode.z) > 1 for mode in modes)
    return tuple(mode.z for mode in modes if has_rivals)
