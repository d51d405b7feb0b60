"""`compare` takes fits whose losses are on one scale, and no others."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import genbayes as gb
from genbayes import families, rules
from genbayes._checks.comparability import require_comparable
from genbayes._dependence.choices import design_of
from tests.models import coefficients, fit, target_of

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.normal(10, 1, 60)
COUNTS = 1 + RNG.binomial(5, 0.4, 60)
SHARES = RNG.dirichlet(np.ones(3), 60)
SPINS = RNG.choice([-1, 1], (60, 3))


def check(*models):
    """The check of `compare`, on models that are only traced."""
    handles = {}
    with jax.enable_x64():
        for name, model in zip("abc", models, strict=False):
            target = target_of(model)
            problem = SimpleNamespace(
                target=target, design=design_of(target, None, None, np.zeros(target.size))
            )
            draws = SimpleNamespace(flat=np.zeros((1, target.size)))
            handles[name] = SimpleNamespace(problem=problem, draws=draws)
        require_comparable(handles)


def scored(rule, quote, obs):
    def model():
        q = quote(numpyro.sample("theta", dist.LogNormal(2, 1)))
        if rule is None:
            numpyro.sample("x", q, obs=obs)
        else:
            gb.score_factor("x", rule, q, obs=obs)

    return model


def gamma(theta):
    return dist.Gamma(theta**2, theta)


def truncated(theta):
    return dist.TruncatedNormal(theta, low=1.0, high=20.0)


def binomial(theta):
    return dist.Binomial(8, logits=theta)


def from_one(theta):
    return gb.Unnormalized(lambda x: -theta * x, support=dist.constraints.positive_integer)


def dirichlet(theta):
    return dist.Dirichlet(theta * np.ones(3))


def normal_vector(theta):
    return dist.MultivariateNormal(theta * np.ones(3), np.eye(3))


def ising(edges):
    return lambda theta: families.Ising(theta, np.zeros(3), edges)


UNLIKE = {
    "a boundary": (rules.Hyvarinen(), gamma, dist.Normal, X),
    "two boundaries": (rules.Hyvarinen(), gamma, truncated, X),
    "a sum": (rules.Log() + 2 * rules.Hyvarinen(), gamma, dist.Normal, X),
    "an inner rule": (rules.Conditional(rules.Hyvarinen()), gamma, dist.Normal, X),
    "a simplex": (rules.Hyvarinen(), dirichlet, normal_vector, SHARES),
    "a likelihood on a simplex": (None, dirichlet, normal_vector, SHARES),
    "a probability and a density": (rules.Log(), dist.Poisson, dist.Normal, COUNTS),
    "a vector and its entries": (rules.Brier(), normal_vector, dist.Normal, SHARES),
    "the lowest count": (rules.Count(), dist.Poisson, from_one, COUNTS),
    "a cycle": (rules.DiscreteFisher(), dist.Poisson, binomial, COUNTS),
    "neighbours": (rules.ProbabilityFlow(), dist.Poisson, binomial, COUNTS),
}
LIKE = {
    "log score": (rules.Log(), gamma, dist.Normal, X),
    "likelihood": (None, gamma, dist.Normal, X),
    "density power": (rules.DensityPower(0.5), gamma, dist.Normal, X),
    "CRPS": (rules.CRPS(), dist.Poisson, dist.Normal, COUNTS),
    "one weight": (rules.Hyvarinen(lambda x: x**2), gamma, dist.Normal, X),
    "one boundary": (rules.Hyvarinen(), gamma, dist.LogNormal, X),
    "a vector and its entries": (rules.Hyvarinen(), normal_vector, dist.Normal, SHARES),
    "the highest count": (rules.Count(), dist.Poisson, binomial, COUNTS),
    "two graphs": (rules.Pseudolikelihood(), ising([(0, 2)]), ising([(0, 1), (1, 2)]), SPINS),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_scores_whose_form_follows_the_support_are_refused(case):
    rule, first, second, obs = UNLIKE[case]
    with pytest.raises(ValueError, match="not comparable"):
        check(scored(rule, first, obs), scored(rule, second, obs))


@pytest.mark.parametrize("case", LIKE)
def test_scores_of_one_form_are_taken(case):
    rule, first, second, obs = LIKE[case]
    check(scored(rule, first, obs), scored(rule, second, obs))


def test_the_form_is_seen_inside_a_scan():
    def in_a_scan(quote):
        def model():
            theta = numpyro.sample("theta", dist.LogNormal())
            scan(
                lambda _, x: (0, gb.score_factor("x", rules.Hyvarinen(), quote(theta), obs=x)), 0, X
            )

        return model

    check(in_a_scan(gamma), in_a_scan(dist.LogNormal))
    with pytest.raises(ValueError, match="one weight"):
        check(in_a_scan(gamma), in_a_scan(dist.Normal))


def advised_rule(error):
    return eval(re.search(r"gb\.rules\.Hyvarinen\(weight=.*\)", str(error.value))[0])


def test_the_advised_weight_vanishes_at_the_narrowest_limits():
    with pytest.raises(ValueError, match="one weight") as error:
        check(*(scored(rules.Hyvarinen(), q, X) for q in (gamma, dist.Normal, truncated)))
    assert [advised_rule(error).weight(x) for x in (1, 2, 20)] == [0, 18**2, 0]


def test_the_advice_for_a_gamma_against_a_normal_works():
    def fits(rule):
        return {q.__name__: fit(scored(rule, q, X), eta=0.01) for q in (gamma, dist.Normal)}

    with pytest.raises(ValueError, match="one weight") as error:
        gb.compare(fits(rules.Hyvarinen()))
    table = gb.compare(fits(advised_rule(error)))
    # Both have a mean near 10 and an sd of 1, so they are too alike for 60 rows to tell apart.
    assert table["difference"].max() < 4 * table["difference_se"].max()


# Few rows are heavy. The first column predicts those, and the second the many light ones.
IS_HEAVY = np.arange(60) < 12
WEIGHTS = np.where(IS_HEAVY, 4.6, 0.1)
SIGNAL = RNG.normal(size=60)
COLUMNS = {"heavy": (SIGNAL * IS_HEAVY)[:, None], "light": (SIGNAL * ~IS_HEAVY)[:, None]}
Y = 3 * SIGNAL + RNG.normal(size=60)


def weighted(X, kind, scale, weight=1.0):
    mean = X @ coefficients(X)
    with handlers.scale(scale=scale):
        if kind == "likelihood":
            numpyro.sample("y", dist.Normal(mean), obs=Y)
        else:
            gb.loss_factor("y", gb.losses.Squared(), mean, obs=Y, weight=weight * np.ones(60))


@pytest.mark.parametrize("kind", ["loss", "likelihood"])
def test_the_model_that_predicts_the_heavy_rows_wins(kind):
    fits = {name: fit(weighted, X, kind, WEIGHTS, eta=0.5) for name, X in COLUMNS.items()}
    assert list(gb.compare(fits).index) == ["heavy", "light"]
    with pytest.raises(ValueError, match=r"weights.*data_sites"):
        gb.compare({**fits, "even": fit(weighted, COLUMNS["heavy"], kind, np.ones(60), eta=0.5)})


def test_a_scale_is_a_weight():
    X = COLUMNS["heavy"]
    by_scale = fit(weighted, X, "loss", WEIGHTS, eta=0.5)
    by_weight = fit(weighted, X, "loss", np.ones(60), WEIGHTS, eta=0.5)
    table = gb.compare({"scale": by_scale, "weight": by_weight})
    assert table["difference"].max() < 1e-6 * table["loss"].max()
    exact = WEIGHTS * (Y - by_scale.get_samples()["beta"] @ X.T) ** 2
    found = by_scale.to_arviz(pointwise=True)["loss"]["y"].values
    np.testing.assert_allclose(found.reshape(exact.shape), exact, rtol=1e-5)


class Setting:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "make",
    [
        lambda power: lambda act, obs, *, p=power: abs(obs - act) ** p,
        lambda power: (lambda held: lambda act, obs: abs(obs - act) ** held.value)(Setting(power)),
        lambda power: (lambda p: lambda act, obs: abs(obs - act) ** p)(jnp.clip(power, 0, 9)),
    ],
)
def test_custom_losses_differ_by_whatever_they_hold(make):
    def with_power(power, obs):
        return lambda: gb.loss_factor("y", make(power), numpyro.sample("a", dist.Normal()), obs=obs)

    check(with_power(1.0, [0.0, 1]), with_power(1.0, [-0.0, 1]))
    with pytest.raises(ValueError, match="losses differ"):
        check(with_power(1.0, [0.0, 1]), with_power(2.0, [0.0, 1]))
