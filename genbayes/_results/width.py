"""The posterior's width against the sampling spread, by the infinitesimal jackknife."""

import numpy as np
import xarray as xr

from genbayes._model.dependence import Design
from genbayes._results.record import Handle

_DRAWS = 2000
_MAX_ENTRIES = 25_000_000


def influences(handle: Handle, z: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Cov(value, η ℓᵢ) for each row and each column of `values`, one batch of draws at a time."""
    target, counts = handle.problem.target, handle.problem.design.counts
    centred, total, done = values - values.mean(0), np.zeros((target.num_rows, values.shape[1])), 0
    pending: list[np.ndarray] = []
    for terms in target.terms(handle.influence_points(z)):
        pending.append(terms)
        # At large n a batch is one draw, and a product for each would be bound by memory traffic.
        if (count := sum(map(len, pending))) >= 16 or done + count == len(z):
            total += np.concatenate(pending).T @ centred[done : done + count]
            done, pending = done + count, []
    return np.where(counts[:, None] > 0, handle.eta * total / len(z), 0)


def _neighbour_correlation(c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first autocorrelation of each column, and its z-score if the rows were independent."""
    products = c[1:] * c[:-1]
    return products.sum(0) / np.sum(c**2, 0), products.sum(0) / np.linalg.norm(products, axis=0)


def _is_sorted(handle: Handle) -> bool:
    """Whether the rows are in order of their outcome, which makes independent neighbours alike."""
    for values, _, _ in handle.problem.target.once("observed", handle.draws.flat[0]):
        steps = np.diff(np.asarray(values, float)) if np.ndim(values) == 1 else np.zeros(0)
        if np.any(steps > 0) != np.any(steps < 0):
            return True
    return False


@np.errstate(all="ignore")
def width_check(handle: Handle) -> xr.Dataset:
    """For each unconstrained parameter, the sd that its posterior should have over the sd it has.

    The right variance is the sampling variance of the posterior mean plus the prior's share of the
    posterior variance, so the `ratio` is 1 on a right model however strong the prior is.
    """
    problem, z = handle.problem, handle.thinned(_DRAWS)
    target, design = problem.target, problem.design
    count = int(np.clip(_MAX_ENTRIES // target.num_rows, 1, target.size))
    checked = np.linspace(0, target.size - 1, count).astype(int)
    centred = z - z.mean(0)
    basis = centred.T @ centred[:, checked] / len(z)
    variance = centred[:, checked].var(0)

    # By Stein's identity, Cov(∇ energy, θ) is the identity; the prior's part of it is its share.
    pull = -target.prior_gradients(z)
    prior_share = np.clip(np.mean((pull @ basis) * centred[:, checked], 0) / variance, 0, 1)
    fitted = np.clip(target.size - np.sum(pull * centred) / len(z), 0, target.size)

    c = influences(handle, z, z[:, checked])
    c = np.where(design.counts[:, None] > 0, c - design.counts @ c / design.num_rows, 0)
    eta, warp = handle.eta, handle.tempering.warp
    pushed = basis if warp is None else warp.matrix @ warp.matrix @ basis
    simulate = problem.simulated_gradients(z.mean(0), eta * pushed, np.random.default_rng(0))
    sampling = design.correction(fitted) * design.variances(c, simulate)
    sums, repeats = design.contributions(c)
    variables = {
        "posterior_sd": np.sqrt(variance),
        "sampling_sd": np.sqrt(sampling),
        "prior_share": prior_share,
        "ratio": np.sqrt(sampling / variance + prior_share),
        "effective_units": (repeats @ sums**2) ** 2 / (repeats @ sums**4),
    }
    if type(design) is Design and not handle.has_counts and design.num_rows > 2:
        correlation, score = _neighbour_correlation(c[design.counts > 0])
        if not (np.any(score > 2) and _is_sorted(handle)):
            variables |= {"neighbour_correlation": correlation, "neighbour_score": score}
    return xr.Dataset(
        {name: ("parameter", values) for name, values in variables.items()},
        coords={"parameter": [target.names[j] for j in checked]},
        attrs={"units": design.num_units},
    )
