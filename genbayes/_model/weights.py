"""The weights that a model gives its observations, by `weight=` or by `handlers.scale`."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from genbayes._model.target import Target


def mean_weights(target: Target, z: np.ndarray) -> Callable[[sparse.csr_array], np.ndarray]:
    """A function from groups of a likelihood's rows to the mean weight of each one's observations.

    A row of weight w costs −w log E p(y), which is a proper score, and not −log E p(y)ʷ, which is
    not. Where weights differ within a group, their mean stands outside the log, and only their
    ratios to it stand inside. A group with no observations gets 1.
    """
    if not target.is_scaled:
        return lambda groups: np.ones(groups.shape[0])
    weights, entries = target.entry("weights", z), target.entry("active", z)

    def of(groups: sparse.csr_array) -> np.ndarray:
        total = groups @ weights
        return np.divide(total, groups @ entries, out=np.ones(len(total)), where=total > 0)

    return of
