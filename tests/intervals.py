"""Reading and comparing the intervals of fits, and a one-way layout in any coding."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import genbayes as gb
from tests.assertions import assert_within_mcse
from tests.models import draws_of, fit

calibrated = partial(fit, eta=gb.Sandwich(), num_chains=2, num_warmup=200)


def interval(result, site, level=0.95):
    """The ends of the central interval of each entry, along the first axis."""
    return np.quantile(result.get_samples()[site], [(1 - level) / 2, (1 + level) / 2], axis=0)


def assert_same_intervals(first, second, site):
    for prob in (0.025, 0.975):
        draws = [draws_of(result, site) for result in (first, second)]
        ends = [np.quantile(x, prob, axis=(0, 1)) for x in draws]
        errors = [
            array_stats.mcse(x, chain_axis=0, draw_axis=1, method="quantile", prob=prob)
            for x in draws
        ]
        assert_within_mcse(*ends, np.hypot(*errors))


def one_way(levels, y, coding):
    """The level means are `coding @ beta`, and have the same vague prior in every coding."""
    prior = dist.MultivariateNormal(np.zeros(len(coding)), precision_matrix=coding.T @ coding / 1e6)
    means = coding @ numpyro.sample("beta", prior)
    numpyro.deterministic("derived", np.vstack([np.eye(len(coding)), contrasts(coding)]) @ means)
    gb.loss_factor("y", gb.losses.Squared(), means[levels], obs=y)


def contrasts(coding):
    """The differences between each level and the next."""
    return np.diff(np.eye(len(coding)), axis=0)
