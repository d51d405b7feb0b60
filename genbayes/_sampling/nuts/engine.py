"""Several chains of NUTS on any posterior of one target: start, warm up, draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from genbayes._model.refusals import describe_undefined
from genbayes._model.target import Objective, Target, Weighting
from genbayes._sampling.keys import new_seed
from genbayes._sampling.nuts.adaptation import (
    USUAL_ACCEPT_PROB,
    heed_divergences,
    is_standard_normal,
    rewhiten,
    warmup_windows,
)
from genbayes._sampling.nuts.chains import Chains, Draws, salvage, stack
from genbayes._sampling.nuts.kernel import Chain, ChainDraws, ChainTask, Nuts
from genbayes._sampling.search import modes
from genbayes._sampling.search.convergence import CENTRE_OR_RESCALE, MAX_ROUNDING
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.whitening import coordinate_widths, secant_curvature, stretch
from genbayes._sampling.workers import Interrupted, Workers, in_background

# Past these sizes, a mode with its curvature and a dense scale cost more than they save.
MAX_MODE_SIZE = 200
MAX_DENSE_SIZE = 400
MAX_DWARFED_SIZE = 2_000
# The most parameters for which a user may ask for a dense scale.
MAX_DENSE_MASS = 5_000
# A place that is this many nats less probable than another holds no mass beside it.
_NEGLIGIBLE = 10
# Descents find the height of a mode to about this many nats.
_SAME_HEIGHT = 0.02


class LostInRounding(ValueError):
    """Floating point cannot follow the posterior at this rate."""


@dataclass(frozen=True)
class Sampler:
    nuts: Nuts
    workers: Workers
    starts: np.ndarray
    target_accept_prob: float | None
    dense_mass: bool | None
    # Points from the prior and the data, for a loss whose minimum `starts` might not lead to.
    guesses: tuple[np.ndarray, ...] = ()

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

    def _as_root(self, matrix: np.ndarray) -> np.ndarray:
        if self._is_dense:
            return np.diag(matrix) if matrix.ndim == 1 else matrix
        return matrix if matrix.ndim == 1 else np.linalg.norm(matrix, axis=1)

    def compile_ahead(self) -> None:
        """Compile NUTS on another thread, while this one checks the model and finds its mode."""
        size = self.target.size
        self.target.traced.data  # noqa: B018 - both threads need this, so prepare it first
        task = ChainTask(Chain(np.zeros(size), 1.0), self._as_root(np.zeros(size)), steps=0, seed=0)
        in_background(partial(self.nuts.run, Weighting(np.ones(self.target.num_rows))), task)

    def find_modes(self, weighting: Weighting) -> list[Mode]:
        """The minimum below each start and each promising guess, with the best true one first."""
        objective = self.target.objective(weighting)
        if weighting.adjustment is not None:
            # A warp is fitted to one mode, and would misplace any other.
            return [modes.find_mode(objective, weighting.adjustment.centre)]
        found = [modes.find_mode(objective, self.starts[0])]
        # With neither a minimum nor a pit, this is a funnel or a ridge, from any start.
        for start in self.starts[1:] if found[0].cov_root is not None or found[0].ran_away else ():
            known = found[0]
            if known.cov_root is not None:
                z, value = modes.descend(objective, start, known.cov_root)
                if known.distance(z) < 1:
                    found.append(Mode(z, max(value, known.value), known.cov_root))
                    continue
                start = z
            found.append(modes.find_mode(objective, start))
        for guess in self.guesses:
            found += self._new_modes(weighting, guess, found)
        return sorted(found, key=_rank)

    def _new_modes(self, weighting: Weighting, guess: np.ndarray, found: list[Mode]) -> list[Mode]:
        """The mode below a guess, if it adds to those found. Most are dismissed by a descent."""
        energy, loss = (self.target.objective(weighting, prior=prior) for prior in (1, 0))
        best, z = min(found, key=_rank), modes.descend(energy, guess, None)[0]
        if best.cov_root is None:
            # Every descent ends in a funnel's neck, so only a better fit to the data is news.
            is_new = best.ran_away or loss(z)[0] < loss(best.z)[0] - _NEGLIGIBLE
        else:
            z, value = modes.descend(energy, z, best.cov_root)
            is_new = value < best.value + _NEGLIGIBLE and min(m.distance(z) for m in found) > 1
        if not is_new or (mode := modes.find_mode(energy, z)).ran_away:
            return []
        # A mode of the very same height is a relabelling, and would only split the chains.
        return [] if any(abs(mode.value - m.value) < _SAME_HEIGHT for m in found) else [mode]

    def _better_start(self, weighting: Weighting) -> np.ndarray | None:
        """A guess that fits the data far better than the place to which the starts descend."""
        if not self.guesses or weighting.adjustment is not None:
            return None
        energy, loss = (self.target.objective(weighting, prior=prior) for prior in (1, 0))
        best = min([self.starts[0], *self.guesses], key=lambda z: energy(z)[0])
        reached = modes.descend(energy, self.starts[0], None)[0]
        return best if loss(best)[0] < loss(reached)[0] - _NEGLIGIBLE - len(best) else None

    def _is_lost_in_rounding(self, weighting: Weighting, mode: Mode) -> bool:
        if mode.cov_root is not None:
            return mode.is_lost_in_rounding
        # The neck of a funnel is too narrow as well, but holds no mass. The prior makes that neck,
        # or else a loss that can fit every row exactly, as with a latent variable for each.
        if self.target.size >= np.count_nonzero(weighting.weights) or mode.ran_away:
            return False
        loss = self.target.objective(weighting, prior=0)
        bends = np.diag(secant_curvature(loss, mode.z, np.diag(np.spacing(mode.z) / MAX_ROUNDING)))
        return bool(np.any(np.isfinite(bends) & (bends > 1)))

    def start(self, weighting: Weighting, num_chains: int, rng: np.random.Generator) -> Chains:
        """Chains round the modes if those are typical of the posterior, else at the starts."""
        objective, size = self.target.objective(weighting), self.target.size
        found = self.find_modes(weighting) if size <= MAX_MODE_SIZE else []
        if found and all(mode.ran_away for mode in found):
            self._refuse_runaway()
        if found and self._is_lost_in_rounding(weighting, found[0]):
            self._refuse_rounding()
        is_unbounded = any(mode.ran_away for mode in found)
        best, accept_prob = (
            found[0] if found else None,
            self.target_accept_prob or USUAL_ACCEPT_PROB,
        )
        if (
            best
            and best.cov_root is not None
            and (is_unbounded or modes.is_typical(objective, best, rng))
        ):
            chains = _round_modes(objective, found, num_chains, rng)
            return Chains(chains, self._as_root(best.cov_root), accept_prob, best)
        if (guess := self._better_start(weighting)) is not None:
            widths = coordinate_widths(objective, guess)
            chains = [_near(objective, guess, widths, 0.1, rng) for _ in range(num_chains)]
            return Chains(chains, self._as_root(widths), accept_prob)
        starts = self.starts if weighting.adjustment is None else weighting.adjustment.centre
        chains = [Chain(z, 0.1) for z in np.resize(starts, (num_chains, size))]
        slopes = np.median([abs(objective(z)[1]) for z in self.starts], axis=0)
        cov_root = 1 / np.sqrt(np.clip(np.nan_to_num(slopes), 1, 1e16))
        return Chains(chains, self._as_root(cov_root), accept_prob)

    def _unstuck(self, weighting: Weighting, ensemble: Chains, rng: np.random.Generator) -> Chains:
        """A fresh start, if chains carried over from another posterior have missed the mass."""
        if not self.guesses or weighting.adjustment is not None:
            return ensemble
        objective = self.target.objective(weighting)
        bar = min(objective(chain.z)[0] for chain in ensemble.chains)
        bar -= _NEGLIGIBLE + self.target.size
        if not any(objective(guess)[0] < bar for guess in self.guesses):
            return ensemble
        fresh = self.start(weighting, len(ensemble.chains), rng)
        # The neck of a funnel is lower still, and holds no mass.
        return ensemble if fresh.mode is None else fresh

    def advance(
        self,
        weighting: Weighting,
        ensemble: Chains,
        steps: int,
        rng: np.random.Generator,
        *,
        tune: bool = False,
        on_steps: Callable[[int], Any] = lambda count: None,
    ) -> tuple[Chains, list[ChainDraws]]:
        aim = ensemble.accept_prob if tune else None
        tasks = [
            ChainTask(chain, ensemble.cov_root, steps, new_seed(rng), aim)
            for chain in ensemble.chains
        ]
        paths = self.workers.map(partial(self.nuts.run, weighting), tasks, on_steps=on_steps)
        return ensemble._replace(chains=[path.end for path in paths]), paths

    def warm(
        self,
        weighting: Weighting,
        ensemble: Chains,
        steps: int,
        rng: np.random.Generator,
        on_steps: Callable[[int], Any] = lambda count: None,
        *,
        is_fresh: bool = False,
    ) -> Chains:
        """Adapt the scale and the step size, for at most `steps` steps.

        Unless they are fresh from `start`, chains that are stuck far from the mass start again.
        """
        ensemble = ensemble if is_fresh else self._unstuck(weighting, ensemble, rng)
        advance = partial(self.advance, weighting, rng=rng, tune=True, on_steps=on_steps)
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
        weighting: Weighting,
        rng: np.random.Generator,
        *,
        num_samples: int,
        num_warmup: int = 200,
        num_chains: int = 1,
        near: Chains | None = None,
        label: str | None = None,
    ) -> Draws:
        """Draws from one posterior, starting from the chains `near` a similar one, if given.

        Ctrl-C raises `Interrupted`, with any draws that have been made.
        """
        ensemble = self.start(weighting, num_chains, rng) if near is None else near
        ensemble = ensemble._replace(chains=(ensemble.chains * num_chains)[:num_chains])
        with self.workers.bar(label, num_chains * (num_warmup + num_samples)) as bar:
            try:
                ensemble = self.warm(
                    weighting, ensemble, num_warmup, rng, bar.update, is_fresh=near is None
                )
            except Interrupted:
                raise Interrupted from None
            try:
                ensemble, paths = self.advance(
                    weighting, ensemble, num_samples, rng, on_steps=bar.update
                )
            except Interrupted as stop:
                raise Interrupted(salvage(stop.made, ensemble)) from None
        draws = stack(paths, ensemble)
        mode = ensemble.mode if near is None else None
        self.check_stayed(weighting, draws.flat, draws.statistics, mode)
        if np.spacing(abs(draws.statistics["potential_energy"]).min()) > MAX_ROUNDING:
            self._refuse_rounding()
        return draws

    def sample_prior(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws from the prior, and minus its log density at each."""
        draws = self.sample(Weighting(np.zeros(self.target.num_rows)), rng, num_samples=count)
        return draws.flat, draws.statistics["potential_energy"].ravel()

    def check_stayed(
        self,
        weighting: Weighting,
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
        objective, lowest = self.target.objective(weighting), z[np.argmin(energy)]
        if self.target.size > MAX_MODE_SIZE:
            is_lost = modes.is_bottomless(objective, lowest)
        else:
            bottom = modes.find_mode(objective, lowest)
            is_lost = bottom.ran_away or (fell and bottom.cov_root is None)
        if is_lost:
            self._refuse_runaway()

    def cut_off_notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        """A notice if chains diverged against a place where the falling loss stops being finite."""
        if not draws.statistics["diverging"].any() or self.target.size > MAX_MODE_SIZE:
            return []
        objective = self.target.objective(weighting)
        lowest = draws.flat[np.argmin(draws.statistics["potential_energy"])]
        beyond = modes.undefined_below(objective, modes.descend(objective, lowest, None)[0])
        # A wall that the draws never came near cuts nothing off.
        if beyond is None or np.any(abs(beyond - lowest) > np.ptp(draws.flat, axis=0)):
            return []
        beyond = beyond if weighting.adjustment is None else weighting.adjustment(beyond)
        # In the neck of a funnel it is the prior that underflows, and not the loss.
        if np.isfinite(self.target.objective(Weighting(weighting.weights), prior=0)(beyond)[0]):
            return []
        return [f"The posterior is cut off. {describe_undefined(self.target, beyond)}"]

    def _refuse_runaway(self) -> NoReturn:
        raise ValueError(
            f"The posterior is improper: the total loss at {[s.name for s in self.target.sites]} "
            "falls without bound, faster than the prior rises, and the chains ran away. Scores do "
            "this when a scale can shrink to 0 on too few rows or on tied rows. Bound the scale "
            "away from 0 in its prior, add rows, or use a loss or rule that is bounded below."
        )

    def _refuse_rounding(self) -> NoReturn:
        raise LostInRounding(
            "The posterior is lost in the rounding of 64-bit floats: it is narrower than the last "
            "digit of a parameter, or the total loss is so large that a change of one nat does not "
            f"show. {CENTRE_OR_RESCALE} If the loss is in large units, lower eta, or let "
            "eta=gb.Sandwich() choose it."
        )


def _rank(mode: Mode) -> tuple[bool, float]:
    return mode.cov_root is None, mode.value


def _near(
    objective: Objective, z: np.ndarray, cov_root: Any, step_size: float, rng: np.random.Generator
) -> Chain:
    """A chain that starts one random step from `z`, unless that step ends somewhere improbable."""
    moved = z + stretch(cov_root, rng.normal(size=len(z)))
    is_near = 0 <= objective(moved)[0] - objective(z)[0] < _NEGLIGIBLE + len(z)
    return Chain(moved if is_near else z, step_size)


def _round_modes(
    objective: Objective, found: list[Mode], num_chains: int, rng: np.random.Generator
) -> list[Chain]:
    """Chains keep to their own modes, so that R-hat can tell of them, unless those hold no mass."""
    massive = [mode for mode in found if mode.log_mass > found[0].log_mass - _NEGLIGIBLE]
    chosen, step_size = (massive * num_chains)[:num_chains], len(found[0].z) ** -0.25
    return [_near(objective, mode.z, mode.cov_root, step_size, rng) for mode in chosen]
