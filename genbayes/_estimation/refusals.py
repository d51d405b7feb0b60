"""Why a loss cannot be calibrated, and what will work instead."""

from typing import NoReturn

import numpy as np

from genbayes._estimation.problem import Minimisation
from genbayes._sampling.search.convergence import CENTRE_OR_RESCALE

WAY_OUT = "The prior still gives a posterior: fix eta, or choose it with gb.SafeBayes(grid=[...])."


class NoEstimate(ValueError):
    """The loss has no isolated minimum with a sampling distribution."""


class NoMinimum(NoEstimate):
    """The loss falls all the way to a bound or to infinity, where a prior may yet hold it."""


def refuse_degenerate(problem: Minimisation, coordinates: np.ndarray) -> NoReturn:
    raise NoMinimum(
        f"The loss has no finite minimum with a standard error in "
        f"{problem.target.sites_of(coordinates)}: the estimate is on a boundary or at infinity, "
        "as under perfect separation, a zero variance or a loss unbounded below, or it fits its "
        f"rows exactly. {WAY_OUT}"
    )


def refuse_rounding(problem: Minimisation, coordinates: np.ndarray) -> NoReturn:
    raise NoEstimate(
        f"The standard error of {problem.target.sites_of(coordinates)} is lost in the rounding of "
        "64-bit floats: the data vary only in their last digits, or the model fits its rows "
        f"exactly. {CENTRE_OR_RESCALE} An exact fit has no standard error, so for one, fix eta."
    )


def refuse_ties(share: float) -> NoReturn:
    raise NoEstimate(
        f"{share:.0%} of the rows are tied on a kink of the loss at its minimum, or fitted "
        "exactly, so the estimate would not move from sample to sample and has no standard "
        f"error. For a response with so few values, use a smooth loss or a discrete likelihood. "
        f"{WAY_OUT}"
    )


def refuse_no_replicate() -> NoReturn:
    raise NoEstimate(
        "The data hold no replicate of the estimate: each direction of it rests on one row alone, "
        "as for a quantile with no rows beyond it, or a model that fits its rows exactly. Its "
        f"sampling spread cannot be measured. {WAY_OUT}"
    )


def refuse_one_unit(problem: Minimisation) -> NoReturn:
    raise ValueError(
        f"J is singular: one {problem.design.unit.removesuffix('s')} cannot measure a sampling "
        "spread. If the data are many observations, do not sum their terms, and give them a plate "
        "of rows; or fix eta."
    )
