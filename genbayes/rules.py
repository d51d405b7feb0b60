"""Proper scoring rules: `rule(q, obs)` gives one value per observation, and lower is better.

Rules add and scale, as in `0.5 * Log() + CRPS()`, and each has an `entropy` and a `divergence`.
"""

from genbayes._scoring.rules.conditional import Conditional, Pseudolikelihood, RatioMatching
from genbayes._scoring.rules.continuous import Hyvarinen, LogCosh
from genbayes._scoring.rules.discrete import Count, DiscreteFisher, ProbabilityFlow
from genbayes._scoring.rules.generated import FromCliques, FromEntropy, FromLocalEntropy
from genbayes._scoring.rules.normalized import CRPS, Brier, DensityPower, Log, Spherical

__all__ = [
    "CRPS",
    "Brier",
    "Conditional",
    "Count",
    "DensityPower",
    "DiscreteFisher",
    "FromCliques",
    "FromEntropy",
    "FromLocalEntropy",
    "Hyvarinen",
    "Log",
    "LogCosh",
    "ProbabilityFlow",
    "Pseudolikelihood",
    "RatioMatching",
    "Spherical",
]
