"""Acting on a distribution: Bayes acts, worst cases, and the quotes that build on them."""

from genbayes._scoring.decisions.robustness import WorstCase, worst_case

__all__ = ["WorstCase", "worst_case"]
