"""The advice of Bayes acts, extended likelihoods, quotes and worst cases, on the same input."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import genbayes as gb
from tests.advice.following import assert_cured, cases
from tests.scoring.compiling import quick_jit

pytestmark = pytest.mark.slow

DRAWS = np.random.default_rng(0).normal(size=400)
GAPPED = np.r_[np.nan, DRAWS[1:]]
FOUR = (0.0, 1.0, 2.0, 4.0)
SQUARED = gb.losses.Squared()
FAMILY = gb.families.GaussianGraphical(np.zeros(2), np.eye(2))
act = partial(gb.bayes_act, loss=SQUARED, q=DRAWS)
worst = partial(gb.worst_case, losses=DRAWS, radius=0.1)


def extended(inside=lambda q: q, outside=lambda q: q, y=DRAWS):
    base = inside(dist.Normal(np.zeros(len(y))))
    return outside(gb.ExtendedLikelihood(base, SQUARED, 1.0)).log_prob(y)


@cache
def quoted(family, past=(1, 1, 1), start=0.0, rule=None):
    return gb.sequential_quote(family, past, start=start, rule=rule)


def coin(logit):
    return dist.Bernoulli(logits=logit)


def as_event(q):
    return q.to_event(1)


REFUSALS = {
    "an act with no normaliser": (
        partial(act, q=FAMILY),
        "Pass draws from q",
        lambda: act(q=quick_jit(lambda: FAMILY.sample(jax.random.key(0), (400,)))()),
    ),
    "an act over wide counts": (
        partial(act, loss=gb.losses.Absolute(), q=dist.Geometric(1e-5)),
        "pass draws",
        {"q": np.random.default_rng(0).geometric(1e-5, 400) - 1},
    ),
    "an act on a vector": (
        partial(act, loss=gb.losses.Absolute(), q=dist.MultivariateNormal(0.0, np.eye(2))),
        "each coordinate separately",
        {"q": dist.Normal(np.zeros(2))},
    ),
    "a class": (partial(act, loss=gb.losses.Squared), "parentheses", {"loss": SQUARED}),
    "a summed loss": (
        partial(act, loss=lambda act, y: jnp.sum((act - y) ** 2)),
        "Remove any sum",
        {"loss": lambda act, y: (act - y) ** 2},
    ),
    "a margin without labels": (
        partial(act, loss=gb.losses.Logistic(), q=dist.Poisson(1.0)),
        "dist.Bernoulli",
        {"q": coin(1.0)},
    ),
    "all the sites": (partial(act, q={"y": DRAWS}), r"Pick one of \['y'\]", {"q": DRAWS}),
    "a vector base": (
        partial(extended, inside=as_event),
        "to_event.*not on its base",
        partial(extended, outside=as_event),
    ),
    "a masked base": (
        partial(extended, inside=lambda q: q.mask(DRAWS > 0)),
        "mask.*not on its base",
        partial(extended, outside=lambda q: q.mask(DRAWS > 0)),
    ),
    "NaN observed": (
        partial(extended, y=GAPPED),
        "Drop those rows, or fill and mask",
        {"y": GAPPED[1:]},
        {"y": np.nan_to_num(GAPPED), "outside": lambda q: q.mask(np.isfinite(GAPPED))},
    ),
    "a wide radius": (
        partial(worst, losses=DRAWS[:40], radius=1.0),
        "take more draws",
        {"losses": DRAWS},
    ),
    "chains": (
        partial(worst, losses=DRAWS.reshape(2, 100, 2)),
        "Merge",
        {"losses": DRAWS.reshape(-1, 2)},
    ),
    "a NaN loss": (
        partial(worst, losses=GAPPED),
        "a finite loss",
        {"losses": np.nan_to_num(GAPPED)},
    ),
    "acts on other draws": (
        partial(worst, losses={"a": DRAWS, "b": np.zeros(3)}),
        "same draws, or a single number",
        {"losses": {"a": DRAWS, "b": np.zeros(400)}},
        {"losses": {"a": DRAWS, "b": 0.0}},
    ),
    "a constrained parameter": (
        partial(quoted, dist.Bernoulli),
        "unconstrained parameters",
        lambda: quoted(coin).mean,
    ),
    "a tail with no estimate": (
        partial(quoted, dist.Laplace, FOUR, 1.5),
        "as extreme as.*another rule or family",
        lambda: quoted(dist.Laplace, FOUR, 1.5, gb.rules.CRPS()).log_normalizer,
        lambda: quoted(dist.Normal, FOUR, 1.5).log_normalizer,
    ),
    "a quote over wide counts": (
        partial(quoted, lambda a: dist.Geometric(logits=a - 12), (9e4, 2e5)),
        "continuous family for large counts",
        lambda: quoted(lambda a: dist.Normal(1e5 * a, 1e5), (9e4, 2e5)).log_normalizer,
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)


def test_a_quote_that_is_built_first_can_be_used_under_jit():
    with pytest.raises(TypeError, match="Build the quote first"):
        quick_jit(lambda y: gb.sequential_quote(coin, [1, 1, 1], start=0.0).log_prob(y))(1)
    assert quick_jit(quoted(coin).log_prob)(1) == pytest.approx(np.log(0.8), abs=1e-3)


def test_a_dict_of_acts_has_a_best_one():
    with pytest.raises(ValueError, match="a dict of their losses"):
        _ = worst().best_act
    assert worst(losses={"gamble": DRAWS, "safe": 0.1}).best_act == "safe"
