"""Several chains of NUTS on any posterior of one target: start, warm up, draw."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from genbayes._model.weighting.objective import Objective, Weighting
from genbayes._sampling.engine import Draws, Engine
from genbayes._sampling.nuts import adaptation
from genbayes._sampling.nuts.chains import ChainGroup, is_stuck, salvaged, stack
from genbayes._sampling.nuts.following import NutsFollower
from genbayes._sampling.nuts.health import health
from genbayes._sampling.nuts.kernel import Chain, ChainDraws, ChainTask, Kernel
from genbayes._sampling.search import modes
from genbayes._sampling.search.convergence import MAX_ROUNDING
from genbayes._sampling.search.starts import MAX_DENSE_ON_LARGE_DATA, NEGLIGIBLE
from genbayes._sampling.search.whitening import coordinate_widths, unwhiten
from genbayes._sampling.seeds import new_seed
from genbayes._sampling.workers import Interrupted, in_background

# A dense covariance pays up to this size, and further if the data are as large.
MAX_DENSE_SIZE = 400
# The most parameters for which a user may ask for one.
MAX_DENSE_MASS = 5_000
# Away from a mode the widths are rough, so a chain begins with a cautious step.
_FIRST_STEP = 0.1
# A steeper slope at a start would give a first width that is lost in rounding.
_STEEPEST = 1e16


@dataclass(frozen=True)
class Nuts(Engine):
    kernel: Kernel
    target_accept_prob: float | None
    dense_mass: bool | None

    health = staticmethod(health)

    @property
    def _is_dense(self) -> bool:
        """Whether to learn correlations. That pays if the matrix is small beside the data."""
        if self.dense_mass is not None:
            return self.dense_mass
        size, data = self.target.size, self.target.traced.constants
        is_cheap = size <= MAX_DENSE_ON_LARGE_DATA and size**2 <= max(map(np.size, data), default=0)
        return size <= MAX_DENSE_SIZE or is_cheap

    def _as_root(self, matrix: np.ndarray) -> np.ndarray:
        """A dense or diagonal `cov_root`, converted to the kind that this engine uses."""
        if self._is_dense:
            return np.diag(matrix) if matrix.ndim == 1 else matrix
        return matrix if matrix.ndim == 1 else np.linalg.norm(matrix, axis=1)

    def compile_ahead(self) -> None:
        target, origin = self.target, np.zeros(self.target.size)
        task = ChainTask(Chain(origin, 1.0), self._as_root(origin), steps=0, seed=0)
        in_background(partial(self.kernel.run, target, Weighting(np.ones(target.num_rows))), task)

    def start(
        self,
        weighting: Weighting,
        num_chains: int,
        rng: np.random.Generator,
        found: list[modes.Mode] | None = None,
    ) -> ChainGroup:
        """Chains round the modes if the mass lies there, and otherwise at the starting points."""
        objective = self.target.objective(weighting)
        found = self.starts.usable_modes(weighting) if found is None else found
        accept_prob = self.target_accept_prob or adaptation.USUAL_ACCEPT_PROB
        if found and (best := found[0]).cov_root is not None:
            is_unbounded = any(mode.ran_away for mode in found)
            if is_unbounded or modes.is_typical(objective, best, rng):
                # Chains keep to their own modes, so that R-hat can tell of them.
                massive = [mode for mode in found if mode.log_mass > best.log_mass - NEGLIGIBLE]
                near = partial(_chain_near, objective, rng, self.target.size**-0.25)
                homes = (massive * num_chains)[:num_chains]
                chains = [near(mode.z, mode.cov_root) for mode in homes]
                return ChainGroup(chains, self._as_root(best.cov_root), accept_prob, best)
        if (guess := self.starts.better_start(weighting)) is not None:
            widths = coordinate_widths(objective, guess)
            chains = [
                _chain_near(objective, rng, _FIRST_STEP, guess, widths) for _ in range(num_chains)
            ]
            return ChainGroup(chains, self._as_root(widths), accept_prob)
        points = self.starts.points if weighting.adjustment is None else weighting.adjustment.centre
        chains = [Chain(z, _FIRST_STEP) for z in np.resize(points, (num_chains, self.target.size))]
        slopes = np.median([abs(objective(z)[1]) for z in self.starts.points], axis=0)
        cov_root = 1 / np.sqrt(np.clip(np.nan_to_num(slopes), 1, _STEEPEST))
        return ChainGroup(chains, self._as_root(cov_root), accept_prob)

    def restart_if_lost(
        self, weighting: Weighting, group: ChainGroup, rng: np.random.Generator
    ) -> ChainGroup:
        """A fresh start, if chains carried over from another posterior have missed the mass."""
        if not self.starts.has_far_better_guess(weighting, [chain.z for chain in group.chains]):
            return group
        fresh = self.start(weighting, len(group.chains), rng)
        # The neck of a funnel is lower still, and holds no mass.
        return group if fresh.mode is None else fresh

    def advance(
        self,
        weighting: Weighting,
        group: ChainGroup,
        steps: int,
        rng: np.random.Generator,
        *,
        tune: bool = False,
        on_steps: Callable[[int], Any] = lambda count: None,
    ) -> tuple[ChainGroup, list[ChainDraws]]:
        """The group after `steps` more steps, and each chain's draws. `tune` adapts the step."""
        aim = group.accept_prob if tune else None
        tasks = [ChainTask(c, group.cov_root, steps, new_seed(rng), aim) for c in group.chains]
        run = partial(self.kernel.run, self.target, weighting)
        made = self.workers.map(run, tasks, on_steps=on_steps)
        return group._replace(chains=[draws.end for draws in made]), made

    def warm(
        self,
        weighting: Weighting,
        group: ChainGroup,
        steps: int,
        rng: np.random.Generator,
        on_steps: Callable[[int], Any] = lambda count: None,
    ) -> ChainGroup:
        """Adapt the covariance and the step size, for at most `steps` steps."""
        advance = partial(self.advance, weighting, rng=rng, tune=True, on_steps=on_steps)
        *windows, last = adaptation.warmup_windows(steps, is_at_mode=group.mode is not None)
        for index, length in enumerate(windows):
            group, made = advance(group, length)
            group = adaptation.rewhiten(group, made)
            if self.target_accept_prob is None:
                group = adaptation.raise_accept_prob(group, made)
            if group.mode is not None and adaptation.is_standard_normal(made):
                on_steps(len(made) * sum(windows[index + 1 :]))
                break
        return advance(group, last)[0]

    def sample(
        self,
        weighting: Weighting,
        rng: np.random.Generator,
        *,
        num_samples: int,
        num_warmup: int = 200,
        num_chains: int = 1,
        near: ChainGroup | None = None,
        label: str | None = None,
        found: list[modes.Mode] | None = None,
    ) -> Draws:
        if near is None:
            group = self.start(weighting, num_chains, rng, found)
        else:
            group = near._replace(chains=(near.chains * num_chains)[:num_chains])
            group = self.restart_if_lost(weighting, group, rng)
        with self.workers.bar(label, num_chains * (num_warmup + num_samples)) as bar:
            try:
                group = self.warm(weighting, group, num_warmup, rng, bar.update)
            except Interrupted:
                raise Interrupted from None
            try:
                group, made = self.advance(weighting, group, num_samples, rng, on_steps=bar.update)
            except Interrupted as stop:
                made = salvaged(stop.made)
                raise Interrupted(stack(Nuts, made, group) if made else None) from None
        draws = stack(Nuts, made, group)
        mode = group.mode if near is None else None
        self.starts.check_stayed(weighting, draws.flat, draws.energy, is_stuck(made), mode)
        if np.spacing(abs(draws.energy).min()) > MAX_ROUNDING:
            self.starts.refuse_rounding()
        return draws

    def refit(self, weighting: Weighting, rng: np.random.Generator, **options: Any) -> Draws:
        # The mode was that of the other data, so it is no reason to cut warm-up short.
        near = options.pop("near", None)
        return self.sample(weighting, rng, near=near and near._replace(mode=None), **options)

    def follow(self, weighting: Weighting, rng: np.random.Generator) -> NutsFollower:
        return NutsFollower(self, weighting, rng)

    def notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        # A chain that meets a place where the loss is not finite diverges there.
        if not draws.statistics["diverging"].any():
            return []
        return self.starts.cut_off_notices(weighting, draws.flat, draws.energy)


def _chain_near(
    objective: Objective, rng: np.random.Generator, step_size: float, z: np.ndarray, cov_root: Any
) -> Chain:
    """A chain that starts one random step from `z`, unless that step ends somewhere improbable."""
    moved = z + unwhiten(cov_root, rng.normal(size=len(z)))
    is_near = 0 <= objective(moved)[0] - objective(z)[0] < NEGLIGIBLE + len(z)
    return Chain(moved if is_near else z, step_size)
