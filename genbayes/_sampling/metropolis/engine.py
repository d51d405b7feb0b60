"""Metropolis with independent proposals where a posterior is nearly normal, and otherwise NUTS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from genbayes._model.target import Objective, Weighting
from genbayes._sampling.engine import Draws, Engine, Follower
from genbayes._sampling.metropolis import chains, cubic
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.chains import BURN_IN, MAX_THINNING, Proposed, Walk
from genbayes._sampling.metropolis.health import MAX_ERROR, health
from genbayes._sampling.metropolis.proposal import Proposal
from genbayes._sampling.nuts.engine import Nuts
from genbayes._sampling.nuts.kernel import Kernel
from genbayes._sampling.search import modes
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import NEGLIGIBLE
from genbayes._sampling.search.whitening import far_points
from genbayes._sampling.workers import Interrupted, in_background

# A pilot has this many proposals. The proposal is refined, at most so often, unless a pilot already
# needs as little thinning as this.
_PILOT, _REFINEMENTS, _LIGHT_THINNING = 256, 2, 1.9
# A proposal that must spend more than this share in the tails is no guide to the posterior.
_MOST_IN_TAILS = 0.4
# Chains go on, longer by this factor each time, until every effective size is this share of the
# draws. Fewer draws than the last number could not show that, so so many are always made.
_GROWTH, _EFFICIENCY, _FEWEST_DRAWS = 1.3, 0.85, 500
# A cubic is tried if exact draws would compute this many numbers, which takes about a second, and
# if it needs under one gradient for this many draws.
_COSTLY, _DRAWS_PER_GRADIENT = 1e8, 12
# This share of the proposals, those of least density, may lie where the loss overflows.
_UNLIKELY = 0.02
# With d parameters and under d² over this many rows, a posterior is seldom near enough to normal.
_CROWDED = 4

Evaluate = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Metropolis(Engine):
    """`kernel` is that of the NUTS which takes over if the proposals do not serve."""

    kernel: Kernel

    health = staticmethod(health)

    @property
    def _nuts(self) -> Nuts:
        return Nuts(self.starts, self.workers, self.kernel, None, None)

    def compile_ahead(self) -> None:
        target, origin = self.target, np.zeros((1, self.target.size))
        if target.size**2 > _CROWDED * target.num_rows:
            return self._nuts.compile_ahead()
        target.traced.data  # noqa: B018 - both threads need this, so prepare it first
        return in_background(Energies(target, Weighting(np.ones(target.num_rows)), origin), origin)

    def sample(
        self,
        weighting: Weighting,
        rng: np.random.Generator,
        *,
        num_samples: int,
        num_warmup: int = 200,
        num_chains: int = 1,
        near: Any = None,
        label: str | None = None,
    ) -> Draws:
        options: Any = {"num_samples": num_samples, "num_chains": num_chains, "label": label}
        by_nuts = partial(self._nuts.sample, weighting, rng, num_warmup=num_warmup, **options)
        if not (near is None or isinstance(near, Proposal)):
            return by_nuts(near=near)
        found, (own_rng,) = self.starts.usable_modes(weighting), rng.spawn(1)
        if _is_lone_mode(self.target.objective(weighting), found, own_rng):
            assert found[0].cov_root is not None
            attempt = _Attempt(self, weighting, own_rng, **options)
            if draws := attempt.run(Proposal.around(found[0].z, found[0].cov_root)):
                return draws._replace(mode=found[0])
        return by_nuts(found=found)

    def refit(self, weighting: Weighting, rng: np.random.Generator, **options: Any) -> Draws:
        near = options.pop("near", None)
        if not (near is None or isinstance(near, Proposal)):
            return self._nuts.refit(weighting, rng, near=near, **options)
        # The warm-up that was asked for assumed a warm start, which NUTS would not have.
        options.pop("num_warmup", None)
        if near is not None:
            centre = modes.descend(self.target.objective(weighting), near.centre, near.cov_root)[0]
            if not self.starts.has_far_better_guess(weighting, [centre]):
                attempt = _Attempt(self, weighting, rng, **options)
                if draws := attempt.run(Proposal.around(centre, near.cov_root)):
                    return draws
        return self.sample(weighting, rng, **options)

    def follow(self, weighting: Weighting, rng: np.random.Generator) -> Follower:
        return self._nuts.follow(weighting, rng)

    def notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        return self._nuts.notices(weighting, draws)


def _is_lone_mode(objective: Objective, found: list[Mode], rng: np.random.Generator) -> bool:
    """Whether the mass lies round the best mode, and the search has found no rival to it.

    A pit with no bottom is no rival. A chain that falls into one sticks, and NUTS then judges it.
    """
    if not found:
        return False
    best, others = found[0], [m for m in found if not m.ran_away and found[0].distance(m.z) > 1]
    # A descent that ends with no curvature, as on a plateau, has only its height to go by.
    gaps = [
        m.value - best.value if m.cov_root is None else best.log_mass - m.log_mass for m in others
    ]
    return all(gap > NEGLIGIBLE for gap in gaps) and modes.is_typical(objective, best, rng)


@dataclass(frozen=True)
class _Attempt:
    """One try at sampling a posterior by independent proposals. Its steps give None on failing."""

    engine: Metropolis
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
        pays = is_cheap and energies.cost * total > _COSTLY
        if pays and (draws := self._on_cubic(objective, energies, proposal)):
            return draws
        best = proposal, self._pilot(energies, proposal)
        for _ in range(_REFINEMENTS):
            if best[1] > _LIGHT_THINNING:
                proposal = proposal.matched(objective, self.rng)
                best = min(best, (proposal, self._pilot(energies, proposal)), key=lambda x: x[1])
        if best[1] > MAX_THINNING:
            return None
        proposal = best[0].with_tails(energies)
        if not proposal.tails.sum() < _MOST_IN_TAILS:
            return None
        # Among many coordinates, some effective size will be measured low by chance.
        return self._draws(energies, proposal, max(best[1], np.log10(target.size)))

    def _on_cubic(self, objective: Objective, exact: Energies, proposal: Proposal) -> Draws | None:
        # Far out, a cubic means nothing. That the posterior has no mass there shows in its error.
        proposal = proposal._replace(tails=0 * proposal.tails, t_share=0)
        stand_in = cubic.Cubic.through(objective, proposal)
        thinning = self._pilot(stand_in, proposal)
        if thinning > MAX_THINNING or not (draws := self._draws(stand_in, proposal, thinning)):
            return None
        error = max(stand_in.error(exact, draws.flat), np.finfo(float).eps)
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
        """Chains that are thinned until their draws are nearly independent."""
        count = max(self.num_samples, -(-_FEWEST_DRAWS // self.num_chains))
        proposed = [self._propose(proposal, 0)] * self.num_chains
        found = [np.zeros(0)] * self.num_chains
        while thinning < _GROWTH * MAX_THINNING:
            length = BURN_IN + int(np.ceil(thinning * count)) - len(found[0])
            more = [self._propose(proposal, length) for _ in proposed]
            pairs = zip(proposed, more, strict=True)
            proposed = [Proposed(*map(np.concatenate, zip(*p, strict=True))) for p in pairs]
            try:
                found = _joined(found, self._evaluate(energies, [one.z for one in more]))
            except Interrupted as stop:
                walks = _salvaged(proposed, _joined(found, stop.made), thinning)
                raise Interrupted(self._stacked(walks, proposal) if walks else None) from None
            if not _is_close(proposed, found):
                return None
            walks = [chains.walk(*one, count) for one in zip(proposed, found, strict=True)]
            if chains.efficiency(walks) > _EFFICIENCY:
                return self._stacked(walks, proposal)
            thinning *= _GROWTH
        return None

    def _evaluate(self, energies: Evaluate, points: list[np.ndarray]) -> list[np.ndarray]:
        workers = self.engine.workers
        with workers.bar(self.label, sum(map(len, points))) as bar:
            return workers.map(energies, points, on_steps=bar.update)

    def _stacked(self, walks: list[Walk], proposal: Proposal) -> Draws:
        """The draws of the chains under ArviZ's names, of which some have no work to do here."""
        count = min(self.num_samples, *(len(one.z) for one in walks))
        z, energy, steps, moves = (
            np.stack([x[:count] for x in xs]) for xs in zip(*walks, strict=True)
        )
        statistics = {
            "energy": energy,
            "acceptance_rate": moves / steps,
            "n_steps": steps,
            "diverging": np.zeros(steps.shape, bool),
            "step_size": np.full(steps.shape, np.nan),
            "lp": -energy,
            "approximation_error": np.zeros(steps.shape),
        }
        return Draws(Metropolis, z, statistics, proposal.cov_root, warm_start=proposal)


def _joined(
    old: list[np.ndarray], new: list[np.ndarray | None] | list[np.ndarray]
) -> list[np.ndarray]:
    return [a if b is None else np.r_[a, b] for a, b in zip(old, new, strict=True)]


def _salvaged(proposed: list[Proposed], found: list[np.ndarray], thinning: float) -> list[Walk]:
    """The draws of interrupted chains, less any chain with under a tenth of the longest's."""
    counts = [int((len(energy) - BURN_IN) / thinning) for energy in found]
    begun = zip(proposed, found, counts, strict=True)
    return [chains.walk(*one) for one in begun if 10 * one[2] > max(*counts, 0)]


def _is_close(proposed: list[Proposed], found: list[np.ndarray]) -> bool:
    """Whether no weight is too great, and the energy is defined at all the likelier proposals.

    A wall in the posterior is left to NUTS, which reports it.
    """
    density, energy = np.concatenate([one.log_density for one in proposed]), np.concatenate(found)
    if not np.isfinite(energy[density > np.quantile(density, _UNLIKELY)]).all():
        return False
    return chains.thinning_for(chains.log_weights(energy, density)) <= MAX_THINNING
