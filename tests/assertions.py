"""The one tolerance that tests of random results share."""

import numpy as np
from arviz_stats.base import array_stats


def assert_within_mcse(value, exact, mcse):
    """`value` lies within 4 Monte Carlo standard errors of `exact`."""
    distance = np.abs(np.asarray(value) - exact) / mcse
    assert np.all(distance <= 4), f"{value} is {distance} standard errors from {exact}"


def assert_moments(draws, mean, sd):
    """Draws, shaped (chain, draw, ...), have this mean and sd within Monte Carlo error."""
    # The variance is checked as a mean of squares. NUTS's antithetic draws give those a smaller
    # effective size than they give the mean.
    squares = (draws - draws.mean((0, 1))) ** 2
    for values, exact in [(draws, mean), (squares, np.square(sd))]:
        mcse = array_stats.mcse(values, chain_axis=0, draw_axis=1)
        assert_within_mcse(values.mean((0, 1)), exact, mcse)
