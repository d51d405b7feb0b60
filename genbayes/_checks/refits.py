"""Estimates from random halves or small parts of the data, which show how new data would vary.

Each is a minimum of the loss itself, so nothing here rests on H or J. A normal round the posterior
mean stands in for the prior: it has the prior's curvature, but no funnel and no pull of its own.
"""

from collections.abc import Iterable
from functools import partial
from itertools import repeat

import numpy as np
from scipy import optimize

from genbayes._checks.record import Posterior
from genbayes._compiling.blocks import MANY_ROWS
from genbayes._estimation.problem import total_losses
from genbayes._model.predicting.simulation import simulated_targets
from genbayes._model.target import Target
from genbayes._model.weighting.objective import Objective, Weighting, at_each
from genbayes._sampling.search.modes import minimise
from genbayes._sampling.search.whitening import on_spectrum, symmetric, unwhiten

BATCH = 16
# Very many rows are cut into this many parts, whose refits together cost as much as one fit. A part
# needs this many units to behave as the whole does.
_PARTS, _UNITS_PER_PART = 24, 100
# Parts are unlike the whole if one's information is off by this share.
_UNEVEN = 0.5
# With more parameters than this, or fewer draws for each, correlations are left to the descent.
_MAX_DENSE, _DRAWS_PER_PARAMETER = 200, 4
# Under a flat prior, this share of the posterior's precision holds what a half does not identify.
_LEAST_PRIOR = 1e-3
# A descent begins at the best of the centre and some points this many posterior sds away, so that
# it can leave a dent in a rough loss.
_REACHES = np.geomspace(1, 100, 48)
# In nats for each parameter, which places a minimum to within a tenth of a posterior sd.
_TOLERANCE = 0.005
_MAX_STEPS = 60


class Refits:
    """The posterior's problem in coordinates u, where the draws have about unit variance."""

    def __init__(
        self,
        posterior: Posterior,
        z: np.ndarray,
        prior_slopes: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.eta = posterior.problem, posterior.eta
        self.centre, sd, adjustment = z.mean(0), z.std(0), posterior.weighting.adjustment
        u = (z - self.centre) / sd
        if len(sd) <= min(_MAX_DENSE, len(z) / _DRAWS_PER_PARAMETER):
            left, sizes, right = np.linalg.svd(u / np.sqrt(len(u)), full_matrices=False)
            self.root = sd[:, None] * right.T * sizes
            bends = symmetric(left.T @ prior_slopes @ self.root / np.sqrt(len(u)))
            self.prior = on_spectrum(lambda values: np.clip(values, _LEAST_PRIOR, 1), bends)
            self.root = self.root if adjustment is None else adjustment.linear(self.root.T).T
        else:
            self.root = sd
            self.prior = np.clip(np.mean(u * prior_slopes, 0) * sd, _LEAST_PRIOR, None)
        self.centre = self.centre if adjustment is None else adjustment(self.centre)
        whole = self._objective(self.problem.target, self.problem.design.counts)
        self.estimate, self.least = self._minimum(whole, np.zeros(len(sd)))
        self.rng, self.is_in_parts = rng, False

    def use_parts_if_alike(self, slopes: np.ndarray) -> None:
        """Refit small parts of very many rows, and not halves, if each part is like the whole.

        It must hold its share of the rows' squared `slopes` for every parameter. It does not if a
        few rows inform one, as with a rare level, rare events or heavy tails.
        """
        design = self.problem.design
        is_large = len(design.counts) >= MANY_ROWS and design.num_units >= _PARTS * _UNITS_PER_PART
        if is_large and (parts := design.parts(self.rng, _PARTS)) is not None:
            sums = np.array([np.bincount(parts, column**2, _PARTS) for column in slopes.T])
            self.is_in_parts = bool(np.all(abs(sums / sums.mean(1)[:, None] - 1) < _UNEVEN))

    @property
    def fraction(self) -> float:
        """The share of the data that one refit reads."""
        return 1 / _PARTS if self.is_in_parts else 1 / 2

    def position(self, u: np.ndarray) -> np.ndarray:
        return self.centre + unwhiten(self.root, u)

    def _penalty(self, u: np.ndarray) -> np.ndarray:
        return np.sum(u * unwhiten(self.prior, u), axis=1) / 2

    def _objective(self, target: Target, weights: np.ndarray) -> Objective:
        loss = target.objective(Weighting(self.eta * weights), prior=0)

        def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
            (value, slope), pull = loss(self.position(u)), unwhiten(self.prior, u)
            return value + u @ pull / 2, unwhiten(self.root.T, slope) + pull

        return objective

    def _minimum(self, objective: Objective, u: np.ndarray) -> tuple[np.ndarray, float]:
        if self.root.ndim == 2:
            descend = partial(minimise, tolerance=_TOLERANCE * len(u), max_steps=_MAX_STEPS)
            return descend(objective, u, np.eye(len(u)))
        options = {"maxfun": _MAX_STEPS, "gtol": np.sqrt(_TOLERANCE), "ftol": 0}
        found = optimize.minimize(objective, u, jac=True, method="L-BFGS-B", options=options)
        return found.x, found.fun

    def _subsamples(self) -> Iterable[tuple[Target, np.ndarray, np.ndarray]]:
        """The target, row weights and start of each refit. A network is simulated, not halved."""
        target, design, rng = self.problem.target, self.problem.design, self.rng
        if self.is_in_parts:
            parts = design.parts(rng, _PARTS)
            # A dent that the whole data make is not one in a small part, so any start will do.
            weights = (_PARTS * design.counts * (parts == k) for k in range(_PARTS))
            return zip(repeat(target), weights, repeat(self.estimate))
        if not design.has_halves:
            targets = simulated_targets(target, self.centre, BATCH, rng)
            return zip(targets, repeat(design.counts), repeat(self.estimate))
        halves = design.halves(rng, BATCH)
        directions = rng.normal(size=(len(_REACHES), target.size)) / np.sqrt(target.size)
        u = self.estimate + np.vstack([0 * self.estimate, _REACHES[:, None] * directions])
        values = self.eta * total_losses(target, self.position(u), halves)
        values += self._penalty(u)[:, None]
        return zip(repeat(target), halves, u[np.where(np.isnan(values), np.inf, values).argmin(0)])

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Some refits, and for each the share of the whole data's curvature that it had on its way.

        A half that lacks an influential row is worse placed than new data would be, by that share.
        The step to a small part's minimum is cut to the length that new data would give it.
        """
        shrinkage = np.sqrt(self.fraction / (1 - self.fraction))
        refits = []
        for target, weights, start in self._subsamples():
            objective = self._objective(target, weights)
            found, value = self._minimum(objective, start)
            refits.append((found, objective(self.estimate)[0] - value))
        u, gains = map(np.array, zip(*refits, strict=True))
        whole = self.problem.target.objective(self.problem.at(self.eta), prior=0)
        rises = at_each(whole, self.position(u))[0] + self._penalty(u) - self.least
        shares = np.where((rises > gains) & (gains > 0), gains / rises, 1)
        return self.position(self.estimate + shrinkage * (u - self.estimate)), shares
