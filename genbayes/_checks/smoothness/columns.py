"""What the searches for cuts and for kinks are given."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From a shift of each entry alone to the change in log q, and the rule's weight where it lands.
Probe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Columns(NamedTuple):
    """A site's observations, weights and declared limits, each shaped (rows, columns)."""

    x: np.ndarray
    weights: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
