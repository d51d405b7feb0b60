"""The minimum-score estimate, with the sensitivity H and the variability J of its gradient."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from genbayes._dependence.design import outer_sum
from genbayes._estimation.identification import Identification
from genbayes._estimation.minimum import curvature_at, find_minimum
from genbayes._estimation.problem import Minimisation
from genbayes._estimation.refusals import NoEstimate, refuse_degenerate, refuse_few_units
from genbayes._sampling.search.whitening import inverse_of, on_spectrum, symmetric

# A whitened eigenvalue of J below this is only rounding. A calibrated one is near 1.
_NO_VARIABILITY = 1e-9
MATRIX_DIMS = ("parameter", "other_parameter")


class Godambe(NamedTuple):
    """The estimate `z`, with its H and J and each row's gradient there.

    `cov_root` is a matrix L with L Lᵀ = H⁻¹, and `whitened` is Lᵀ J L, which has no units.
    """

    z: np.ndarray
    cov_root: np.ndarray
    whitened: np.ndarray
    gradients: np.ndarray

    @property
    def eta(self) -> float:
        """d / tr(H⁻¹J), the rate at which the posterior has the right width on average."""
        return len(self.z) / float(np.trace(self.whitened))

    @property
    def covariance(self) -> np.ndarray:
        return self.cov_root @ self.whitened @ self.cov_root.T

    def evidence(self, names: list[str]) -> xr.Dataset:
        inverse = inverse_of(self.cov_root)
        variables = {
            "estimate": ("parameter", self.z),
            "std_error": ("parameter", np.sqrt(np.diag(self.covariance))),
            "sensitivity": (MATRIX_DIMS, inverse.T @ inverse),
            "variability": (MATRIX_DIMS, inverse.T @ self.whitened @ inverse),
        }
        return xr.Dataset(variables, coords=dict.fromkeys(MATRIX_DIMS, names))


def godambe(problem: Minimisation, found: Identification, rng: np.random.Generator) -> Godambe:
    """The lowest minimum of the loss that can be found, and its H and J."""
    target, design = problem.target, problem.design
    if found.is_unidentified.any():
        sites = target.sites_of(found.is_unidentified)
        raise NoEstimate(
            f"Without the prior, the data do not identify {sites}"
            ", so H is singular: they are hyperparameters, collinear with others, or more than "
            "the rows. Remove what is redundant, or use gb.fit(..., eta=gb.Sandwich()), which "
            "keeps the prior. A covariate that varies only past its twelfth digit is collinear "
            "with an intercept: centre it."
        )
    minimum = find_minimum(problem, found.modes)
    eta, z, cov_root, _ = minimum
    u, simulate = target.row_gradients(z), problem.simulated_gradients(z, cov_root, rng)
    values, vectors = np.linalg.eigh(eta**2 * outer_sum(u @ cov_root, design.counts))
    if values[0] < _NO_VARIABILITY:
        # No row has any gradient in this direction, so blame the coordinates that it moves most.
        share = abs(cov_root @ vectors[:, 0]) / np.linalg.norm(cov_root, axis=1)
        refuse_degenerate(problem, share > share.max() / 2)
    spread = design.correction(target.size) * design.variability(u @ cov_root, simulate)
    whitening = on_spectrum(lambda v: (v / eta) ** -0.5, curvature_at(problem, minimum, spread))
    return Godambe(z, cov_root @ whitening, symmetric(whitening @ spread @ whitening), u)


def require_full_rank(problem: Minimisation, whitened: np.ndarray) -> None:
    """Refuse a J that claims no sampling error at all in some direction."""
    values = np.linalg.eigvalsh(whitened)
    if values[0] < _NO_VARIABILITY * values[-1] or problem.design.num_units <= len(values):
        refuse_few_units(problem, len(values))
