"""Places to start from the prior and the data, for a loss that may have several minima.

A robust loss stops pulling far from its data, so a descent from near 0 ends on whatever outliers
lie there, or does not move at all.
"""

import numpy as np

from genbayes._model.centres import residuals_of
from genbayes._model.target import Target
from genbayes._model.weighting.objective import Objective, Weighting
from genbayes._sampling.search.modes import descend
from genbayes._sampling.search.robust_fits import robust_fits
from genbayes._sampling.search.whitening import coordinate_widths

# The fits hold a matrix with a column for each parameter, and factorise it many times.
MAX_GUESSED_SIZE = 500
# A coordinate is probed at these offsets, which span what floats hold, also if it is a logarithm.
_DISTANCES = np.array([1, 10, 100, 300, 1e6, 1e15])
_OFFSETS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
# A slope that falls by a smaller share than this may only have been rounded.
_ROUNDING = 1e-6
# The entries of a site act alike, so only its first few are probed and scanned.
_ENTRIES_PER_SITE = 4
# A scan tries the prior's mode plus these multiples of its width, and these quantiles of the data.
_PRIOR_STEPS = np.array([-1.5, -0.75, -0.25, 0, 0.25, 0.75, 1.5])
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_ARRAYS_SCANNED = 3
# The width that stands for a flat prior's: far wider than any proper one.
_FLAT_WIDTH = 1e30


def _leading_coordinates(target: Target) -> list[int]:
    spans = (range(target.size)[latent.span] for latent in target.latents)
    return [index for span in spans for index in span[:_ENTRIES_PER_SITE]]


def _slopes_along(loss: Objective, z: np.ndarray, index: int) -> np.ndarray:
    """The finite slopes of the loss in one coordinate, from far below `z` to far above it."""
    points = z + np.outer(_OFFSETS, np.arange(len(z)) == index)
    slopes = np.array([loss(point)[1][index] for point in points])
    return slopes[np.isfinite(slopes)]


def _keeps_pulling(
    loss: Objective, rough: Objective, z: np.ndarray, coordinates: list[int], may_flatten: bool
) -> bool:
    """Whether the loss has a slope, and one that only rises along each of these coordinates.

    A coordinate with no slope is a hyperparameter, unless the loss is of a kind that `may_flatten`.
    A `rough` loss on fewer rows stands in, along each coordinate that its rows inform.
    """
    has_slope = []
    for index in coordinates:
        slopes = _slopes_along(rough, z, index)
        if rough is not loss and not slopes.any():
            slopes = _slopes_along(loss, z, index)
        if np.any(np.diff(slopes) < -_ROUNDING * abs(slopes[1:])):
            return False
        has_slope.append(slopes.any())
    return all(has_slope) if may_flatten else any(has_slope)


def _typical_values(target: Target) -> np.ndarray:
    """Typical values of the largest arrays of data, and the logarithms of their spreads."""
    arrays = [np.asarray(x) for x in target.traced.constants if x.dtype in (float, int, np.float32)]
    values = []
    for array in sorted(arrays, key=np.size, reverse=True)[:_ARRAYS_SCANNED]:
        if (finite := array[np.isfinite(array)]).size > 1:
            quantiles = np.quantile(finite, _QUANTILES)
            values += [*quantiles, np.log(quantiles[-2] - quantiles[1])]
    return np.unique([value for value in values if np.isfinite(value)])


def _scan(loss: Objective, z: np.ndarray, trials: dict[int, np.ndarray]) -> np.ndarray:
    """Move each coordinate in turn to whichever of its trial values has the lowest loss."""
    for index, values in trials.items():
        points = np.tile(z, (len(values) + 1, 1))
        points[1:, index] = values
        z = points[np.argmin([np.nan_to_num(loss(point)[0], nan=np.inf) for point in points])]
    return z


@np.errstate(all="ignore")
def find_guesses(target: Target, counts: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, ...]:
    """Points to descend from besides `z`; none if the loss pulls towards its data from anywhere.

    They are robust fits of the model's centres to the observations, the prior's mode, and the best
    of a scan over the prior's range and the values in the data.
    """
    if target.size > MAX_GUESSED_SIZE:
        return ()
    # The probes and the scans go far out, where a solver may never finish.
    if target.has_solver and not target.may_flatten:
        return ()
    coordinates, sketch = _leading_coordinates(target), target.sketch(counts)
    loss = target.objective(Weighting(counts), prior=0)
    rough = loss if sketch is None else target.objective(Weighting(sketch), prior=0)
    if _keeps_pulling(loss, rough, z, coordinates, target.may_flatten):
        return ()
    energy, prior = (target.objective(Weighting(w)) for w in (counts, 0 * counts))
    widths = coordinate_widths(prior, z, flat=_FLAT_WIDTH)
    is_proper = widths < _FLAT_WIDTH
    centre = descend(prior, z, np.diag(widths)[:, is_proper])[0]

    # The subsets are a device of the search, and the same on every call.
    fits, is_read = robust_fits(residuals_of(target, counts), z, widths, np.random.default_rng(0))
    # Scales and hyperparameters then follow the centres, which keeps them out of a funnel's neck.
    guesses = [descend(energy, fit, np.eye(len(z))[:, ~is_read])[0] for fit in fits]

    typical = _typical_values(target)
    trials = {
        j: np.append(typical, centre[j] + is_proper[j] * widths[j] * _PRIOR_STEPS)
        for j in coordinates
    }
    guesses += [centre, _scan(loss, centre, trials)]
    if not is_proper.all():
        # Under a flat prior, the descent of a scale can overshoot on to the loss's plateau.
        unread = {j: typical for j in trials if not is_read[j]}
        guesses += [_scan(loss, fit, unread) for fit in fits]
    return tuple(guess for guess in guesses if np.isfinite(np.hstack(energy(guess))).all())
