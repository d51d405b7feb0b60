"""Several chains of NUTS on any posterior of one target: start, warm up, draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from genbayes._model.target import Target, Tempering
from genbayes._sampling import modes
from genbayes._sampling.keys import new_seed
from genbayes._sampling.modes import Mode
from genbayes._sampling.nuts import Chain, Leg, Nuts, Path
from genbayes._sampling.whitening import rescale, stretch
from genbayes._sampling.workers import Interrupted, Workers, in_background

# Past these sizes, a mode with its curvature and a dense scale cost more than they save.
MAX_MODE_SIZE = 200
MAX_DENSE_SIZE = 400
_LAST_TUNING = 75


class Ensemble(NamedTuple):
    """Chains that share a scale. `mode` is where they started, if they started at one."""

    chains: list[Chain]
    scale: np.ndarray
    mode: Mode | None = None


class Draws(NamedTuple):
    """Unconstrained draws and NUTS's statistics, each shaped (chain, draw, ...)."""

    z: np.ndarray
    statistics: dict[str, np.ndarray]
    ensemble: Ensemble

    @property
    def flat(self) -> np.ndarray:
        return self.z.reshape(-1, self.z.shape[-1])


def warmup_windows(steps: int, first: int) -> list[int]:
    """Growing windows, each of which ends in a new scale, then one that only tunes the step."""
    last = min(_LAST_TUNING, steps if steps < 20 else max(10, steps // 4))
    windows, left, length = [], steps - last, first
    while left > 0:
        windows.append(length if left >= 2.5 * length else left)
        left -= windows[-1]
        length = int(1.7 * length)
    return [*windows, last]


@dataclass(frozen=True)
class Sampler:
    nuts: Nuts
    workers: Workers
    starts: np.ndarray
    dense_mass: bool | None = None

    @property
    def target(self) -> Target:
        return self.nuts.target

    def on(self, target: Target) -> "Sampler":
        """The same sampler, for the same model with other data."""
        return replace(self, nuts=replace(self.nuts, target=target))

    def _as_scale(self, matrix: np.ndarray) -> np.ndarray:
        small = self.target.size <= MAX_DENSE_SIZE
        if small if self.dense_mass is None else self.dense_mass:
            return np.diag(matrix) if matrix.ndim == 1 else matrix
        return matrix if matrix.ndim == 1 else np.linalg.norm(matrix, axis=1)

    def compile_ahead(self) -> None:
        """Compile NUTS on another thread, while this one checks the model and finds its mode."""
        size = self.target.size
        self.target.traced.data  # noqa: B018 - both threads need this, so prepare it first
        leg = Leg(Chain(np.zeros(size), 1.0), self._as_scale(np.zeros(size)), 0, 0, False)
        run = partial(self.nuts.run, Tempering(np.ones(self.target.num_rows)))
        in_background(partial(self.workers.map, run), [leg])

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
        best = found[0] if found and found[0].scale is not None else None
        if best is None or not (is_unbounded or modes.is_typical(objective, best, rng)):
            starts = self.starts if tempering.warp is None else tempering.warp.centre
            points = np.resize(starts, (num_chains, size))
            slopes = np.median([abs(objective(z)[1]) for z in self.starts], axis=0)
            scale = 1 / np.sqrt(np.clip(np.nan_to_num(slopes), 1, 1e16))
            return Ensemble([Chain(z, 0.1) for z in points], self._as_scale(scale))

        # Chains keep to their own modes, so that R-hat can tell of them, unless those hold no mass.
        found = [m for m in found if m.log_mass > best.log_mass - 10]
        chains = []
        for mode in (found * num_chains)[:num_chains]:
            z = mode.z + stretch(mode.scale, rng.normal(size=size))
            near = 0 <= objective(z)[0] - mode.value < 10 + size
            chains.append(Chain(z if near else mode.z, size**-0.25))
        return Ensemble(chains, self._as_scale(best.scale), best)  # type: ignore[arg-type]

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
        legs = [Leg(chain, ensemble.scale, steps, new_seed(rng), tune) for chain in ensemble.chains]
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
            if ensemble.mode is not None and _is_standard_normal(paths):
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
                    tempering, ensemble, num_samples, rng, tune=False, on_steps=bar.update
                )
            except Interrupted as stop:
                raise Interrupted(_salvage(stop.made, ensemble)) from None
        draws = _stack(paths, ensemble)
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
        if (fell or stuck) and self.target.size <= MAX_MODE_SIZE:
            bottom = modes.find_mode(self.target.objective(tempering), z[np.argmin(energy)])
            if bottom.ran_away or (fell and bottom.scale is None):
                self._refuse_runaway()

    def _refuse_runaway(self) -> NoReturn:
        raise ValueError(
            f"The posterior is improper: the total loss at {[s.name for s in self.target.sites]} "
            "falls without bound, faster than the prior rises, and the chains ran away. Scores do "
            "this when a scale can shrink to 0 on too few rows or on tied rows. Bound the scale "
            "away from 0 in its prior, add rows, or use a loss or rule that is bounded below."
        )


def rewhiten(ensemble: Ensemble, paths: list[Path]) -> Ensemble:
    u, gradient = np.stack([p.u for p in paths]), np.stack([p.gradient for p in paths])
    # A step longer than this was making up for a scale that has now been mended.
    chains = [chain._replace(step_size=min(chain.step_size, 1.5)) for chain in ensemble.chains]
    return Ensemble(chains, rescale(ensemble.scale, u, gradient), ensemble.mode)


def _is_standard_normal(paths: list[Path]) -> bool:
    """Whether the whitened posterior is so nearly normal that more windows would add nothing."""
    misfit = np.mean([np.var(path.gradient - path.u, axis=0) for path in paths])
    return bool(misfit < 0.1 and not any(p.statistics["diverging"][10:].any() for p in paths))


def _salvage(made: list[Path | None], ensemble: Ensemble) -> Draws | None:
    """The draws of interrupted chains, less any that a small pool had hardly begun."""
    paths = [path for path in made if path is not None]
    longest = max((len(path.z) for path in paths), default=0)
    return _stack([p for p in paths if 10 * len(p.z) > longest], ensemble) if longest else None


def _stack(paths: list[Path], ensemble: Ensemble) -> Draws:
    count = min(len(path.z) for path in paths)
    ensemble = ensemble._replace(chains=[path.end for path in paths])
    statistics = {
        name: np.stack([path.statistics[name][:count] for path in paths])
        for name in paths[0].statistics
    }
    statistics["diverging"] = statistics["diverging"].astype(bool)
    statistics["num_steps"] = statistics["num_steps"].astype(int)
    statistics["step_size"] = np.repeat([[c.step_size] for c in ensemble.chains], count, axis=1)
    return Draws(np.stack([path.z[:count] for path in paths]), statistics, ensemble)
