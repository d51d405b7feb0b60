"""The advice on fits that cannot be compared, followed on the same input."""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import genbayes as gb
from genbayes import rules
from tests.advice.following import assert_cured, brief, cases

pytestmark = pytest.mark.slow

Y, OLD, HELD_OUT = np.random.default_rng(0).normal(10, 1, (3, 20))
FLOORS = np.linspace(1, 2, 20)
LOG = rules.Log()


def borrowing(discount):
    q = dist.Normal(numpyro.sample("theta", dist.Normal(10)))
    numpyro.sample("y", q, obs=Y)
    with handlers.scale(scale=np.array(discount)):
        numpyro.sample("old", q, obs=OLD)


def discounted(discounts=(0.25, 0.5), **options):
    fits = (brief(borrowing, discount, eta=1, **options) for discount in discounts)
    return gb.compare(dict(zip("ab", fits, strict=True)))["loss"].to_numpy()


def scored(family, rule, y):
    gb.score_factor("y", rule, family(numpyro.sample("theta", dist.LogNormal(2))), obs=y)


@cache
def fitted(family, rule, is_rounded=False):
    return brief(scored, family, rule, Y.round() if is_rounded else Y, eta=1)


def compared(first, second, rule, is_rounded=False):
    fits = {"a": fitted(first, rule, is_rounded), "b": fitted(second, rule, is_rounded)}
    return gb.compare(fits)["loss"].to_numpy()


def geometric(mean):
    return dist.Geometric(1 / (1 + mean))


def above_floors(mean):
    return dist.TruncatedNormal(mean, low=FLOORS)


def held_out_loss(family):
    draws = fitted(family, LOG, True).predict(family, LOG, None)["y"]
    return gb.losses.Squared()(draws.mean(), HELD_OUT.round())


REFUSALS = {
    "other discounts": (
        discounted,
        "weights or masks differ. Give both the same.*leave that site out of data_sites",
        {"discounts": (0.5, 0.5)},
        {"data_sites": ["y"]},
    ),
    "a probability and a density": (
        partial(compared, dist.Poisson, second=dist.Normal, rule=LOG, is_rounded=True),
        "Give the models one support, or score the output of fit.predict",
        {"second": geometric},
        lambda: [held_out_loss(family) for family in (dist.Poisson, dist.Normal)],
    ),
    "a limit for each row": (
        partial(compared, above_floors, dist.Normal, rule=rules.Hyvarinen()),
        r"one weight.*h\(x\) is 0 at every limit.*beyond the innermost",
        {"rule": rules.Hyvarinen(weight=lambda x: jnp.maximum(x - FLOORS.max(), 0) ** 2)},
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)
