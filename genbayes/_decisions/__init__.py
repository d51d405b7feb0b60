"""Acting on a distribution: Bayes acts, worst cases, and predictions that build on them."""

from genbayes._decisions.acts import bayes_act
from genbayes._decisions.extended import ExtendedLikelihood
from genbayes._decisions.robustness import WorstCase, worst_case
from genbayes._decisions.sequential import sequential_quote

__all__ = ["ExtendedLikelihood", "WorstCase", "bayes_act", "sequential_quote", "worst_case"]
