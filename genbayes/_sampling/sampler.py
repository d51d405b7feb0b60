"""Several chains of NUTS on any posterior of one target: start, warm up, draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from genbayes._model.target import Objective, Target, Tempering
from genbayes._sampling import modes
from genbayes._sampling.adaptation import (
    USUAL_ACCEPT_PROB,
    heed_divergences,
    is_standard_normal,
    rewhiten,
    warmup_windows,
)
from genbayes._sampling.draws import Draws, Ensemble, salvage, stack
from genbayes._sampling.keys import new_seed
from genbayes._sampling.modes import Mode
from genbayes._sampling.nuts import Chain, Leg, Nuts, Path
from genbayes._sampling.whitening import stretch
from genbayes._sampling.workers import Interrupted, Workers, in_background

# Past these sizes, a mode with its curvature and a dense scale cost more than they save.
MAX_MODE_SIZE = 200
MAX_DENSE_SIZE = 400
MAX_DWARFED_SIZE = 2_000
# The most parameters for which a user may ask for a dense scale.
MAX_DENSE_MASS = 5_000


@dataclass(frozen=True)
class Sampler:
    nuts: Nuts
    workers: Workers
    starts: np.ndarray
    target_accept_prob: float | None
    dense_mass: bool | None

    @property
    def target(self) -> Target:
        return self.nuts.target

    def on(self, target: Target) -> "Sampler":
        """The same sampler, for the same model with other data."""
        return replace(self, nuts=replace(self.nuts, target=target))

    @property
    def _is_dense(self) -> bool:
        """A dense scale pays if it is small, or no larger than the data that a gradient reads."""
        if self.dense_mass is not None:
            return self.dense_mass
        size, data = self.target.size, self.target.traced.constants
        is_dwarfed = size <= MAX_DWARFED_SIZE and size**2 <= max(map(np.size, data), default=0)
        return size <= MAX_DENSE_SIZE or is_dwarfed

    def _as_scale(self, matrix: np.ndarray) -> np.ndarray:
        if self._is_dense:
            return np.diag(matrix) if matrix.ndim == 1 else matrix
        return matrix if matrix.ndim == 1 else np.linalg.norm(matrix, axis=1)

    def compile_ahead(self) -> None:
        """Compile NUTS on another thread, while this one checks the model and finds its mode."""
        size = self.target.size
        self.target.traced.data  # noqa: B018 - both threads need this, so prepare it first
        leg = Leg(Chain(np.zeros(size), 1.0), self._as_scale(np.zeros(size)), steps=0, seed=0)
        in_background(partial(self.nuts.run, Tempering(np.ones(self.target.num_rows))), leg)

    def find_modes(self, tempering: Tempering) -> list[Mode]:
        """The minimum below each start. The best true one comes first."""
        objective = self.target.objective(tempering)
        if tempering.warp is not None:
            # A warp is fitted to one mode, and would misplace any other.
            return [modes.find_mode(objective, tempering.warp.centre)]
        found = [modes.find_mode(objective, self.starts[0])]
        # With neither a minimum nor a pit, this is a funnel or a ridge, from any start.
        for start in self.starts[1:] if found[0].scale is not None or found[0].ran_away else ():
            known = found[0]
            if known.scale is not None:
                z, value = modes.descend(objective, start, known.scale)
                if np.sum(np.linalg.solve(known.scale, z - known.z) ** 2) < 1:
                    found.append(Mode(z, max(value, known.value), known.scale))
                    continue
                start = z
            found.append(modes.find_mode(objective, start))
        return sorted(found, key=lambda mode: (mode.scale is None, mode.value))

    def start(self, tempering: Tempering, num_chains: int, rng: np.random.Generator) -> Ensemble:
        """Chains round the modes if those are typical of the posterior, else at the starts."""
        objective, size = self.target.objective(tempering), self.target.size
        found = self.find_modes(tempering) if size <= MAX_MODE_SIZE else []
        if found and all(mode.ran_away for mode in found):
            self._refuse_runaway()
        is_unbounded = any(mode.ran_away for mode in found)
        best, accept_prob = (
            found[0] if found else None,
            self.target_accept_prob or USUAL_ACCEPT_PROB,
        )
        if (
            best
            and best.scale is not None
            and (is_unbounded or modes.is_typical(objective, best, rng))
        ):
            chains = _round_modes(objective, found, num_chains, rng)
            return Ensemble(chains, self._as_scale(best.scale), accept_prob, best)
        starts = self.starts if tempering.warp is None else tempering.warp.centre
        chains = [Chain(z, 0.1) for z in np.resize(starts, (num_chains, size))]
        slopes = np.median([abs(objective(z)[1]) for z in self.starts], axis=0)
        scale = 1 / np.sqrt(np.clip(np.nan_to_num(slopes), 1, 1e16))
        return Ensemble(chains, self._as_scale(scale), accept_prob)

    def advance(
        self,
        tempering: Tempering,
        ensemble: Ensemble,
        steps: int,
        rng: np.random.Generator,
        *,
        tune: bool = False,
        on_steps: Callable[[int], Any] = lambda count: None,
    ) -> tuple[Ensemble, list[Path]]:
        aim = ensemble.accept_prob if tune else None
        legs = [Leg(chain, ensemble.scale, steps, new_seed(rng), aim) for chain in ensemble.chains]
        paths = self.workers.map(partial(self.nuts.run, tempering), legs, on_steps=on_steps)
        return ensemble._replace(chains=[path.end for path in paths]), paths

    def warm(
        self,
        tempering: Tempering,
        ensemble: Ensemble,
        steps: int,
        rng: np.random.Generator,
        on_steps: Callable[[int], Any] = lambda count: None,
    ) -> Ensemble:
        """Adapt the scale and the step size, for at most `steps` steps."""
        advance = partial(self.advance, tempering, rng=rng, tune=True, on_steps=on_steps)
        *windows, last = warmup_windows(steps, first=8 if ensemble.mode is None else 25)
        for index, length in enumerate(windows):
            ensemble, paths = advance(ensemble, length)
            ensemble = rewhiten(ensemble, paths)
            if self.target_accept_prob is None:
                ensemble = heed_divergences(ensemble, paths)
            if ensemble.mode is not None and is_standard_normal(paths):
                on_steps(len(paths) * sum(windows[index + 1 :]))
                break
        return advance(ensemble, last)[0]

    def sample(
        self,
        tempering: Tempering,
        rng: np.random.Generator,
        *,
        num_samples: int,
        num_warmup: int = 200,
        num_chains: int = 1,
        near: Ensemble | None = None,
        label: str | None = None,
    ) -> Draws:
        """Draws from one posterior, starting from the chains `near` a similar one, if given.

        Ctrl-C raises `Interrupted`, with any draws that have been made.
        """
        ensemble = self.start(tempering, num_chains, rng) if near is None else near
        ensemble = ensemble._replace(chains=(ensemble.chains * num_chains)[:num_chains])
        with self.workers.bar(label, num_chains * (num_warmup + num_samples)) as bar:
            try:
                ensemble = self.warm(tempering, ensemble, num_warmup, rng, bar.update)
            except Interrupted:
                raise Interrupted from None
            try:
                ensemble, paths = self.advance(
                    tempering, ensemble, num_samples, rng, on_steps=bar.update
                )
            except Interrupted as stop:
                raise Interrupted(salvage(stop.made, ensemble)) from None
        draws = stack(paths, ensemble)
        mode = ensemble.mode if near is None else None
        self.check_stayed(tempering, draws.flat, draws.statistics, mode)
        return draws

    def sample_prior(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws from the prior, and minus its log density at each."""
        draws = self.sample(Tempering(np.zeros(self.target.num_rows)), rng, num_samples=count)
        return draws.flat, draws.statistics["potential_energy"].ravel()

    def check_stayed(
        self,
        tempering: Tempering,
        z: np.ndarray,
        statistics: dict[str, np.ndarray],
        mode: Mode | None = None,
    ) -> None:
        """Refuse draws from a chain that has left its `mode` for a pit with no bottom."""
        energy = statistics["potential_energy"].ravel()
        fell = mode is not None and energy.min() < mode.value - 5
        stuck = statistics["diverging"].mean(-1).max() > 0.2 or energy.min() < -1e9
        # In equilibrium the energy has an sd of about √(size / 2).
        if not (fell or stuck or np.ptp(energy) > 100 + 10 * self.target.size):
            return
        objective, lowest = self.target.objective(tempering), z[np.argmin(energy)]
        if self.target.size > MAX_MODE_SIZE:
            is_lost = modes.is_bottomless(objective, lowest)
        else:
            bottom = modes.find_mode(objective, lowest)
            is_lost = bottom.ran_away or (fell and bottom.scale is None)
        if is_lost:
            self._refuse_runaway()

    def _refuse_runaway(self) -> NoReturn:
        raise ValueError(
            f"The posterior is improper: the total loss at {[s.name for s in self.target.sites]} "
            "falls without bound, faster than the prior rises, and the chains ran away. Scores do "
            "this when a scale can shrink to 0 on too few rows or on tied rows. Bound the scale "
            "away from 0 in its prior, add rows, or use a loss or rule that is bounded below."
        )


def _round_modes(
    objective: Objective, found: list[Mode], num_chains: int, rng: np.random.Generator
) -> list[Chain]:
    """Chains keep to their own modes, so that R-hat can tell of them, unless those hold no mass."""
    massive = [mode for mode in found if mode.log_mass > found[0].log_mass - 10]
    chains, size = [], len(found[0].z)
    for mode in (massive * num_chains)[:num_chains]:
        z = mode.z + stretch(mode.scale, rng.normal(size=size))
        near = 0 <= objective(z)[0] - mode.value < 10 + size
        chains.append(Chain(z if near else mode.z, size**-0.25))
    return chains
