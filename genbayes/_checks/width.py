"""The posterior's width against the spread of estimates from parts of the data."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from scipy.special import chdtr, ndtr, ndtri

from genbayes._checks.record import FEWEST_DRAWS, Posterior, Record, entries
from genbayes._checks.refits import BATCH, Refits
from genbayes._dependence.design import Design
from genbayes._estimation.identification import MAX_CALIBRATED_PARAMETERS, MAX_GRADIENTS
from genbayes._model.target import some_of

# A 95% interval covers 86% of the time at the first ratio, and is 5/3 too long at the second.
NARROW_RATIO = 4 / 3
WIDE_RATIO = 0.6
# The chance that noise alone raises a notice, shared among all the parameters.
_FALSE_ALARMS = 0.01
FEWEST_UNITS = 10
_DRAWS = 2000
# Refits go on in batches, up to this many, while some ratio lies outside this range.
_MAX_REFITS, _PLAINLY_RIGHT = 96, (0.7, 1.12)
# On large data the refits stop once they have read this many rows in all.
_AFFORDABLE_ROWS = 10_000_000
# The largest twentieth of the squares are cut down, which leaves this share of a normal's variance.
_KEPT_QUANTILE, _KEPT_VARIANCE = 0.95, 0.9
# Past this skewness or this share of the prior, a posterior may rightly be wider than its refits.
_SKEWED, _PRIOR_HELD = 0.5, 0.15
# A minimum this many sds above the posterior mean of a scale is outside its posterior.
_DRIFT = 2
# A weaker correlation between neighbours changes an sd by less than a sixth.
_NOTABLE_CORRELATION = 0.15
# In posterior sds: the step over which a row's slope is measured.
_STEP = 0.1


def _why_unchecked(posterior: Posterior) -> str | None:
    design = posterior.problem.design
    if posterior.problem.coupled_site:
        return "rows that read each other cannot be refitted in parts"
    if (count := design.num_units) < FEWEST_UNITS:
        return f"that takes {FEWEST_UNITS} independent {design.unit}, and the data have {count}"
    if len(posterior.draws.flat) < FEWEST_DRAWS or not posterior.draws.flat.std(0).all():
        return f"that takes {FEWEST_DRAWS} draws from chains that move"
    return None


def _prior_share(z: np.ndarray, prior_slopes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The prior's share of the variance of each column of standardised `values`.

    By Stein's identity, the covariance of the energy's gradient with z is the identity, and this is
    the prior's part. Noise would inflate a square, so it is a product of two halves of the draws.
    """
    halves, centred, shares = np.array_split(np.arange(len(z)), 2), z - z.mean(0), []
    for one, other in (halves, halves[::-1]):
        covariance = centred[other].T @ values[other] / len(other)
        shares.append(np.mean(prior_slopes[one] @ covariance * values[one], 0))
    return np.clip(np.mean(shares, 0), 0, 1)


def _row_slopes(posterior: Posterior, z: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How each row's loss changes along each step from `z`, less the mean over the rows."""
    target, design = posterior.problem.target, posterior.problem.design
    if (adjustment := posterior.weighting.adjustment) is not None:
        z, steps = adjustment(z), adjustment(z + steps) - adjustment(z)
    slopes, is_used = np.zeros((len(steps), target.num_rows)), design.counts > 0
    count = design.num_rows
    for row, (ahead, behind) in zip(slopes, target.changes(z, steps), strict=True):
        np.subtract(ahead, behind, out=row, where=is_used)
        row[~np.isfinite(row)] = 0
        np.subtract(row, design.counts @ row / count, out=row, where=is_used)
    return slopes.T


def _neighbours(posterior: Posterior, slopes: list[np.ndarray]) -> dict[str, np.ndarray]:
    """The first autocorrelation of the rows' slopes, and its z-score if they were independent.

    Fitted effects make neighbours alike at the centre, and a posterior that is too wide does at its
    draws. Only dependence shows at both, so the lesser is taken.
    """
    design, found = posterior.problem.design, []
    for c in (c if design.counts.all() else c[design.counts > 0] for c in slopes):
        products = c[1:] * c[:-1]
        sizes = np.vecdot(c.T, c.T), np.sqrt(np.vecdot(products.T, products.T))
        found.append(products.sum(0) / sizes)
    correlation, score = np.minimum(found[0], np.mean(found[1:], 0))
    # Independent rows are alike, too, if they are in order of their outcome.
    changes = (np.diff(x.astype(float)) for x in posterior.observed.values() if x.ndim == 1)
    if np.any(score > 2) and any(np.any(steps > 0) != np.any(steps < 0) for steps in changes):
        return {}
    return {"neighbour_correlation": correlation, "neighbour_score": score}


def _effective_units(design: Design, slopes: list[np.ndarray]) -> np.ndarray:
    """How many equal units would measure each parameter's variance as well as the data's do."""
    units = []
    for contributions, repeats in map(design.contributions, slopes):
        squares = (column**2 for column in contributions.T)
        units.append([(repeats @ one) ** 2 / (repeats @ one**2) for one in squares])
    return np.minimum(np.nan_to_num(np.mean(units, 0), nan=1), design.num_parts)


def _variance(squares: np.ndarray) -> np.ndarray:
    """The mean of each column of squared deviations, which a few wild ones do not sway."""
    most = np.quantile(squares, _KEPT_QUANTILE, axis=0)
    return np.mean(np.minimum(squares, most), 0) / _KEPT_VARIANCE


def _values_at(record: Record, posterior: Posterior, points: np.ndarray) -> np.ndarray:
    sites = posterior.problem.target.constrain(points)
    return entries({name: sites[name][None] for name in record.parameters})[1][0]


def _has_drifted(
    record: Record, posterior: Posterior, refits: Refits, values: np.ndarray
) -> np.ndarray:
    """Flag the scales whose refits say nothing of their posterior.

    The scale of a hierarchy is held by the volume of its effects, which a minimum does not feel.
    """
    least = _values_at(record, posterior, refits.position(refits.estimate)[None])[0]
    sites = posterior.problem.target.latents
    sizes = [record.samples[site.name][0, 0].size for site in sites]
    is_scale = np.repeat([site.num_bounds == 1 for site in sites], sizes)
    return is_scale & (least > values.mean(0) + _DRIFT * values.std(0))


def _refitted_variances(
    record: Record, posterior: Posterior, refits: Refits, checked: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """After each batch: the number of refits, and a low and a high estimate of their variance."""
    affordable = np.clip(_AFFORDABLE_ROWS / posterior.problem.target.num_rows, BATCH, _MAX_REFITS)
    points, shares = np.zeros((0, posterior.problem.target.size)), np.zeros(0)
    while len(shares) < affordable:
        points, shares = map(np.concatenate, zip((points, shares), refits.batch(), strict=True))
        values = _values_at(record, posterior, points)[:, checked]
        squares = (values - np.median(values, 0)) ** 2
        yield len(shares), _variance(shares[:, None] * squares), _variance(squares)


@np.errstate(all="ignore")
def width_check(record: Record, posterior: Posterior) -> xr.Dataset:
    """For each parameter, the sd that its posterior should have over the sd that it has.

    The right variance is that of the refits plus the prior's share of the posterior's, so the
    `ratio` is 1 on a right model however strong the prior is.
    """
    if reason := _why_unchecked(posterior):
        return xr.Dataset(attrs={"reason": reason})
    target, design = posterior.problem.target, posterior.problem.design
    kept, (labels, values) = posterior.thinning(_DRAWS), record.entries()
    z, values = posterior.draws.flat[kept], values.reshape(-1, len(labels))[kept]
    moving = np.flatnonzero(values.std(0) > np.spacing(abs(values).max(0)))
    checked = moving[posterior.affordable_columns(len(moving))]
    prior_slopes = -target.prior_gradients(z)
    refits = Refits(posterior, z, prior_slopes, np.random.default_rng(record.seed))
    if not len(checked := checked[~_has_drifted(record, posterior, refits, values)[checked]]):
        return xr.Dataset(attrs={"reason": "no minimum of the loss lies near the posterior"})
    mean, sd = values[:, checked].mean(0), values[:, checked].std(0)
    values = (values[:, checked] - mean) / sd
    share = _prior_share(z, prior_slopes, values)

    steps = _STEP * values.T @ (z - z.mean(0)) / len(z)
    slopes = [_row_slopes(posterior, point, steps) for point in (z.mean(0), z[0], z[-1])]
    units = _effective_units(design, slopes[1:])
    refits.use_parts_if_alike(slopes[1])

    # A cluster's own effect follows it into any half, and would seem not to vary.
    may_be_wide = record.selector._may_be_wide or (
        design.within and target.size >= design.num_units
    )
    unit = sd**2 * design.overcount(slopes[0])
    for count, low, high in _refitted_variances(record, posterior, refits, checked):
        # Each estimate errs on its own side, so a ratio is as near 1 as they allow.
        ratio = np.sqrt(np.clip(1, low / unit + share, high / unit + share))
        is_plain = ratio.max() < _PLAINLY_RIGHT[1] and (
            may_be_wide or ratio.min() > _PLAINLY_RIGHT[0]
        )
        if count > BATCH and is_plain:
            break
    # No refit moves what one unit alone informs, so only many units can show it to be too wide.
    is_held = 2 * refits.fraction * units < FEWEST_UNITS
    is_held |= (share > _PRIOR_HELD) | (abs(np.mean(values**3, 0)) > _SKEWED)
    variables = {
        "posterior_sd": sd,
        "sampling_sd": sd * np.sqrt(abs(ratio**2 - share)),
        "prior_share": share,
        "ratio": ratio,
        "effective_units": 1 / (1 / units + 1 / (_KEPT_VARIANCE * count)),
        "may_be_wide": 1.0 * (is_held | bool(may_be_wide)),
        **(_neighbours(posterior, slopes) if design.is_plain else {}),
    }
    most = min(MAX_CALIBRATED_PARAMETERS, MAX_GRADIENTS / target.num_rows, design.num_rows / 2)
    return xr.Dataset(
        {name: ("parameter", values) for name, values in variables.items()},
        coords={"parameter": [labels[j] for j in checked]},
        attrs={"units": design.num_units, "can_calibrate": int(target.size <= most)},
    )


def was_checked(width: xr.Dataset) -> bool:
    return bool(width) and width.attrs["units"] >= FEWEST_UNITS


def needs_check(record: Record) -> bool:
    """A likelihood has a width of its own, whereas a loss has only the one that eta gives it."""
    return record.kind != "likelihood" or record.selector._calibrates


def _cure(width: xr.Dataset, record: Record, is_narrow: bool) -> str:
    """What to do. It names no selector that has been tried, or that the model is too large for."""
    ratio = width["ratio"].to_series()
    rate = f"eta={record.eta / ratio.max() ** 2:.2g}"
    if not record.selector._is_one_rate:
        return (
            "The curvature at the minimum is no guide to this loss, which is rough, or rests on "
            f"few rows. Use a smoother loss, or refit at the lower rate {rate}."
        )
    # If all the widths err alike, another rate mends them as well as Sandwich would.
    is_alike = ratio.min() > WIDE_RATIO * ratio.max()
    if not width.can_calibrate or (is_alike and (record.selector._calibrates or not is_narrow)):
        return f"Refit with {rate}."
    return "For intervals that cover, refit with eta=gb.Sandwich()."


def width_notices(width: xr.Dataset, record: Record) -> list[str]:
    """Notices for a width that is unknown, or far off by more than the noise in measuring it."""
    if not width:
        unchecked = (
            f"The widths could not be checked, because {width.attrs['reason']}. The estimates "
            "stand, but the intervals may not cover."
        )
        return [unchecked] * needs_check(record)
    table, level = width.to_dataframe(), _FALSE_ALARMS / width.sizes["parameter"]
    ratio, freedom = table["ratio"], table["effective_units"]
    statistic = freedom * (table["sampling_sd"] / table["posterior_sd"]) ** 2
    # A right model's sampling variance is the data's share of the posterior's, and never more
    # than all of it. That share is noisy, so only the test for a wide posterior relies on it.
    is_above = chdtr(freedom, statistic) > 1 - level
    is_below = chdtr(freedom, statistic / (1 - table["prior_share"])) < level
    is_below &= table["may_be_wide"] == 0
    narrow, wide = ratio[(ratio > NARROW_RATIO) & is_above], ratio[(ratio < WIDE_RATIO) & is_below]

    notices = []
    if len(narrow):
        notices.append(
            f"The posterior of {some_of(list(narrow.sort_values(ascending=False).index))} is up to "
            f"{narrow.max():.2g} times narrower than its sampling spread, so a 95% interval would "
            f"cover about {2 * ndtr(1.96 / narrow.max()) - 1:.0%} of the time. "
            + _cure(width, record, True)
        )
    # Where one rate must serve all, some parameters are too wide so that none is too narrow.
    if len(wide) and (width.can_calibrate or ratio.max() < 1):
        notices.append(
            f"The posterior of {some_of(list(wide.sort_values().index))} is up to "
            f"{1 / wide.min():.2g} times wider than its sampling spread, so intervals are longer "
            f"than they need be. {_cure(width, record, False)}"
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
