"""The one tolerance that tests of random results share."""

import numpy as np
from arviz_stats.base import array_stats


def assert_within_mcse(value, exact, mcse):
    """`value` lies within 4 Monte Carlo standard errors of `exact`."""
    distance = np.abs(np.asarray(value) - exact) / mcse
    assert np.all(distance <= 4), f"{value} is {distance} standard errors from {exact}"


def assert_moments(draws, mean, sd):
    """Draws, shaped (chain, draw, ...), have this mean and sd within Monte Carlo error."""
    for method, value, exact in [("mean", draws.mean((0, 1)), mean), ("sd", draws.std((0, 1)), sd)]:
        mcse = array_stats.mcse(draws, chain_axis=0, draw_axis=1, method=method)
        assert_within_mcse(value, exact, mcse)
