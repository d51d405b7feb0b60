"""The cost of predicting each row from the rows before it, without a refit for every row.

One chain follows the posterior through the data. Its draws are carried forward by importance
weights until their effective size halves; only then does it move.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from genbayes._model.dependence.design import membership
from genbayes._model.inversion import unconstrainer
from genbayes._model.target import Tempering
from genbayes._rates.problem import Problem
from genbayes._rates.reach import check_refits, has_private_latents
from genbayes._sampling.adaptation import rewhiten
from genbayes._sampling.draws import Ensemble
from genbayes._sampling.nuts import Chain, Path, joined
from genbayes._sampling.reweighting import effective_size, relative_weights

_BATCHES = 16
_PASS_DRAWS = 2048
_MAX_DRAWS = 65_536
# The most steps, or runs of steps, whose losses are held at once.
_BLOCK = 4096
_FEWEST_KNOTS = 8
_KNOT_ROWS = 20_000


class Pass(NamedTuple):
    """One pass through the data: the rate, the order of the rows and a seed."""

    eta: float
    steps: sparse.csr_array
    seed: int


class Costs(NamedTuple):
    """The cost of each step from `start` on, and the Monte Carlo variance of their sum."""

    pointwise: np.ndarray
    variance: float


class _Block(NamedTuple):
    """Some steps, with each draw's importance weight before each, and its scaled loss on each."""

    steps: sparse.csr_array
    weights: np.ndarray
    terms: np.ndarray


def _jackknife_weights(path: Path) -> np.ndarray:
    """Weights on the draws: a row for all of them, and then a row for all but each batch.

    The gradient of the energy has mean 0, so weights that give it mean 0 in the sample too remove
    most of the noise in a posterior mean. A wall in the support would void that, and diverges.
    """
    count, size = path.gradient.shape
    batch = np.arange(count) * _BATCHES // count
    kept = 1.0 * (batch != np.arange(-1, _BATCHES)[:, None])
    if count < 12 * size or path.statistics["diverging"].any():
        return kept
    controls = np.column_stack([np.ones(count), path.gradient])
    moments = (kept[:, None] * controls.T) @ controls
    inverse = np.linalg.inv(moments + 1e-9 * np.eye(size + 1))
    return kept * (inverse[:, 0] @ controls.T)


def _means(base: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return base @ np.where(weights > 0, weights * values, 0) / (base @ weights)


@dataclass(frozen=True)
class Sequence:
    """How to score a pass. `variant` is "randomized", "in-model" or "predictive"."""

    problem: Problem
    variant: str
    start: int
    min_draws: int = 256

    def __reduce__(self) -> tuple[type, tuple[Problem, str, int, int]]:
        return Sequence, (self.problem, self.variant, self.start, self.min_draws)

    @cached_property
    def _unconstrain(self) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        return unconstrainer(self.problem.target)

    def _losses(
        self, points: np.ndarray, steps: sparse.csr_array, scaled: bool = False
    ) -> np.ndarray:
        """The loss of each step, with shape (points, steps), times its site's scale if asked."""
        losses = np.concatenate(list(self.problem.target.sums(steps, points, scaled=scaled)))
        return np.where(np.isnan(losses), np.inf, losses)

    def _jensen_gaps(
        self,
        z: np.ndarray,
        base: np.ndarray,
        weights: np.ndarray,
        losses: np.ndarray,
        steps: sparse.csr_array,
    ) -> np.ndarray:
        """Each step's loss at the mean of the constrained parameters, less its mean loss.

        Evaluating one mean costs a pass over all rows. The gap changes slowly, so on large data
        it is interpolated between the means at a few knots.
        """
        target, index = self.problem.target, np.arange(weights.shape[1])
        count = min(len(index), max(_FEWEST_KNOTS, _KNOT_ROWS // target.num_rows))
        knots = np.linspace(0, index[-1], count).round().astype(int)
        joint = (base[:, None] * weights[:, knots].T).reshape(-1, len(z))
        joint /= joint.sum(1, keepdims=True)
        values = target.constrain(z, deterministic=False)
        means = {name: np.tensordot(joint, value, 1) for name, value in values.items()}
        gaps = self._losses(self._unconstrain(means), steps) - joint @ losses
        shares = np.array([np.interp(index, knots, hat) for hat in np.eye(count)])
        return np.where(shares > 0, shares * gaps.reshape(len(base), count, -1), 0).sum(1)

    def _estimates(self, z: np.ndarray, base: np.ndarray, block: _Block) -> np.ndarray:
        """Each step's cost, under each row of jackknife weights."""
        steps, weights, losses = block
        if self.problem.target.is_scaled:
            losses = self._losses(z, steps)
        if self.variant == "predictive":
            least = losses.min(0)
            return least - np.log(_means(base, weights, np.exp(least - losses)))
        estimates = _means(base, weights, losses)
        if self.variant == "in-model":
            estimates += self._jensen_gaps(z, base, weights, losses, steps)
        return estimates

    def _costs(self, path: Path, blocks: Iterable[_Block]) -> Costs:
        """A segment's costs, with the bias and the variance that a jackknife over batches finds."""
        base = _jackknife_weights(path)
        estimates = np.hstack([self._estimates(path.z, base, block) for block in blocks])
        whole, partial = estimates[0], estimates[1:]
        if not np.isfinite(estimates).all():
            return Costs(np.where(np.isnan(whole), np.inf, whole), np.inf)
        unbiased = whole + (_BATCHES - 1) * (whole - partial.mean(0))
        return Costs(unbiased, (_BATCHES - 1) * np.var(partial.sum(1)))

    def _blocks(self, z: np.ndarray, eta: float, steps: sparse.csr_array) -> Iterator[_Block]:
        seen = np.zeros((len(z), 1))
        for start in range(0, steps.shape[0], _BLOCK):
            block = steps[start : start + _BLOCK]
            terms = self._losses(z, block, scaled=True)
            before, seen = np.hsplit(np.cumsum(np.hstack([seen, terms]), 1), [-1])
            yield _Block(block, relative_weights(-eta * before), terms)

    def _wanted_draws(self, path: Path, losses: np.ndarray, length: int, scored: int) -> int:
        """How many draws a segment of `length` steps deserves. Errors of short ones average out."""
        independent_batches = 4 * _BATCHES * _autocorrelation_time(path)
        wanted = max(
            _PASS_DRAWS * length / scored, min(independent_batches, 64 * length, _PASS_DRAWS)
        )
        if self.variant == "predictive":
            # Early on, few draws from a vague posterior come near the next row.
            useful = effective_size(relative_weights(-losses[:, 0]))
            wanted = max(wanted, min(len(losses) * 100 / max(float(useful), 1), _MAX_DRAWS))
        return int(wanted)

    def _segment(
        self,
        one: Pass,
        done: int,
        tempering: Tempering,
        ensemble: Ensemble,
        rng: np.random.Generator,
    ) -> tuple[Path, np.ndarray, Costs]:
        """Draws after `done` steps, the costs within their reach, and their weights after."""
        sampler, total = self.problem.sampler, one.steps.shape[0]
        ahead = one.steps[done : min(done + max(done, 32), total)]
        # On large data the reach is found to the nearest run of steps.
        count = ahead.shape[0]
        stride = -(-count // _BLOCK)
        runs = membership(np.arange(count) // stride, np.ones(count), -(-count // stride)) @ ahead
        paths, terms, wanted = [], np.zeros((0, runs.shape[0])), self.min_draws
        while wanted > 1.2 * len(terms):
            ensemble, more = sampler.advance(tempering, ensemble, wanted - len(terms), rng)
            paths += more
            path = joined(paths)
            terms = np.vstack([terms, self._losses(more[0].z, runs, scaled=True)])
            weights = relative_weights(-one.eta * np.cumsum(np.pad(terms, [(0, 0), (1, 0)]), 1))
            reach = int(np.argmax([*(effective_size(weights[:, :-1]) < len(terms) / 2), True]))
            length = min(reach * stride, count)
            wanted = self._wanted_draws(path, terms, length, total - self.start)
        sampler.check_stayed(tempering, path.z, path.statistics)
        blocks: Iterable[_Block] = [_Block(ahead[:length], weights[:, :reach], terms[:, :reach])]
        if stride > 1:
            blocks = self._blocks(path.z, one.eta, ahead[:length])
        return path, weights[:, reach], self._costs(path, blocks)

    @np.errstate(all="ignore")
    def run(self, one: Pass) -> Costs:
        sampler, rng = self.problem.sampler, np.random.default_rng(one.seed)
        done, segments = self.start, []
        tempering = Tempering(one.eta * one.steps[:done].sum(0))
        ensemble = sampler.warm(tempering, sampler.start(tempering, 1, rng), 200, rng)
        while True:
            path, weights, costs = self._segment(one, done, tempering, ensemble, rng)
            segments.append(costs)
            done += len(costs.pointwise)
            if done == one.steps.shape[0]:
                pointwise, variances = zip(*segments, strict=True)
                return Costs(np.concatenate(pointwise), sum(variances))

            tempering = Tempering(one.eta * one.steps[:done].sum(0))
            chances = weights + 1e-300
            z = path.z[rng.choice(len(chances), p=chances / chances.sum())]
            moved = ensemble._replace(chains=[Chain(z, path.end.step_size)], mode=None)
            ensemble = rewhiten(moved, [path])
            # One surprising row can change the posterior's shape as well as its place.
            is_close = effective_size(weights) > len(weights) / 20
            ensemble = sampler.warm(tempering, ensemble, 16 if is_close else 80, rng)


def checked_sequence(
    problem: Problem, steps: sparse.csr_array, variant: str, start: int, verb: str
) -> Sequence:
    if start >= steps.shape[0]:
        raise ValueError(
            f"{verb} leaves the first {start} {problem.design.unit} unscored, but there are only "
            f"{steps.shape[0]}. Pass a smaller start=, or fix eta."
        )
    problem.require_separate_rows(verb)
    check_refits(
        problem, has_private_latents(problem, steps, problem.sampler.starts[0]).sum(), verb
    )
    return Sequence(problem, variant, start)


def _autocorrelation_time(path: Path) -> float:
    """Of the slowest coordinate or of the energy, from the first autocorrelation."""
    series = np.column_stack([path.u, path.statistics["potential_energy"]])
    series = series - series.mean(0)
    rho = np.max(np.sum(series[1:] * series[:-1], 0) / (np.sum(series**2, 0) + 1e-300))
    return (1 + rho) / (1 - rho)
