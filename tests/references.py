"""Robust standard errors from statsmodels, on the RAND Health Insurance Experiment."""

import numpy as np
import statsmodels.api as sm

import genbayes as gb
from tests.models import logistic, poisson, regression

_RAND = sm.datasets.randhie.load_pandas().data
_X = sm.add_constant(_RAND[["lncoins", "idp", "physlm", "disea"]])
_GROUPS = np.arange(len(_RAND)) // 50
RAND_CASES = {
    "least squares": (regression, _X, _RAND.mdvis, sm.OLS),
    "logistic": (logistic, _X, _RAND.mdvis > 0, sm.Logit),
    "poisson": (poisson, _X, _RAND.mdvis, sm.Poisson),
}


def dependence_of(kind):
    return {"independent": None, "clusters": gb.Clusters(_GROUPS), "serial": gb.Serial(6)}[kind]


def statsmodels_errors(case, kind):
    """Estimates and standard errors, under Stata's small-sample correction."""
    _, X, y, model = RAND_CASES[case]
    cov_type, options = {
        "independent": ("HC0", {}),
        "clusters": ("cluster", {"groups": _GROUPS, "use_correction": False}),
        "serial": ("HAC", {"maxlags": 6, "use_correction": False}),
    }[kind]
    quiet = {} if model is sm.OLS else {"disp": False}
    found = model(1.0 * y, X).fit(
        cov_type=cov_type, **({"cov_kwds": options} if options else {}), **quiet
    )
    rows, size = X.shape
    units = _GROUPS.max() + 1 if kind == "clusters" else rows
    correction = units / (units - 1) * (rows - 1) / (rows - size)
    return found.params.to_numpy(), found.bse.to_numpy() * np.sqrt(correction)
