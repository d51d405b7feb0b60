"""The points that a search starts from, the modes below them, and posteriors that have none."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from genbayes._model.refusals import describe_undefined
from genbayes._model.target import Target
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.search import modes
from genbayes._sampling.search.convergence import CENTRE_OR_RESCALE, MAX_ROUNDING
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.whitening import inverse_of, secant_curvature

# Past this many parameters, a mode with its curvature costs more than it saves. Beside a matrix of
# data that is as large as that curvature, the limit is the second.
MAX_MODE_SIZE, MAX_DENSE_ON_LARGE_DATA = 200, 2_000
# A place that is this many nats less probable than another holds no mass beside it.
NEGLIGIBLE = 10
# Descents find the height of a mode to about this many nats.
_SAME_HEIGHT = 0.02
# A draw this many nats below the mode shows that the mode was not the lowest point.
_BELOW_MODE = 5
# Chance seldom widens a sketch's posterior by this factor, even under a kinked loss.
_FAR_WIDER = 2


class LostInRounding(ValueError):
    """Floating point cannot follow the posterior at this rate."""


@dataclass(frozen=True)
class Starts:
    """Random `points` near 0, and `guesses` from the prior and the data if they may help."""

    target: Target
    points: np.ndarray
    guesses: tuple[np.ndarray, ...] = ()

    def find_modes(self, weighting: Weighting) -> list[Mode]:
        """The minimum below each start and each promising guess, with the best true one first.

        On very many rows, a sketch of them leads the way if it shows one mode and nothing else,
        and all the rows do not make that much narrower. If they do, it has missed some that matter.
        """
        if not self.guesses and (sketch := self.target.sketch(weighting.weights)) is not None:
            best, *others = self._search(weighting._replace(weights=sketch))
            if best.cov_root is not None and all(best.distance(mode.z) < 1 for mode in others):
                mode = modes.find_mode_near(self.target.objective(weighting), best)
                if mode.cov_root is not None and not _is_far_wider(best.cov_root, mode.cov_root):
                    return [mode]
        return self._search(weighting)

    def _search(self, weighting: Weighting) -> list[Mode]:
        objective = self.target.objective(weighting)
        if weighting.adjustment is not None:
            # A curvature adjustment is fitted to one mode, and would misplace any other.
            return [modes.find_mode(objective, weighting.adjustment.centre)]
        found = [modes.find_mode(objective, self.points[0])]
        # With neither a minimum nor a pit, this is a funnel or a ridge, from any start.
        for start in self.points[1:] if found[0].cov_root is not None or found[0].ran_away else ():
            known = found[0]
            if known.cov_root is not None:
                z, value = modes.descend(objective, start, known.cov_root)
                if known.is_reached_at(z, value):
                    found.append(Mode(z, max(value, known.value), known.cov_root))
                    continue
                start = z
            found.append(modes.find_mode(objective, start))
        for guess in self.guesses:
            found += self._new_modes(weighting, guess, found)
        return sorted(found, key=_true_and_lowest)

    def _new_modes(self, weighting: Weighting, guess: np.ndarray, found: list[Mode]) -> list[Mode]:
        """The mode below a guess, if it adds to those found. Most are dismissed by a descent."""
        energy, loss = (self.target.objective(weighting, prior=prior) for prior in (1, 0))
        best, z = min(found, key=_true_and_lowest), modes.descend(energy, guess, None)[0]
        if best.cov_root is None:
            # Every descent ends in a funnel's neck, so only a better fit to the data counts.
            is_new = best.ran_away or loss(z)[0] < loss(best.z)[0] - NEGLIGIBLE
        else:
            z, value = modes.descend(energy, z, best.cov_root)
            is_known = any(mode.is_reached_at(z, value) for mode in found)
            is_new = value < best.value + NEGLIGIBLE and not is_known
        if not is_new or (mode := modes.find_mode(energy, z)).ran_away:
            return []
        # A mode of the very same height is a relabelling, and would only split the chains.
        return [] if any(abs(mode.value - m.value) < _SAME_HEIGHT for m in found) else [mode]

    def better_start(self, weighting: Weighting) -> np.ndarray | None:
        """A guess that fits the data far better than the place to which the starts descend."""
        if not self.guesses or weighting.adjustment is not None:
            return None
        energy, loss = (self.target.objective(weighting, prior=prior) for prior in (1, 0))
        best = min([self.points[0], *self.guesses], key=lambda z: energy(z)[0])
        reached = modes.descend(energy, self.points[0], None)[0]
        return best if loss(best)[0] < loss(reached)[0] - NEGLIGIBLE - len(best) else None

    def _is_lost_in_rounding(self, weighting: Weighting, mode: Mode) -> bool:
        """Whether the posterior round this mode is too narrow for 64-bit floats to follow."""
        if mode.cov_root is not None:
            return mode.is_lost_in_rounding
        # The neck of a funnel is too narrow as well, but holds no mass. The prior makes that neck,
        # or else a loss that can fit every row exactly, as with a latent variable for each.
        if self.target.size >= np.count_nonzero(weighting.weights) or mode.ran_away:
            return False
        loss = self.target.objective(weighting, prior=0)
        bends = np.diag(secant_curvature(loss, mode.z, np.diag(np.spacing(mode.z) / MAX_ROUNDING)))
        return bool(np.any(np.isfinite(bends) & (bends > 1)))

    def usable_modes(self, weighting: Weighting) -> list[Mode]:
        """The modes to start chains from, or none if the model is too large to seek them.

        It is an error if they show that the posterior is improper, or lost in rounding.
        """
        size, data = self.target.size, self.target.traced.constants
        is_cheap = size <= min(MAX_DENSE_ON_LARGE_DATA, self.target.num_rows) and any(
            x.ndim > 1 and x.size >= size**2 for x in data
        )
        found = self.find_modes(weighting) if size <= MAX_MODE_SIZE or is_cheap else []
        if found and all(mode.ran_away for mode in found):
            self._refuse_runaway()
        if found and self._is_lost_in_rounding(weighting, found[0]):
            self.refuse_rounding()
        if found and found[0].cov_root is not None:
            found = found + modes.spike_beside(self.target.objective(weighting), found[0])
        return sorted(found, key=_true_and_lowest)

    def has_far_better_guess(self, weighting: Weighting, positions: list[np.ndarray]) -> bool:
        """Whether some guess is far more probable than any of these positions of chains."""
        if not self.guesses or weighting.adjustment is not None:
            return False
        objective = self.target.objective(weighting)
        to_beat = min(objective(z)[0] for z in positions) - (NEGLIGIBLE + self.target.size)
        return any(objective(guess)[0] < to_beat for guess in self.guesses)

    def check_stayed(
        self,
        weighting: Weighting,
        z: np.ndarray,
        energy: np.ndarray,
        is_stuck: bool,
        mode: Mode | None = None,
    ) -> None:
        """Refuse draws from a chain that has left its `mode` for a pit with no bottom."""
        fell = mode is not None and energy.min() < mode.value - _BELOW_MODE
        # In equilibrium the energy has an sd of about √(size / 2), so this range is far too wide.
        has_drifted = energy.min() < modes.RUNAWAY or np.ptp(energy) > 100 + 10 * self.target.size
        if not (fell or is_stuck or has_drifted):
            return
        objective, lowest = self.target.objective(weighting), z[np.argmin(energy)]
        if self.target.size > MAX_MODE_SIZE:
            is_lost = modes.is_bottomless(objective, lowest)
        else:
            bottom = modes.find_mode(objective, lowest)
            is_lost = bottom.ran_away or (fell and bottom.cov_root is None)
        if is_lost:
            self._refuse_runaway()

    def cut_off_notices(self, weighting: Weighting, z: np.ndarray, energy: np.ndarray) -> list[str]:
        """A notice if the draws press against a place where the loss stops being finite."""
        if self.target.size > MAX_MODE_SIZE:
            return []
        objective, lowest = self.target.objective(weighting), z[np.argmin(energy)]
        beyond = modes.undefined_below(objective, modes.descend(objective, lowest, None)[0])
        # A wall that the draws never came near cuts nothing off.
        if beyond is None or np.any(abs(beyond - lowest) > np.ptp(z, axis=0)):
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

    def refuse_rounding(self) -> NoReturn:
        of_scores = (
            " A score also does this when a scale shrinks to 0 round a few rows: then bound the "
            "scale away from 0 in its prior."
        ) * any(site.kind == "score" for site in self.target.sites)
        raise LostInRounding(
            "The posterior is lost in the rounding of 64-bit floats: it is narrower than the last "
            "digit of a parameter, or the total loss is so large that a change of one nat does not "
            f"show. {CENTRE_OR_RESCALE} If the loss is in large units, lower eta, or let "
            f"eta=gb.Sandwich() choose it.{of_scores}"
        )


def _is_far_wider(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the first root of a covariance is far wider than the second in some direction."""
    return bool(np.linalg.norm(inverse_of(second) @ first, 2) > _FAR_WIDER)


def _true_and_lowest(mode: Mode) -> tuple[bool, float]:
    return mode.cov_root is None, mode.value
