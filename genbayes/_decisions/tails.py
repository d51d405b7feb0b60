"""Whether a positive function of one outcome has a finite total.

No sum or quadrature can tell. The predictive of a normal with unknown variance falls to about
exp(−n/2) of its peak before its 1/|y| tail shows, and it is that tail which diverges. So the test
reads the rate of decay, far beyond any mass.
"""

from collections.abc import Callable

import numpy as np
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array
from genbayes._scoring.modes import Link
from genbayes._scoring.supports import bounds

# Further out, rounding in a mass function's log factorials swamps the ratios that rules read.
_FARTHEST_COUNT = 1e8
# Large counts are still followed to this multiple of their median, to get beyond their mass.
_FARTHEST_MULTIPLE = 1e3
# How far a density is followed: in interquartile ranges on the line, or else after a log or logit.
_FARTHEST_WIDTHS = 1e12
_FARTHEST_LOG = 100.0
# It stops short of the last representable point, where the distance to a bound has no digits.
_FARTHEST_SHARE = 0.8
# A tail is read at twice this many points, and one of the outer half must have an estimate.
_OUTER_POINTS = 12
# A decay that is faster than 1/distance by a smaller power than this counts as divergent.
_MARGIN = 0.03


def diverges(
    log_predictive: Callable[[float, float], float],
    support: Constraint,
    quartiles: Array,
    size: int,
) -> bool:
    """Whether exp(log_predictive(y, 1)) has an infinite sum or integral over `support`.

    `log_predictive(y, copies)` is the log density at y when y joins the `size` past outcomes that
    many times. `quartiles` are those of the model fitted to the past.
    """
    lower, upper = bounds(support)
    link = Link(None, None) if support.is_discrete else Link.of(support)
    left, centre, right = np.asarray(link.from_support(quartiles))
    if support.is_discrete:
        far = max(_FARTHEST_COUNT, _FARTHEST_MULTIPLE * abs(centre))
        ends = [np.copysign(far, bound) for bound in (lower, upper) if np.isinf(bound)]
    elif link.is_line:
        ends = [centre + side * _FARTHEST_WIDTHS * (right - left) for side in (-1, 1)]
    else:
        reach = _FARTHEST_SHARE * np.array(link.usable_range())
        ends = np.clip(reach, centre - _FARTHEST_LOG, centre + _FARTHEST_LOG).tolist()

    def tail_exponents(end: float, copies: float) -> Array:
        """Return a in distance × density ∝ distanceᵃ: at `end`, in the limit, and just before.

        The total is finite if the limit is negative.
        """
        # After a log or a logit the range is short, so the points lie closer together.
        ratio = np.e if link.is_line else 1.5
        t = centre + (end - centre) / ratio ** np.arange(2 * _OUTER_POINTS, -1, -1)
        y, log_slope = map(np.asarray, link.to_support(np.round(t) if support.is_discrete else t))
        heights = np.array([log_predictive(point, copies) for point in y]) + log_slope
        exponents = 1 + np.diff(np.where(np.isfinite(heights), heights, np.nan)) / np.log(ratio)
        known = np.flatnonzero(np.isfinite(exponents[1:] + exponents[:-1]))
        if not known.size or np.isnan(heights[-_OUTER_POINTS:]).all():
            raise ValueError(
                f"No estimate was found once an outcome as extreme as {y[-_OUTER_POINTS]:.3g} "
                f"joins the past, so it is unknown whether the quote has a finite total. The score "
                f"must be smooth in the parameters, and have a minimum: try another rule or family."
            )
        before, last = exponents[known[-1] : known[-1] + 2]
        # A rising exponent nears its limit like 1/distance, or up to twice as slowly at first.
        return np.array([last, last + 2 * max(last - before, 0) / (ratio - 1), before])

    def is_heavy(end: float) -> bool:
        last, limit, before = tail_exponents(end, 1)
        if limit > -_MARGIN or link.is_line or abs(last - before) < _MARGIN:
            return limit > -_MARGIN
        # On a log axis, floating point can end before y outweighs a long past, as it must for the
        # tail to show. Counting y many times brings that point within reach.
        return tail_exponents(end, max(size / 2, 1))[1] > -_MARGIN

    return any(is_heavy(end) for end in ends)
