"""Metropolis with independent proposals where a posterior is nearly normal, and otherwise NUTS."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from genbayes._model.target import Objective, Weighting
from genbayes._sampling.engine import Draws, Engine, Follower
from genbayes._sampling.metropolis.attempt import Attempt
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.health import health
from genbayes._sampling.metropolis.proposal import Proposal
from genbayes._sampling.search import modes
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import NEGLIGIBLE
from genbayes._sampling.workers import in_background

# With d parameters and under d² over this many rows, a posterior is seldom near enough to normal.
_CROWDED = 4


@dataclass(frozen=True)
class Metropolis(Engine):
    """`fallback` takes over, on this engine's starts and workers, if the proposals do not serve."""

    fallback: Engine

    health = staticmethod(health)

    @property
    def _other(self) -> Engine:
        return replace(self.fallback, starts=self.starts, workers=self.workers)

    def compile_ahead(self) -> None:
        target, origin = self.target, np.zeros((1, self.target.size))
        if target.size**2 > _CROWDED * target.num_rows:
            return self._other.compile_ahead()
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
        found: list[Mode] | None = None,
    ) -> Draws:
        options: Any = {"num_samples": num_samples, "num_chains": num_chains, "label": label}
        fall_back = partial(self._other.sample, weighting, rng, num_warmup=num_warmup, **options)
        if not (near is None or isinstance(near, Proposal)):
            return fall_back(near=near)
        found = self.starts.usable_modes(weighting) if found is None else found
        (own_rng,) = rng.spawn(1)
        if _is_lone_mode(self.target.objective(weighting), found, own_rng):
            assert found[0].cov_root is not None
            attempt = Attempt(self, weighting, own_rng, **options)
            if draws := attempt.run(Proposal.around(found[0].z, found[0].cov_root)):
                return draws._replace(mode=found[0])
        return fall_back(found=found)

    def refit(self, weighting: Weighting, rng: np.random.Generator, **options: Any) -> Draws:
        near = options.pop("near", None)
        if not (near is None or isinstance(near, Proposal)):
            return self._other.refit(weighting, rng, near=near, **options)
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
        return self._other.follow(weighting, rng)

    def notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        return self._other.notices(weighting, draws)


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
