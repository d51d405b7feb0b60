"""One try at sampling a posterior by independent proposals, which may turn out not to serve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from genbayes._model.weighting.objective import Objective, Weighting
from genbayes._sampling.engine import Draws, Engine, is_salvaged
from genbayes._sampling.metropolis import chains, cubic
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.chains import BURN_IN, MAX_THINNING, Proposed, Walk
from genbayes._sampling.metropolis.health import MAX_ERROR
from genbayes._sampling.metropolis.proposal import REFINEMENTS, Proposal
from genbayes._sampling.search.convergence import TINY
from genbayes._sampling.search.whitening import far_points
from genbayes._sampling.workers import Interrupted

# A pilot has this many proposals. They are refined, unless they need as little thinning as this.
_PILOT, _LIGHT_THINNING = 256, 1.9
# Chains go on, longer by this factor each time, until every effective size is this share of the
# draws. Fewer draws than the last number could not show that, so so many are always made.
_GROWTH, _EFFICIENCY, _FEWEST_DRAWS = 1.3, 0.85, 500
# A cubic is tried if a stretch of exact draws would compute this many numbers, in about a second,
# and if it needs under one gradient for this many draws.
_COSTLY, _DRAWS_PER_GRADIENT = 1e8, 12
# This share of the proposals, those of least density, may lie where the loss overflows.
_UNLIKELY = 0.02
# A long chain is made in stretches of this many draws, so that few proposals are held at once.
_STRETCH = 4096

Evaluate = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Attempt:
    """The posterior to sample, and the draws that are wanted. Each step gives None if it fails."""

    engine: Engine
    weighting: Weighting
    rng: np.random.Generator
    num_samples: int
    num_chains: int = 1
    label: str | None = None

    def run(self, proposal: Proposal) -> Draws | None:
        target, total = self.engine.target, self.num_samples * self.num_chains
        energies = Energies(target, self.weighting, far_points(proposal.centre, proposal.cov_root))
        objective = target.objective(self.weighting)
        is_cheap = _DRAWS_PER_GRADIENT * cubic.num_gradients(target.size) < total
        pays = is_cheap and energies.cost * min(total, _STRETCH) > _COSTLY
        if pays and (draws := self._on_cubic(objective, energies, proposal)):
            return draws
        best = proposal, self._pilot(energies, proposal)
        for _ in range(REFINEMENTS):
            if best[1] > _LIGHT_THINNING:
                proposal = proposal.matched(objective, self.rng)
                best = min(best, (proposal, self._pilot(energies, proposal)), key=lambda x: x[1])
        if best[1] > MAX_THINNING or (guarded := best[0].with_tails(energies)) is None:
            return None
        return self._draws(energies, guarded, best[1])

    def _on_cubic(self, objective: Objective, exact: Energies, proposal: Proposal) -> Draws | None:
        # Far out, a cubic means nothing. A heavy tail already spoils it at the furthest draws.
        proposal = proposal._replace(tails=0 * proposal.tails, t_share=0)
        stand_in = cubic.Cubic.through(objective, proposal)
        if (thinning := self._pilot(stand_in, proposal)) > MAX_THINNING:
            return None
        try:
            draws = self._draws(stand_in, proposal, thinning)
        except Interrupted:
            # The error of these draws is not yet known.
            raise Interrupted from None
        if draws is None:
            return None
        # An error of 0 would say that the draws are exact.
        error = max(stand_in.error(exact, draws.flat), TINY)
        draws.statistics["approximation_error"][:] = error
        return draws if error < MAX_ERROR else None

    def _propose(self, proposal: Proposal, count: int) -> Proposed:
        u, thresholds = proposal.draw(self.rng, count), -self.rng.exponential(size=count)
        return Proposed(proposal.position(u), proposal.log_density(u), thresholds)

    def _pilot(self, energies: Evaluate, proposal: Proposal) -> float:
        """The thinning that this proposal seems to need."""
        z, log_density, _ = self._propose(proposal, _PILOT)
        return chains.thinning_for(chains.log_weights(energies(z), log_density))

    def _draws(self, energies: Evaluate, proposal: Proposal, thinning: float) -> Draws | None:
        """The chains, made one stretch after another."""
        # Among many coordinates, some effective size will be measured low by chance.
        thinning = max(thinning, np.log10(len(proposal.centre)))
        total = max(self.num_samples, -(-_FEWEST_DRAWS // self.num_chains))
        count = -(-total // (repeats := -(-total // _STRETCH)))
        steps = repeats * self.num_chains * _length(thinning, count)
        made: list[list[Walk]] = []
        with self.engine.workers.bar(self.label, steps) as bar:
            try:
                for _ in range(repeats):
                    if not (
                        walks := self._stretch(energies, proposal, thinning, count, bar.update)
                    ):
                        return None
                    made.append(walks)
            except KeyboardInterrupt as stop:
                made = made or [getattr(stop, "made", None) or []]
                raise Interrupted(self._stacked(made, proposal) if made[0] else None) from None
        return self._stacked(made, proposal)

    def _stretch(
        self, energies: Evaluate, proposal: Proposal, thinning: float, count: int, on_steps: Any
    ) -> list[Walk] | None:
        """`count` draws of each chain, which goes on until thinning leaves them independent."""
        proposed = [self._propose(proposal, 0)] * self.num_chains
        found = [np.zeros(0)] * self.num_chains
        while thinning < _GROWTH * MAX_THINNING:
            length = _length(thinning, count) - len(found[0])
            more = [self._propose(proposal, length) for _ in proposed]
            proposed = list(map(chains.joined, proposed, more, strict=True))
            try:
                new = self.engine.workers.map(energies, [one.z for one in more], on_steps=on_steps)
            except Interrupted as stop:
                raise Interrupted(
                    _salvaged(proposed, _longer(found, stop.made), thinning)
                ) from None
            if not _is_close(proposed, found := _longer(found, new)):
                return None
            walks = [chains.walk(*one, count) for one in zip(proposed, found, strict=True)]
            if chains.efficiency(walks) > _EFFICIENCY:
                return walks
            thinning *= _GROWTH
        return None

    def _stacked(self, made: list[list[Walk]], proposal: Proposal) -> Draws:
        """The stretches' draws under ArviZ's names, of which some mean something only for NUTS."""
        walks = list(map(chains.joined, *made, strict=True))
        count = min(self.num_samples, *(len(one.z) for one in walks))
        parts = zip(*walks, strict=True)
        z, energy, steps, moves = (np.stack([x[:count] for x in by_chain]) for by_chain in parts)
        statistics = {
            "energy": energy,
            "acceptance_rate": moves / steps,
            "n_steps": steps,
            "diverging": np.zeros(steps.shape, bool),
            "step_size": np.full(steps.shape, np.nan),
            "lp": -energy,
            "approximation_error": np.zeros(steps.shape),
        }
        return Draws(type(self.engine), z, statistics, proposal.cov_root, warm_start=proposal)


def _length(thinning: float, count: int) -> int:
    """How many steps make `count` draws."""
    return BURN_IN + int(np.ceil(thinning * count))


def _longer(old: list[np.ndarray], new: list[Any]) -> list[np.ndarray]:
    """Each chain's energies, with its new ones if it has any."""
    return [a if b is None else np.r_[a, b] for a, b in zip(old, new, strict=True)]


def _salvaged(proposed: list[Proposed], found: list[np.ndarray], thinning: float) -> list[Walk]:
    """The draws of the interrupted chains that are worth keeping."""
    counts = [int((len(energy) - BURN_IN) / thinning) for energy in found]
    begun = zip(proposed, found, counts, strict=True)
    return [chains.walk(*one) for one in begun if is_salvaged(one[2], counts)]


def _is_close(proposed: list[Proposed], found: list[np.ndarray]) -> bool:
    """Whether no weight is too great, and the energy is defined at all the likelier proposals.

    A wall in the posterior is left to NUTS, which reports it.
    """
    density, energy = np.concatenate([one.log_density for one in proposed]), np.concatenate(found)
    if not np.isfinite(energy[density > np.quantile(density, _UNLIKELY)]).all():
        return False
    return chains.thinning_for(chains.log_weights(energy, density)) <= MAX_THINNING
