"""Importance weights, which carry draws from one posterior to a narrower one."""

import warnings
from typing import Any

import numpy as np

# The start of ArviZ's warning that it can fit no Pareto tail.
TIED_TAIL = "Input contains infinite or NA values, is constant"


def relative_weights(log_weights: np.ndarray) -> np.ndarray:
    """Weights over draws on the first axis, scaled so that the largest is 1 and none is NaN."""
    with np.errstate(invalid="ignore"):
        return np.fmax(np.exp(log_weights - log_weights.max(0)), 0)


def effective_size(weights: np.ndarray) -> Any:
    """How many equally weighted draws each column of weights is worth."""
    return weights.sum(0) ** 2 / np.maximum(np.einsum("i...,i...->...", weights, weights), 1e-300)


def pareto_smooth(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """ArviZ's smoothed and normalised log weights for one vector of draws, and their Pareto k."""
    from arviz_stats.base import array_stats

    if not np.isfinite(log_weights).all():
        return log_weights, np.inf
    plain = log_weights - np.logaddexp.reduce(log_weights)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", TIED_TAIL)
        # ArviZ takes minus the log weights.
        smoothed, k = array_stats.psislw(-log_weights)
    if np.isnan(k) or np.isnan(smoothed).any():
        # The largest weights are tied, as under a hinge loss, so the tail has no shape to fit.
        tail = min(3 * np.sqrt(len(plain)), len(plain) / 5)
        is_flat = np.sum(log_weights == log_weights.max()) >= tail
        is_even = effective_size(np.exp(plain)) > 0.9 * len(plain)
        return plain, 0.0 if is_flat or is_even else np.inf
    return smoothed, float(k) if np.isfinite(k) else np.inf
