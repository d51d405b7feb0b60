"""The posteriors of resampled data at any rate, without a chain for each.

On large data, a replicate's posterior is that of all the rows, moved by one Newton step. Where that
is measured to be too rough, one pool of draws at half the rate, which is about as wide as all the
replicates together, is reweighted to each. Those for which that fails get a chain of their own.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from genbayes._estimation.godambe import Godambe
from genbayes._estimation.problem import Problem, total_losses
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.engine import Draws, Engine
from genbayes._sampling.seeds import new_seed
from genbayes._scoring.importance import effective_size, relative_weights

# A chain for one replicate is short, because it starts warm.
_POOL_DRAWS = 4000
_OWN_DRAWS, _OWN_WARMUP = 600, 60
# Fewer effective draws than this cannot place the ends of a 95% interval.
_MIN_EFFECTIVE = 150
# In posterior sds. Errors of this size, which vary in sign, add half a percent to the replicates'
# spread, and 200 replicates measure that spread only to five percent.
_MAX_SHIFT_ERROR = 0.1
# The error of the Newton steps is measured on these many replicates, with this many draws each.
_TYPICAL_CHECKED, _LONGEST_CHECKED, _CHECKED_DRAWS = 9, 3, 32


class _Sample(NamedTuple):
    """Draws, reduced to what reweighting them to a replicate at another rate needs."""

    eta: float
    is_below: np.ndarray
    drawn_loss: np.ndarray
    replicate_loss: np.ndarray

    def reweighted(self, eta: float) -> tuple[np.ndarray, np.ndarray]:
        """For each replicate, its mass below the estimate, and the effective size behind that."""
        weights = relative_weights(self.eta * self.drawn_loss[:, None] - eta * self.replicate_loss)
        return (weights / weights.sum(0)).T @ self.is_below, effective_size(weights)


def _sample_replicate(
    eta: float, estimate: np.ndarray, near: Any, task: tuple[Engine, np.ndarray, int]
) -> _Sample:
    """Draws from one replicate's own posterior, for when reweighting the pool fails."""
    engine, weights, seed = task
    weighting, rng = Weighting(eta * weights), np.random.default_rng(seed)
    z = engine.refit(weighting, rng, num_samples=_OWN_DRAWS, num_warmup=_OWN_WARMUP, near=near).flat
    loss = total_losses(engine.target, z, weights)
    return _Sample(eta, 1.0 * (z < estimate), loss, loss[:, None])


class Bootstrap:
    """`count` replicates. `shift_error` is the greatest error of the Newton steps, if used."""

    def __init__(
        self, problem: Problem, information: Godambe, count: int, rng: np.random.Generator
    ) -> None:
        self.problem, self.rng = problem, rng
        self.eta, self.estimate = information.eta, information.frame.z
        self.steps: np.ndarray | None = None
        if problem.design.is_simulated:
            self.targets = simulated_targets(problem.target, self.estimate, count, rng)
            self.weights = np.broadcast_to(problem.design.counts, (count, problem.target.num_rows))
        else:
            self.targets = [problem.target] * count
            u, basis = information.frame.gradients, information.frame.basis
            self.weights = 1.0 * problem.design.resample(rng, count, u)
            self.steps = (problem.design.counts - self.weights) @ u @ basis.T
        self.pools: dict[int, tuple[Draws, np.ndarray]] = {}
        self.scored: dict[int, _Sample] = {}
        self.own: dict[int, _Sample] = {}
        self.shift_error = 0.0

    def _pool(self, power: int) -> tuple[Draws, np.ndarray]:
        """Draws at η₀ · 2^power, and the loss of all the rows at each."""
        if power not in self.pools:
            problem, eta = self.problem, self.eta * 2.0**power
            draws = problem.engine.sample(
                problem.at(eta), self.rng, num_samples=_POOL_DRAWS // 4, num_chains=4
            )
            losses = total_losses(problem.target, draws.flat, problem.design.counts)
            self.pools[power] = draws, losses
        return self.pools[power]

    def _scored(self, power: int) -> _Sample:
        """The same draws, with every replicate's loss at each."""
        if power not in self.scored:
            (draws, drawn), problem = self._pool(power), self.problem
            z, counts = draws.flat, problem.design.counts
            if problem.design.is_simulated:
                losses = np.column_stack([total_losses(t, z, counts) for t in self.targets])
            else:
                losses = total_losses(problem.target, z, self.weights)
            is_below = 1.0 * (z < self.estimate)
            self.scored[power] = _Sample(self.eta * 2.0**power, is_below, drawn, losses)
        return self.scored[power]

    @np.errstate(all="ignore")
    def _error_of_steps(self, steps: np.ndarray, eta: float, z: np.ndarray) -> float:
        """How far the moved posterior is from a replicate's own, in sds for any one parameter.

        If they were the same, the ratio of their densities would not vary over the draws `z`. Its
        slope in one parameter is the error in that one's mean.
        """
        target, counts = self.problem.target, self.problem.design.counts
        x = (z - z.mean(0)) / z.std(0)
        longest = np.argsort(-np.max(abs(steps) / z.std(0), axis=1))[:_LONGEST_CHECKED]
        checked = np.r_[longest, :_TYPICAL_CHECKED]
        points = np.vstack([z, *(z + step for step in steps[checked])])
        weights = np.vstack([counts, self.weights[checked]])
        losses = total_losses(target, points, weights).reshape(len(weights), len(z), -1)
        energies = eta * losses.diagonal(0, 0, 2).T - target.log_prior(points).reshape(-1, len(z))
        ratios = energies[1:] - energies[0]
        by_parameter = np.mean((ratios @ x / len(z)) ** 2, axis=0)
        return float(np.sqrt(np.max([ratios.var(1).mean() / target.size, *by_parameter])))

    def _by_shifting(self, eta: float, power: int) -> np.ndarray | None:
        """`mass_below_estimate` from one posterior, if its Newton steps are accurate."""
        if self.steps is None:
            return None
        draws, losses = self._pool(power)
        chances = relative_weights((self.eta * 2.0**power - eta) * losses)
        z, chances = draws.flat, chances / chances.sum()
        error = self._error_of_steps(self.steps, eta, self.rng.choice(z, _CHECKED_DRAWS, p=chances))
        if not (error < _MAX_SHIFT_ERROR and effective_size(chances) > len(z) / 4):
            self.steps = None
            return None
        self.shift_error = max(self.shift_error, error)
        return np.array([chances @ (z + step < self.estimate) for step in self.steps])

    def mass_below_estimate(self, power: float) -> np.ndarray:
        """Each replicate's posterior distribution functions at the estimate, at η₀ · 2^power."""
        eta, engine = self.eta * 2**power, self.problem.engine
        nearest = int(np.floor(power + 0.5))
        if (below := self._by_shifting(eta, nearest)) is not None:
            return below
        below, effective = self._scored(nearest - 1).reweighted(eta)
        near = self._pool(nearest - 1)[0].warm_start
        failed = np.flatnonzero(effective < _MIN_EFFECTIVE).tolist()

        def is_served(index: int) -> bool:
            # Weights may raise a rate, but lowering it would ask for draws that were never made.
            own = self.own.get(index)
            return bool(own and own.eta <= eta and own.reweighted(eta)[1] >= _MIN_EFFECTIVE)

        missing = [index for index in failed if not is_served(index)]
        tasks = [(engine.on(self.targets[i]), self.weights[i], new_seed(self.rng)) for i in missing]
        lower = eta / (1 + 1 / np.sqrt(self.problem.target.size))
        draw = partial(_sample_replicate, lower, self.estimate, near)
        samples = engine.workers.map(draw, tasks, label="Bootstrap")
        self.own.update(zip(missing, samples, strict=True))
        for index in failed:
            below[index] = self.own[index].reweighted(eta)[0][0]
        return below
