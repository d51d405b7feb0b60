"""Which rows each parameter enters, and what follows for predicting those rows."""

import numpy as np
from scipy import sparse

from genbayes._estimation.problem import Minimisation

MAX_REFITS = 300
# Past this many gradients, the answer is guessed from the number of parameters alone.
_MAX_ENTRIES = 50_000_000


def has_private_latents(
    problem: Minimisation, units: sparse.csr_array, z: np.ndarray
) -> np.ndarray:
    """Whether each unit is the only one that some coordinate enters, as with a latent per row."""
    size, count = problem.target.size, units.shape[0]
    if 2 * size < count or size * max(units.shape) > _MAX_ENTRIES:
        return np.full(count, size >= count)
    informed = units @ (problem.target.row_gradients(z) != 0).astype(float) > 0
    return informed[:, informed.sum(0) == 1].sum(1) > 0


def check_refits(problem: Minimisation, count: int, verb: str) -> None:
    if count > MAX_REFITS:
        raise ValueError(
            f"{verb} would have to refit the model for {count:,} {problem.design.unit}, past the "
            f"limit of {MAX_REFITS}, because importance weights fail there. That happens when each "
            "has a latent variable of its own: sum it out, for example by using a negative "
            "binomial in place of a gamma–Poisson, or a Student t in place of a scale mixture."
        )
