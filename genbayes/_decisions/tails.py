"""Whether a positive function of one outcome has a finite total.

No sum or quadrature can tell. The quote of a normal with unknown variance falls to about
exp(−n/2) of its peak before its 1/|y| tail shows, and it is that tail which diverges. So the test
reads the rate of decay, far beyond any mass.
"""

from collections.abc import Callable

import numpy as np
from numpyro.distributions.constraints import Constraint

from genbayes._scoring.arrays import Array
from genbayes._scoring.axis import Axis
from genbayes._scoring.supports import bounds

# Further out, rounding in a mass function's log factorials swamps the ratios that rules read.
_FARTHEST_COUNT = 1e8
_FARTHEST_WIDTHS = 1e12
_FARTHEST_LOG = 100.0
# A decay that is faster than 1/distance by a smaller power than this counts as divergent.
_MARGIN = 0.03


def diverges(
    log_quote: Callable[[float, float], float], support: Constraint, bulk: Array, size: int
) -> bool:
    """Whether exp(log_quote(y, 1)) has an infinite sum or integral over `support`.

    `log_quote(y, copies)` is the quote if y counted that many times beside `size` past outcomes,
    and `bulk` is three increasing points about its centre.
    """
    lower, upper = bounds(support)
    axis = Axis(None, None) if support.is_discrete else Axis.of(support)
    left, centre, right = np.asarray(axis.from_support(bulk))
    if support.is_discrete:
        far = max(_FARTHEST_COUNT, 1e3 * abs(centre))
        ends = [np.copysign(far, bound) for bound in (lower, upper) if np.isinf(bound)]
    elif axis.is_line:
        ends = [centre + side * _FARTHEST_WIDTHS * (right - left) for side in (-1, 1)]
    else:
        # Short of the last representable point, where the distance to the bound has no digits.
        reach = 0.8 * np.array(axis.reach())
        ends = np.clip(reach, centre - _FARTHEST_LOG, centre + _FARTHEST_LOG).tolist()

    def powers(end: float, copies: float) -> Array:
        """The power by which distance × density grows: at `end`, in the limit, and just before."""
        ratio = np.e if axis.is_line else 1.5
        t = centre + (end - centre) / ratio ** np.arange(24, -1, -1)
        y, log_slope = map(np.asarray, axis.to_support(np.round(t) if support.is_discrete else t))
        heights = np.array([log_quote(point, copies) for point in y]) + log_slope
        exponents = 1 + np.diff(np.where(np.isfinite(heights), heights, np.nan)) / np.log(ratio)
        known = np.flatnonzero(np.isfinite(exponents[1:] + exponents[:-1]))
        if not known.size or np.isnan(heights[-12:]).all():
            raise ValueError(
                f"No estimate was found once an outcome as extreme as {y[-12]:.3g} joins the past, "
                f"so it is unknown whether the quote has a finite total. The score must be "
                f"smooth in the parameters, and have a minimum: try another rule or family."
            )
        before, last = exponents[known[-1] : known[-1] + 2]
        # A rising exponent nears its limit like 1/distance, or up to twice as slowly at first.
        return np.array([last, last + 2 * max(last - before, 0) / (ratio - 1), before])

    def heavy(end: float) -> bool:
        last, limit, before = powers(end, 1)
        if limit > -_MARGIN or axis.is_line or abs(last - before) < _MARGIN:
            return limit > -_MARGIN
        # On a log axis, floating point can end before y outweighs a long past, as it must for the
        # tail to show. Counting y many times brings that point within reach.
        return powers(end, max(size / 2, 1))[1] > -_MARGIN

    return any(heavy(end) for end in ends)
