"""The posterior's width against the sampling spread, by the infinitesimal jackknife."""

import numpy as np
import xarray as xr
from scipy.special import chdtr, ndtr, ndtri

from genbayes._checks.convergence import some_of
from genbayes._checks.record import FEWEST_DRAWS, Posterior, Record
from genbayes._dependence.design import Design

# A 95% interval covers 86% of the time at the first ratio, and is 5/3 too long at the second.
NARROW_RATIO = 4 / 3
WIDE_RATIO = 0.6
# The chance that noise alone raises a notice, shared among all the parameters.
_FALSE_ALARMS = 0.01
_FEWEST_UNITS = 10
# Each draw costs a pass over the rows, and this many give a covariance to a few per cent.
INFLUENCE_DRAWS = 2000
# A weaker correlation between neighbours changes an sd by less than a sixth.
_NOTABLE_CORRELATION = 0.15


def influences(posterior: Posterior, z: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Cov(value, η ℓᵢ) for each row and each column of `values`, one batch of draws at a time."""
    target, counts = posterior.problem.target, posterior.problem.design.counts
    centred, total, done = values - values.mean(0), np.zeros((target.num_rows, values.shape[1])), 0
    pending: list[np.ndarray] = []
    for terms in target.terms(posterior.influence_points(z)):
        pending.append(terms)
        # At large n a batch is one draw, and a product for each would be bound by memory traffic.
        if (count := sum(map(len, pending))) >= 16 or done + count == len(z):
            total += np.concatenate(pending).T @ centred[done : done + count]
            done, pending = done + count, []
    return np.where(counts[:, None] > 0, posterior.eta * total / len(z), 0)


def _centre(design: Design, c: np.ndarray) -> np.ndarray:
    """The influences less their mean over the rows, with 0 for a masked row."""
    return np.where(design.counts[:, None] > 0, c - design.counts @ c / design.num_rows, 0)


def _neighbour_correlation(c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first autocorrelation of each column, and its z-score if the rows were independent."""
    products = c[1:] * c[:-1]
    return products.sum(0) / np.sum(c**2, 0), products.sum(0) / np.linalg.norm(products, axis=0)


def _is_sorted(posterior: Posterior) -> bool:
    """Whether the rows are in order of their outcome, which makes independent neighbours alike."""
    changes = (np.diff(x.astype(float)) for x in posterior.observed.values() if x.ndim == 1)
    return any(np.any(steps > 0) != np.any(steps < 0) for steps in changes)


@np.errstate(all="ignore")
def width_check(record: Record, posterior: Posterior) -> xr.Dataset:
    """For each unconstrained parameter, the sd that its posterior should have over the sd it has.

    The right variance is the sampling variance of the posterior mean plus the prior's share of the
    posterior variance, so the `ratio` is 1 on a right model however strong the prior is.
    """
    problem, z = posterior.problem, posterior.draws.flat[posterior.thinning(INFLUENCE_DRAWS)]
    target, design = problem.target, problem.design
    # The covariance with a row's loss is that row's influence only if no other row reads it.
    if len(z) < FEWEST_DRAWS or problem.coupled_site:
        return xr.Dataset()
    checked = posterior.affordable_columns(target.size)
    centred = z - z.mean(0)
    variance = centred[:, checked].var(0)
    # Monte Carlo noise would inflate any square, so each is a product of two halves of the draws.
    halves = np.array_split(np.arange(len(z)), 2)
    bases = [centred[half].T @ centred[half][:, checked] / len(half) for half in halves]

    # By Stein's identity, Cov(∇ energy, θ) is the identity; the prior's part of it is its share.
    prior_slopes = -target.prior_gradients(z)
    shares = [
        np.mean((prior_slopes[half] @ basis) * centred[half][:, checked], 0) / variance
        for half, basis in zip(halves, bases[::-1], strict=True)
    ]
    prior_share = np.clip(np.mean(shares, 0), 0, 1)
    fitted = np.clip(target.size - np.sum(prior_slopes * centred) / len(z), 0, target.size)

    first, second = (influences(posterior, z[half], z[half][:, checked]) for half in halves)
    c, noise = _centre(design, first + second) / 2, _centre(design, first - second) / 2
    adjustment, basis = posterior.weighting.adjustment, posterior.eta * np.mean(bases, 0)
    basis = basis if adjustment is None else adjustment.linear(adjustment.linear(basis.T)).T
    simulate = problem.simulated_gradients(z.mean(0), basis, np.random.default_rng(0))
    measured = design.variances(c, simulate)
    noise_variance = design.variances(noise, lambda: np.zeros((2, len(checked))))
    signal = np.maximum(1 - noise_variance / measured, 0)
    sampling = design.correction(fitted) * signal * measured
    sums, repeats = design.contributions(c)
    variables = {
        "posterior_sd": np.sqrt(variance),
        "sampling_sd": np.sqrt(sampling),
        "prior_share": prior_share,
        "ratio": np.sqrt(sampling / variance + prior_share),
        "effective_units": (signal * (repeats @ sums**2)) ** 2 / (repeats @ sums**4),
    }
    if design.is_plain and design.num_rows > 2:
        correlation, score = _neighbour_correlation(c[design.counts > 0])
        if not (np.any(score > 2) and _is_sorted(posterior)):
            variables |= {"neighbour_correlation": correlation, "neighbour_score": score}
    return xr.Dataset(
        {name: ("parameter", values) for name, values in variables.items()},
        coords={"parameter": [target.names[j] for j in checked]},
        attrs={"units": design.num_units},
    )


def width_notices(width: xr.Dataset, record: Record) -> list[str]:
    """Notices for a width that is far off, by more than the noise in measuring it."""
    if not width or width.attrs["units"] < _FEWEST_UNITS:
        return []
    table, level = width.to_dataframe(), _FALSE_ALARMS / width.sizes["parameter"]
    freedom = table["effective_units"]
    statistic = freedom * (table["sampling_sd"] / table["posterior_sd"]) ** 2
    # A right model's sampling variance is the data's share of the posterior's, and never more
    # than all of it. That share is noisy, so only the test for a wide posterior relies on it.
    is_above = chdtr(freedom, statistic) > 1 - level
    is_below = chdtr(freedom, statistic / (1 - table["prior_share"])) < level
    narrow = table["ratio"][(table["ratio"] > NARROW_RATIO) & is_above]
    wide = table["ratio"][(table["ratio"] < WIDE_RATIO) & is_below]
    cure = record.selector._width_advice

    notices = []
    if len(narrow):
        notices.append(
            f"The posterior of {some_of(list(narrow.sort_values(ascending=False).index))} is up to "
            f"{narrow.max():.2g} times narrower than its sampling spread, so a 95% interval would "
            f"cover about {2 * ndtr(1.96 / narrow.max()) - 1:.0%} of the time. {cure}"
        )
    if len(wide):
        notices.append(
            f"The posterior of {some_of(list(wide.sort_values().index))} is up to "
            f"{1 / wide.min():.2g} times wider than its sampling spread, so intervals are longer "
            f"than they need be. {cure}"
        )
    if "neighbour_score" in table:
        significant = table["neighbour_correlation"][table["neighbour_score"] > -ndtri(level)]
        alike = significant[significant > _NOTABLE_CORRELATION]
        if len(alike):
            notices.append(
                f"Neighbouring rows' gradients are correlated (up to {alike.max():.2f}, for "
                f"{some_of(list(alike.index))}), but the rows were taken to be independent, so "
                "intervals may be too narrow. Pass dependence=gb.Serial(), gb.Clusters(labels) or "
                "gb.Pairs(first, second). If independent rows are merely sorted, shuffle them; "
                "if they are sorted by a covariate, the model misses a trend in it."
            )
    return notices
