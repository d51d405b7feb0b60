"""Metropolis with independent proposals where a posterior is nearly normal, and otherwise NUTS."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.engine import Draws, Engine, Follower
from genbayes._sampling.metropolis.attempt import Attempt
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.following import ProposalFollower
from genbayes._sampling.metropolis.health import health
from genbayes._sampling.metropolis.proposal import Proposal, is_crowded
from genbayes._sampling.search import modes
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import NEGLIGIBLE
from genbayes._sampling.workers import in_background


@dataclass(frozen=True)
class Metropolis(Engine):
    """`fallback` takes over, on this engine's starts and workers, if the proposals do not serve."""

    fallback: Engine

    health = staticmethod(health)

    @property
    def other(self) -> Engine:
        return replace(self.fallback, starts=self.starts, workers=self.workers)

    def compile_ahead(self) -> None:
        target, origin = self.target, np.zeros((1, self.target.size))
        if is_crowded(target.size, target.num_rows):
            return self.other.compile_ahead()
        return in_background(Energies(target, Weighting(np.ones(target.num_rows)), origin), origin)

    def laplace(
        self, weighting: Weighting, found: list[Mode], rng: np.random.Generator
    ) -> Proposal | None:
        """The normal at the best mode, if the mass lies there and the search has found no rival.

        A pit with no bottom is no rival. A chain that falls into one sticks, and NUTS judges it.
        """
        if not found or (best := found[0]).cov_root is None:
            return None
        # A descent that ends with no curvature, as on a plateau, has only its height to go by.
        gaps = [
            m.value - best.value if m.cov_root is None else best.log_mass - m.log_mass
            for m in found
            if not m.ran_away and best.distance(m.z) > 1
        ]
        is_alone = all(gap > NEGLIGIBLE for gap in gaps)
        if is_alone and modes.is_typical(self.target.objective(weighting), best, rng):
            return Proposal.around(best.z, best.cov_root)
        return None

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
        found: list[Mode] | None = None,
    ) -> Draws:
        options: Any = {"num_samples": num_samples, "num_chains": num_chains, "label": label}
        fall_back = partial(self.other.sample, weighting, rng, num_warmup=num_warmup, **options)
        if not (near is None or isinstance(near, Proposal)):
            return fall_back(near=near)
        found = self.starts.usable_modes(weighting) if found is None else found
        (own_rng,) = rng.spawn(1)
        laplace = self.laplace(weighting, found, own_rng)
        if laplace and (draws := Attempt(self, weighting, own_rng, **options).run(laplace)):
            return draws._replace(mode=found[0])
        return fall_back(found=found)

    def refit(self, weighting: Weighting, rng: np.random.Generator, **options: Any) -> Draws:
        near = options.pop("near", None)
        if not (near is None or isinstance(near, Proposal)):
            return self.other.refit(weighting, rng, near=near, **options)
        # The warm-up that was asked for assumed a warm start, which the fallback would not have.
        options.pop("num_warmup", None)
        if near is not None:
            centre = modes.descend(self.target.objective(weighting), near.centre, near.cov_root)[0]
            if not self.starts.has_far_better_guess(weighting, [centre]):
                attempt = Attempt(self, weighting, rng, **options)
                if draws := attempt.run(Proposal.around(centre, near.cov_root)):
                    return draws
        return self.sample(weighting, rng, **options)

    def follow(self, weighting: Weighting, rng: np.random.Generator) -> Follower:
        return ProposalFollower(self, weighting, rng)

    def notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        return self.other.notices(weighting, draws)
