"""One chain of NUTS that follows a posterior as rows arrive, with a short warm-up at each move."""

from typing import Any

import numpy as np

from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.engine import Follower, Run, autocorrelation_time
from genbayes._sampling.nuts.adaptation import rewhiten
from genbayes._sampling.nuts.chains import is_stuck
from genbayes._sampling.nuts.kernel import Chain, joined
from genbayes._sampling.search.convergence import TINY
from genbayes._scoring.importance import effective_size

# On few rows a vague prior lets a chain wander to where the loss is only rounding error, as for a
# negative binomial of shape e³⁶, and it sticks there. Then it starts afresh, but only so often in
# a pass, in case the posterior is just hard.
_MAX_RESTARTS = 4
# A whitened chain has stalled if even the longest trajectory of such steps crosses under one sd,
_SHORTEST_STEP = 1e-3
# or if it stays put for this many draws running, which a healthy one all but never does.
_LONGEST_STAY = 32
# Steps of warm-up: from a fresh start, after a surprising row, and after an ordinary move.
_FIRST_WARMUP, _LONG_WARMUP, _SHORT_WARMUP = 200, 80, 16
# A move is a surprise if it cuts the effective number of draws by this factor.
_SURPRISE = 20


class NutsFollower(Follower):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.restarts = _MAX_RESTARTS
        self._start()

    def _start(self) -> None:
        self.group = self.engine.start(self.weighting, 1, self.rng)
        self._warm(_FIRST_WARMUP)

    def _warm(self, steps: int) -> None:
        self.group = self.engine.warm(self.weighting, self.group, steps, self.rng)
        self.made = ()
        self._restart_if(self._creeps)

    @property
    def _creeps(self) -> bool:
        return self.group.chains[0].step_size < _SHORTEST_STEP

    def _restart_if(self, has_stalled: bool) -> bool:
        if restarts := bool(self.restarts and has_stalled):
            self.restarts -= 1
            self._start()
        return restarts

    def draw(self, count: int) -> Run:
        self.group, (more,) = self.engine.advance(self.weighting, self.group, count, self.rng)
        self.made += (more,)
        draws = joined(self.made)
        # The energy's gradient has mean 0, unless the support has a wall, at which NUTS diverges.
        controls = None if draws.statistics["diverging"].any() else draws.gradient
        series = np.column_stack([draws.u, draws.statistics["potential_energy"]])
        is_stuck_for_good = not self.restarts and (self._creeps or _stays_put(draws.z))
        time = np.inf if is_stuck_for_good else autocorrelation_time(series)
        return Run(draws.z, np.zeros(len(draws.z)), controls, time)

    def has_restarted(self) -> bool:
        draws = joined(self.made)
        energy = draws.statistics["potential_energy"]
        self.engine.starts.check_stayed(self.weighting, draws.z, energy, is_stuck([draws]))
        return self._restart_if(_stays_put(draws.z))

    def move(self, weighting: Weighting, weights: np.ndarray) -> None:
        draws, chances = joined(self.made), weights + TINY
        z = draws.z[self.rng.choice(len(chances), p=chances / chances.sum())]
        moved = self.group._replace(chains=[Chain(z, draws.end.step_size)], mode=None)
        self.weighting = weighting
        self.group = self.engine.restart_if_lost(weighting, rewhiten(moved, [draws]), self.rng)
        # One surprising row can change the posterior's shape as well as its place.
        is_close = effective_size(weights) > len(weights) / _SURPRISE
        self._warm(_SHORT_WARMUP if is_close else _LONG_WARMUP)


def _stays_put(z: np.ndarray) -> bool:
    moves = np.flatnonzero(np.any(z[1:] != z[:-1], axis=1))
    return bool(np.diff(moves, prepend=-1, append=len(z) - 1).max() >= _LONGEST_STAY)
