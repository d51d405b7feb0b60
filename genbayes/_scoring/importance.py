"""Importance weights, which carry draws from one posterior to a narrower one."""

from typing import Any

import numpy as np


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
    try:
        with np.errstate(all="ignore"):
            # ArviZ takes minus the log weights.
            smoothed, k = array_stats.psislw(-log_weights)
    except ValueError:
        # The largest weights are all equal, as under a hinge loss, so there is no tail.
        return plain, 0.0
    if np.isnan(k) or np.isnan(smoothed).any():
        # All but a few weights are equal, so the tail has no shape to fit.
        return plain, 0.0 if effective_size(np.exp(plain)) > 0.9 * len(plain) else np.inf
    return smoothed, float(k) if np.isfinite(k) else np.inf
