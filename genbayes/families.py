"""Models with no tractable normaliser. Each is an `Unnormalized` that can be simulated."""

from genbayes._scoring.families.counts import ConwayMaxwellPoisson
from genbayes._scoring.families.directions import FisherBingham
from genbayes._scoring.families.gaussian import GaussianField, GaussianGraphical
from genbayes._scoring.families.graphs import lattice
from genbayes._scoring.families.networks import ERGM
from genbayes._scoring.families.overdispersed import Overdispersed
from genbayes._scoring.families.spins import Ising, Potts

__all__ = [
    "ERGM",
    "ConwayMaxwellPoisson",
    "FisherBingham",
    "GaussianField",
    "GaussianGraphical",
    "Ising",
    "Overdispersed",
    "Potts",
    "lattice",
]
