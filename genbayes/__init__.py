"""Bayesian inference when the likelihood is wrong, missing or has no normaliser."""

# ArviZ registers NumPyro as a lazy module. Importing a submodule of it then loads that twice,
# which breaks `numpyro.factor`, unless some name has been taken from NumPyro itself first.
from numpyro import sample as _  # noqa: F401

from genbayes import families, losses, plots, rules
from genbayes._decisions.acts import bayes_act
from genbayes._decisions.extended import ExtendedLikelihood
from genbayes._decisions.robustness import worst_case
from genbayes._decisions.sequential import sequential_quote
from genbayes._dependence.clusters import Clusters
from genbayes._dependence.pairs import Pairs
from genbayes._dependence.serial import Serial
from genbayes._fit import Fit
from genbayes._model.factors import loss_factor, score_factor
from genbayes._model.tempering import tempered
from genbayes._rates.coarsened import Coarsened
from genbayes._rates.coverage import Coverage
from genbayes._rates.information_matching import InformationMatching
from genbayes._rates.safe_bayes import SafeBayes
from genbayes._rates.sandwich import Sandwich
from genbayes._scoring.exponential_family import ExponentialFamily
from genbayes._scoring.unnormalized import Unnormalized
from genbayes._verbs.estimate import estimate
from genbayes._verbs.fit import fit
from genbayes._verbs.load import load
from genbayes._verbs.loo import compare, loo
from genbayes._verbs.prequential import prequential

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022
    # In a model
    "loss_factor",
    "score_factor",
    "tempered",
    "Unnormalized",
    "ExponentialFamily",
    "ExtendedLikelihood",
    "losses",
    "rules",
    "families",
    # Verbs
    "fit",
    "estimate",
    "loo",
    "compare",
    "prequential",
    "sequential_quote",
    "bayes_act",
    "worst_case",
    "load",
    # Choosing eta
    "SafeBayes",
    "Sandwich",
    "InformationMatching",
    "Coverage",
    "Coarsened",
    # How rows relate
    "Clusters",
    "Serial",
    "Pairs",
    # Results
    "Fit",
    "plots",
]
