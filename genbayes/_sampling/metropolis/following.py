"""A normal that follows a posterior as rows arrive, and whose draws carry importance weights."""

from dataclasses import dataclass, field

import numpy as np

from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.engine import Follower, Run
from genbayes._sampling.metropolis.batches import Energies
from genbayes._sampling.metropolis.chains import log_weights
from genbayes._sampling.metropolis.proposal import REFINEMENTS, Proposal, is_crowded
from genbayes._sampling.search.whitening import far_points
from genbayes._scoring.importance import effective_size, relative_weights

# Proposals serve while they are worth this share of their number, so this many stand for one draw.
_LEAST_EFFICIENCY, _PROPOSALS_PER_DRAW = 0.5, 1.5
# No chain would visit a place whose weight is this many nats below the greatest.
_WEIGHTLESS = 30


@dataclass
class ProposalFollower(Follower):
    """Where proposals do not serve, the `fallback` engine's chain takes over.

    A posterior changes its shape slowly. So it is only when the rows have doubled that the normal
    is matched to it anew, or that a chain is asked to give way to proposals.
    """

    fallback: Follower | None = None
    # The fitted normal, and the same with as many draws in its tails as the posterior needs.
    _normal: Proposal = field(init=False)
    _proposal: Proposal = field(init=False)
    _energies: Energies = field(init=False)
    _run: Run = field(init=False)
    _refinements_left: int = 0
    _probes_tails: bool = True
    _reviewed_at: float = 0.0

    def __post_init__(self) -> None:
        self._reviewed_at = self.weighting.weights.sum()
        found = [] if self._is_crowded else self.engine.starts.usable_modes(self.weighting)
        if laplace := self.engine.laplace(self.weighting, found, self.rng):
            self._propose_from(self._matched(laplace))
        else:
            self._fall_back()

    @property
    def _is_crowded(self) -> bool:
        return is_crowded(self.engine.target.size, int(np.count_nonzero(self.weighting.weights)))

    def _matched(self, proposal: Proposal) -> Proposal:
        objective = self.engine.target.objective(self.weighting, is_one_of_many=True)
        return proposal.matched(objective, self.rng)

    def _energies_near(self, proposal: Proposal) -> Energies:
        region = far_points(proposal.centre, proposal.cov_root)
        return Energies(self.engine.target, self.weighting, region)

    def _fall_back(self) -> None:
        self.fallback, self._probes_tails = self.engine.other.follow(self.weighting, self.rng), True

    def _propose_from(self, normal: Proposal, refinements: int = REFINEMENTS) -> None:
        """Go on with this normal, unless it misses the mass. Tails are probed until light."""
        energies = self._energies_near(normal)
        proposal = normal.with_tails(energies) if self._probes_tails else normal
        is_lost = self.engine.starts.has_far_better_guess(self.weighting, [normal.centre])
        if proposal is None or is_lost:
            self._fall_back()
            return
        self._normal, self._proposal, self._energies = normal, proposal, energies
        self._probes_tails = not np.array_equal(proposal.tails, normal.tails)
        self.fallback, self.made, self._refinements_left = None, (), refinements

    def _weighted(self, count: int) -> Run:
        proposal = self._proposal
        u = proposal.draw(self.rng, int(_PROPOSALS_PER_DRAW * count))
        z, log_density = proposal.position(u), proposal.log_density(u)
        # The heavy tails have no mean, so u is a control only as far as the normal drew it.
        controls = u * np.exp(-np.sum(u**2, 1) / 2 - log_density)[:, None]
        self.made += ((z, controls, log_weights(self._energies(z), log_density)),)
        z, controls, log_weight = map(np.concatenate, zip(*self.made, strict=True))
        is_weightless = ~(log_weight > log_weight.max() - _WEIGHTLESS)
        z[is_weightless], log_weight[is_weightless] = proposal.centre, -np.inf
        return Run(z, log_weight, controls, 1.0)

    def draw(self, count: int) -> Run:
        self._run = self.fallback.draw(count) if self.fallback else self._weighted(count)
        return self._run

    def has_restarted(self) -> bool:
        if self.fallback:
            return self.fallback.has_restarted()
        weights = relative_weights(self._run.log_weights)
        if effective_size(weights) > _LEAST_EFFICIENCY * len(weights):
            return False
        if self._refinements_left:
            self._probes_tails = True
            self._propose_from(self._matched(self._normal), self._refinements_left - 1)
        else:
            self._fall_back()
        return True

    def move(self, weighting: Weighting, weights: np.ndarray) -> None:
        self.weighting, total = weighting, weighting.weights.sum()
        if is_due := total > 2 * self._reviewed_at:
            self._reviewed_at = total
        survivors = self._run.z[weights > 0], weights[weights > 0]
        if self.fallback:
            if is_due and (normal := self._covering(*survivors)):
                self._propose_from(normal)
            else:
                self.fallback.move(weighting, weights)
        elif weights.any():
            normal = self._normal.moved_to(*survivors)
            self._propose_from(self._matched(normal) if is_due else normal)
        else:
            self._fall_back()

    def _covering(self, z: np.ndarray, weights: np.ndarray) -> Proposal | None:
        """A normal that serves everywhere that the chain has been, if there is one.

        Its own draws could not show a second mode or a tail that it misses.
        """
        if self._is_crowded or effective_size(weights) < 2 * z.shape[1]:
            return None
        try:
            root = np.linalg.cholesky(np.atleast_2d(np.cov(z.T, aweights=weights)))
        except np.linalg.LinAlgError:
            return None
        normal = self._matched(Proposal.around(np.average(z, 0, weights), root))
        log_density = normal.log_density(normal.whitened(z))
        ratios = relative_weights(log_weights(self._energies_near(normal)(z), log_density))
        # Over the posterior, the mean ratio times its mean inverse is 1 over the efficiency.
        means = np.average([ratios, 1 / ratios], 1, weights)
        return normal if means.prod() < 1 / _LEAST_EFFICIENCY else None
