"""The cost of predicting each row from the rows before it, without a refit for every row.

One chain follows the posterior through the data. Its draws are carried forward by importance
weights until their effective size halves; only then does it move.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from genbayes._model.inversion import unconstrainer
from genbayes._model.target import Tempering
from genbayes._rates.problem import Problem
from genbayes._sampling.nuts import Chain, Path
from genbayes._sampling.reweighting import effective_size, relative_weights
from genbayes._sampling.sampler import Ensemble, rewhiten

MAX_REFITS = 300
_BATCHES = 8
_MAX_DRAWS = 2048
_MAX_LOOKAHEAD = 4096
_KNOTS = 24


class Pass(NamedTuple):
    """One pass through the data: the rate, the order of the rows and a seed."""

    eta: float
    steps: sparse.csr_array
    seed: int


class Costs(NamedTuple):
    """The cost of each step from `start` on, and the Monte Carlo variance of their sum."""

    pointwise: np.ndarray
    variance: float


def has_private_latents(problem: Problem, units: sparse.csr_array, z: np.ndarray) -> np.ndarray:
    """Whether each unit is the only one that some coordinate enters, as with a latent per row."""
    target, count = problem.target, units.shape[0]
    if 2 * target.size < count:
        return np.zeros(count, bool)
    if target.size * target.num_rows > 50_000_000:
        return np.full(count, target.size >= count)
    touched = units @ (target.row_gradients(z) != 0).astype(float) > 0
    return touched[:, touched.sum(0) == 1].any(1)


def check_refits(problem: Problem, count: int, verb: str) -> None:
    if count > MAX_REFITS:
        raise ValueError(
            f"{verb} would have to refit the model for {count:,} {problem.design.unit}, past the "
            f"limit of {MAX_REFITS}, because importance weights fail there. That happens when each "
            "has a latent variable of its own: sum it out, for example by using a negative "
            "binomial in place of a gamma–Poisson, or a Student t in place of a scale mixture."
        )


def _with_jackknife(by_draw: np.ndarray) -> np.ndarray:
    """Sums over the draws on the first axis: of all, and then of all but each batch."""
    batches = by_draw.reshape(_BATCHES, -1, *by_draw.shape[1:]).sum(1)
    return np.tensordot(_KEPT, batches, 1)


_KEPT = np.vstack([np.ones(_BATCHES), 1 - np.eye(_BATCHES)])


def _means(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return _with_jackknife(np.where(weights > 0, weights * values, 0)) / _with_jackknife(weights)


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

    def _losses(self, points: np.ndarray, steps: sparse.csr_array) -> np.ndarray:
        """The loss of each step, with shape (points, steps)."""
        rows = np.unique(steps.indices)
        needed = np.concatenate([terms[:, rows] for terms in self.problem.target.terms(points)])
        losses = (steps[:, rows] @ needed.T).T
        return np.where(np.isnan(losses), np.inf, losses)

    def _in_model(
        self, z: np.ndarray, weights: np.ndarray, losses: np.ndarray, steps: sparse.csr_array
    ) -> np.ndarray:
        """Each step's loss at the mean of the constrained parameters.

        One evaluation costs a pass over all rows, so a long segment is evaluated at a few knots.
        Between them, the loss at the mean moves as the mean of the loss does.
        """
        count = weights.shape[1]
        knot_of = np.arange(count) // -(-count // _KNOTS) * -(-count // _KNOTS)
        knots, index = np.unique(knot_of, return_inverse=True)
        batched = weights[:, knots].reshape(_BATCHES, -1, len(knots))
        totals = _KEPT @ batched.sum(1)
        means = {}
        for name, values in self.problem.target.constrain(z, deterministic=False).items():
            sums = batched.transpose(0, 2, 1) @ values.reshape(*batched.shape[:2], -1)
            means[name] = (np.tensordot(_KEPT, sums, 1) / totals[..., None]).reshape(
                -1, *values.shape[1:]
            )
        at_means = self._losses(self._unconstrain(means), steps).reshape(
            _BATCHES + 1, len(knots), count
        )
        drift = _means(weights, losses) - _means(weights[:, knot_of], losses)
        return at_means[:, index, np.arange(count)] + np.where(
            knot_of == np.arange(count), 0, drift
        )

    def _costs(
        self, z: np.ndarray, weights: np.ndarray, losses: np.ndarray, steps: sparse.csr_array
    ) -> Costs:
        """A segment's costs, with the bias and the variance that a jackknife over batches finds."""
        if self.variant == "in-model":
            estimates = self._in_model(z, weights, losses, steps)
        elif self.variant == "randomized":
            estimates = _means(weights, losses)
        else:
            joint = (np.log(weights) - losses).reshape(_BATCHES, -1, losses.shape[1])
            kept = np.log(_KEPT)[..., None] + logsumexp(joint, axis=1)
            estimates = np.log(_with_jackknife(weights)) - logsumexp(kept, axis=1)
        whole, partial = estimates[0], estimates[1:]
        if not np.isfinite(estimates).all():
            return Costs(np.where(np.isnan(whole), np.inf, whole), np.inf)
        unbiased = whole + (_BATCHES - 1) * (whole - partial.mean(0))
        return Costs(unbiased, (_BATCHES - 1) * np.var(partial.sum(1)))

    def _draw(
        self,
        tempering: Tempering,
        ensemble: Ensemble,
        ahead: sparse.csr_array,
        rng: np.random.Generator,
    ) -> tuple[Path, np.ndarray]:
        """Draws, and their losses on the steps ahead: enough that the batches are independent."""
        count = -(-self.min_draws // _BATCHES) * _BATCHES
        while True:
            ensemble, (path,) = self.problem.sampler.advance(
                tempering, ensemble, count, rng, tune=False
            )
            losses = self._losses(path.z, ahead)
            wanted = min(4 * _BATCHES * _autocorrelation_time(path), _MAX_DRAWS)
            if self.variant == "predictive":
                # Early on, few draws from a vague posterior come near the next row.
                useful = effective_size(relative_weights(-losses[:, 0]))
                wanted = max(wanted, min(count * 100 / max(useful, 1), 32 * _MAX_DRAWS))
            if wanted <= count:
                return path, losses
            count = _BATCHES * int(np.ceil(max(1.25 * wanted, 2 * count) / _BATCHES))

    def run(self, one: Pass) -> Costs:
        sampler, rng = self.problem.sampler, np.random.default_rng(one.seed)
        done, total = self.start, one.steps.shape[0]
        tempering = Tempering(one.eta * one.steps[:done].sum(0))
        ensemble = sampler.warm(tempering, sampler.start(tempering, 1, rng), 200, rng)
        segments = []
        while True:
            ahead = one.steps[done : min(done + int(np.clip(done, 32, _MAX_LOOKAHEAD)), total)]
            path, losses = self._draw(tempering, ensemble, ahead, rng)
            sampler.check_stayed(tempering, path.z, path.statistics)
            with np.errstate(all="ignore"):
                seen = np.cumsum(np.pad(losses, [(0, 0), (1, 0)]), axis=1)
                weights = relative_weights(-one.eta * seen)
                left = effective_size(weights) / len(weights)
                count = int(np.argmax(np.append(left[:-1] < 0.5, True)))
                segments.append(
                    self._costs(path.z, weights[:, :count], losses[:, :count], ahead[:count])
                )
            done += count
            if done == total:
                pointwise = np.concatenate([segment.pointwise for segment in segments])
                return Costs(pointwise, sum(segment.variance for segment in segments))

            tempering = Tempering(one.eta * one.steps[:done].sum(0))
            chances = weights[:, count] + 1e-300
            z = path.z[rng.choice(len(chances), p=chances / chances.sum())]
            ensemble = rewhiten(
                ensemble._replace(chains=[Chain(z, path.end.step_size)], mode=None), [path]
            )
            # One surprising row can change the posterior's shape as well as its place.
            ensemble = sampler.warm(tempering, ensemble, 16 if left[count] > 0.1 else 80, rng)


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
