"""The minimum-score estimate, with the sensitivity H and the variability J of its gradient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from genbayes._dependence.design import outer_sum
from genbayes._estimation.identification import Identification
from genbayes._estimation.jackknife import NO_VARIABILITY, POWERS, Jackknife, Level, jackknife
from genbayes._estimation.leverage import Frame, row_hessians
from genbayes._estimation.minimum import Minimum, curvature_at, find_minimum, least_rise
from genbayes._estimation.problem import Minimisation
from genbayes._estimation.refusals import NoEstimate, refuse_degenerate, refuse_no_replicate
from genbayes._sampling.search.whitening import inverse_of, on_spectrum, symmetric

MATRIX_DIMS = ("parameter", "other_parameter")
# One standard error from a true minimum, the loss has risen by far more nats than this.
_LEAST_RISE = 0.01
# A parameter is named if this share of its variance lies along the axes in question.
NOTABLE_SHARE = 0.25


@dataclass(frozen=True)
class Godambe:
    """The sampling spread of an estimate, in a frame where the total Hessian is the identity."""

    frame: Frame
    found: Jackknife

    @cached_property
    def shared(self) -> float:
        """The variance of a typical axis, if it is needed for those that have no replicate."""
        if not self.found.unmeasured.size:
            return 0.0
        level = self.found.levels[-1]
        bias, _ = level.bias_and_df(np.eye(len(level.variance)))
        return float(np.mean(np.diag(level.variance) / bias))

    @cached_property
    def variance(self) -> np.ndarray:
        measured = sum(level.axes @ level.variance @ level.axes.T for level in self.found.levels)
        return measured + self.shared * self.found.unmeasured @ self.found.unmeasured.T

    @property
    def eta(self) -> float:
        """d / tr(H⁻¹J), the rate at which the posterior has the right width on average."""
        return self.frame.eta * len(self.variance) / float(np.trace(self.variance))

    def errors(self, c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each column of slopes: its standard error, the same without its bias, and its df.

        The degrees of freedom of the levels are combined by Satterthwaite's rule.
        """
        unbiased = self.shared * np.sum((self.found.unmeasured.T @ c) ** 2, axis=0)
        # The shared variance is an average over all the data.
        noise = unbiased**2 / self.frame.problem.design.num_units
        for level in self.found.levels:
            bias, df = level.bias_and_df(part := level.axes.T @ c)
            variance = abs(np.sum(part * (level.variance @ part), axis=0)) / bias
            unbiased, noise = unbiased + variance, noise + variance**2 / df
        df = np.divide(unbiased**2, noise, out=np.full(len(noise), np.inf), where=noise > 0)
        return np.sqrt(abs(np.sum(c * (self.variance @ c), axis=0))), np.sqrt(unbiased), df

    def names_along(self, axes: np.ndarray) -> list[str]:
        """The parameters whose variance lies in good part along these axes."""
        basis, names = self.frame.basis, np.array(self.frame.problem.target.names)
        return names[np.sum((basis @ axes) ** 2, 1) > NOTABLE_SHARE * np.sum(basis**2, 1)].tolist()

    def evidence(self) -> xr.Dataset:
        frame = self.frame
        inverse, (error, _, df) = inverse_of(frame.basis), self.errors(frame.basis.T)
        variables = {
            "estimate": ("parameter", frame.z),
            "std_error": ("parameter", error),
            "df": ("parameter", df),
            "sensitivity": (MATRIX_DIMS, inverse.T @ inverse / frame.eta),
            "variability": (MATRIX_DIMS, inverse.T @ self.variance @ inverse / frame.eta**2),
        }
        return xr.Dataset(variables, coords=dict.fromkeys(MATRIX_DIMS, frame.problem.target.names))


def uncorrected(
    frame: Frame, u: np.ndarray, correction: str, rng: np.random.Generator
) -> Jackknife:
    """The plain sandwich, with Stata's factor and degrees of freedom unless asked for "none"."""
    problem, axes = frame.problem, np.eye(u.shape[1])
    simulate = problem.simulated_gradients(frame.z, frame.eta * frame.basis, rng)
    factor, df = (1, np.inf) if correction == "none" else problem.design.stata(len(axes))
    level = Level(problem.design, axes, factor * problem.design.variability(u, simulate), df)
    return Jackknife([level], axes[:, :0], {})


def _require_rise(problem: Minimisation, minimum: Minimum, u: np.ndarray) -> None:
    """Refuse a minimum at infinity: no row has a gradient along it, and the loss does not rise."""
    eta, z, cov_root, *_ = minimum
    loss = problem.target.objective(problem.at(eta), prior=0)
    values, vectors = np.linalg.eigh(outer_sum(u, problem.design.counts))
    for step in (cov_root @ vectors[:, values < NO_VARIABILITY]).T:
        if not least_rise(loss, z, step) > _LEAST_RISE:
            share = abs(step) / np.linalg.norm(cov_root, axis=1)
            refuse_degenerate(problem, share > share.max() / 2)


def _frame_at_minimum(
    problem: Minimisation, known: Identification, rng: np.random.Generator
) -> Frame:
    minimum, design = find_minimum(problem, known.modes), problem.design
    eta, z, cov_root, is_tied, _ = minimum
    u = Frame(problem, eta, z, cov_root, is_smooth=False, is_at_minimum=False).gradients
    _require_rise(problem, minimum, u)
    simulate = problem.simulated_gradients(z, eta * cov_root, rng)
    # Effects of the clusters' own would hide the noise within them.
    spreads = [one.variability(u, simulate) for one in (design, design.within) if one]
    spread = design.stata(len(z))[0] * max(spreads, key=np.trace)
    curvature, is_smooth = curvature_at(problem, minimum, spread)
    whitening = on_spectrum(lambda values: values**-0.5, symmetric(curvature))
    error = np.sqrt(np.trace(whitening @ spread @ whitening) / len(z))
    jump = is_tied * np.sqrt(np.trace(curvature) / len(z))
    basis, width, is_coarse = cov_root @ whitening, max(error, jump), bool(jump > error)
    return Frame(problem, eta, z, basis, is_smooth, True, width, is_coarse, known=u @ whitening)


def godambe(
    problem: Minimisation,
    known: Identification,
    rng: np.random.Generator,
    correction: str = "jackknife",
) -> Godambe:
    """The lowest minimum of the loss that can be found, and its sampling spread."""
    if known.is_unidentified.any():
        sites = problem.target.sites_of(known.is_unidentified)
        raise NoEstimate(
            f"Without the prior, the data do not identify {sites}"
            ", so H is singular: they are hyperparameters, collinear with others, or more than "
            "the rows. Remove what is redundant, or use gb.fit(..., eta=gb.Sandwich()), which "
            "keeps the prior. A covariate that varies only past its twelfth digit is collinear "
            "with an intercept: centre it."
        )
    frame = _frame_at_minimum(problem, known, rng)
    if problem.design.is_simulated or not POWERS[correction]:
        return Godambe(frame, uncorrected(frame, frame.gradients, correction, rng))
    rows = row_hessians(frame)
    rows = rows if frame.is_smooth else rows.absolute().whitened()[0]
    if rows.vectors.shape[1] == len(frame.z):
        found = jackknife(frame, rows, frame.gradients, POWERS[correction])
        if found.levels:
            return Godambe(frame, found)
    refuse_no_replicate()
