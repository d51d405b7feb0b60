"""The advice of rules and families, followed on the same input."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import sparse

import genbayes as gb
from genbayes import families, rules
from tests.advice.following import assert_cured, cases
from tests.models import terms_at
from tests.scoring.compiling import quick_jit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]

REAL, VECTOR = constraints.real, constraints.real_vector
LOG, HYVARINEN = rules.Log(), rules.Hyvarinen()
COUNT, PSEUDO = rules.Count(), rules.Pseudolikelihood()
LINE = gb.Unnormalized(lambda x: -(x**2), support=REAL)
HALF_LINE = gb.Unnormalized(lambda x: -x, support=constraints.positive)
COUNTS = families.ConwayMaxwellPoisson(2.0, 1.0)
SQUARE = families.lattice(2, 2)
BITS = np.uint8([0, 1, 1, 0])


def score(q=LINE, obs=1.0, rule=HYVARINEN):
    # One compilation is quicker than one for each operation.
    return quick_jit(lambda: rule(q, obs))()


def of_density(log_density=lambda x: -jnp.sum(x**2), obs=(1.0, 2.0), support=REAL, **options):
    return score(gb.Unnormalized(log_density, support=support, **options), obs)


def of_rule(make, *args, q=LINE, obs=1.0, **options):
    return score(q, obs, make(*args, **options))


def of_spins(graph=SQUARE, obs=(1, 1, -1, 1), coupling=0.3, field=0.0, family=families.Ising):
    return score(family(coupling, field, graph), obs, PSEUDO)


def shifted(**options):
    shift = dist.transforms.AffineTransform(1.0, 1.0, **options)
    return dist.TransformedDistribution(dist.Exponential(), shift)


def binomial(rule=PSEUDO, make=jnp.add):
    def model():
        q = dist.Binomial(make(np.full(3, 2), 3), logits=numpyro.sample("logit", dist.Normal()))
        gb.score_factor("y", rule, q, obs=np.arange(3))

    return terms_at(model, 0)


def entropy_of_bits(**options):
    support = constraints.independent(constraints.boolean, 1)
    return quick_jit(lambda: PSEUDO.entropy(gb.Unnormalized(jnp.sum, support=support, **options)))()


class Simulated(gb.Unnormalized):
    can_sample = True

    def sample(self, key, sample_shape=()):
        return jax.random.normal(key, sample_shape)


def drawn(family):
    return family(lambda x: -(x**2) / 2, support=REAL).sample(jax.random.key(0))


def by(*choices):
    return ({"rule": rule} for rule in choices)


def gap(z):
    """The ordered pair with these free coordinates."""
    return jnp.stack([z[0], z[0] + jnp.exp(z[1])])


REFUSALS = {
    "a point": (partial(score, np.zeros(3)), "use a loss", *by(gb.losses.Squared())),
    "no normaliser": (
        partial(score, q=COUNTS, obs=1, rule=LOG),
        r"Use rules.Count\(\), or give it a NumPyro",
        *by(COUNT),
        {"q": dist.Poisson(2.0)},
    ),
    "counts": (partial(score, COUNTS, 1), r"Use rules.Count\(\)\.", *by(COUNT)),
    "spins": (
        partial(score, families.Ising(0.3, 0.0, SQUARE), [1] * 4),
        "Use rules.Pseudolikelihood",
        *by(PSEUDO),
    ),
    "a half-line": (
        partial(score, HALF_LINE, rule=rules.LogCosh()),
        "Use rules.Hyvarinen",
        *by(HYVARINEN),
    ),
    "a density as counts": (partial(score, rule=COUNT), "Use rules.Hyvarinen", *by(HYVARINEN)),
    "a fixed total": (
        partial(score, dist.Multinomial(2, np.ones(2) / 2), [1, 1], rule=PSEUDO),
        "Use rules.Log",
        *by(LOG),
    ),
    "an ordered vector": (
        partial(of_density, support=constraints.ordered_vector),
        "free coordinates",
        partial(of_density, lambda z: z[1] - jnp.sum(gap(z) ** 2), (1.0, 0.0), VECTOR),
    ),
    "a point mass": (
        partial(score, dist.RightCensoredDistribution(dist.Normal(), np.array(True))),
        "point mass.*Use rules.Log",
        *by(LOG),
    ),
    "a hidden boundary": (
        partial(score, q=shifted(), obs=2.0),
        "domain=, or use rules.Log",
        {"q": shifted(domain=constraints.positive)},
        *by(LOG),
    ),
    "a long range": (
        partial(score, dist.Binomial(10**9, 0.5), 1, rule=PSEUDO),
        "over the limit.*rules.Count",
        *by(COUNT),
    ),
    "a traced range": (binomial, "NumPy arrays, or use", {"make": np.add}, *by(COUNT)),
    "an integral over a vector": (
        partial(score, q=dist.Dirichlet(np.ones(2)), obs=[0.3, 0.7], rule=rules.CRPS()),
        r"Use rules.Hyvarinen\(\) or rules.Log",
        *by(HYVARINEN, LOG),
    ),
    "an average with no simulator": (
        entropy_of_bits,
        "event_shape, or average",
        {"event_shape": (2,)},
    ),
    "no simulator": (
        partial(drawn, family=gb.Unnormalized),
        "genbayes.families, or subclass",
        {"family": Simulated},
        quick_jit(lambda: COUNTS.sample(jax.random.key(0))),
    ),
    "a number as a weight": (
        partial(rules.Hyvarinen, 2.0),
        r"2.0 \* Hyvarinen",
        partial(score, rule=2.0 * HYVARINEN),
    ),
    "a power of 0": (
        partial(rules.DensityPower, 0),
        "rules.Log",
        partial(score, dist.Normal(), rule=LOG),
    ),
    "a class as a rule": (
        partial(of_rule, rules.Conditional, rule=rules.Log, q=dist.Bernoulli(0.3), obs=1),
        r"such as rules.Log\(\)",
        *by(LOG),
    ),
    "phi of another degree": (
        partial(of_rule, rules.FromCliques, phi=lambda q: -q @ q, q=COUNTS, obs=1),
        "q times a function of ratios",
        {"phi": lambda q: -q.sum() * jnp.sum((q / q.sum()) ** 2)},
    ),
    "a convex entropy": (
        partial(of_rule, rules.FromEntropy, entropy=lambda q: q @ q, q=dist.Bernoulli(0.3), obs=1),
        "change its sign",
        {"entropy": lambda q: -q @ q},
    ),
    "values outside the support": (
        partial(score, COUNTS, obs=[1, -1], rule=COUNT),
        "Recode or drop",
        {"obs": [1]},
    ),
    "a density of many values": (
        partial(of_density, log_density=lambda x: -((x - np.arange(2)) ** 2)),
        "given=",
        {"log_density": lambda x, mean: -((x - mean) ** 2), "given": (np.arange(2),)},
    ),
    "a vector on the line": (
        partial(of_density, event_shape=(2,)),
        "constraints.independent",
        {"support": constraints.independent(REAL, 1)},
    ),
    "a shared array in given": (
        partial(of_density, lambda x, m, c: -c.sum() * (x - m) ** 2, given=([0, 1], [1, 2, 3])),
        "close over",
        partial(of_density, lambda x, m: -6 * (x - m) ** 2, given=([0, 1],)),
    ),
    "replicates last": (
        partial(of_density, obs=np.ones((2, 3)), support=VECTOR, event_shape=(2,)),
        "replicates first",
        {"obs": np.ones((2, 3)).T},
    ),
    "too few rows of q": (
        partial(score, q=dist.Normal(np.zeros(2)), obs=np.ones(3)),
        "one row per observation",
        {"q": dist.Normal(np.zeros(3))},
    ),
    "too many coefficients": (
        lambda natural=(1, 2): score(gb.ExponentialFamily(jnp.sin, natural, support=REAL)),
        "one entry per statistic",
        {"natural": [1]},
    ),
    "bits as spins": (partial(of_spins, obs=BITS), "signed dtype", {"obs": 2 * np.int8(BITS) - 1}),
    "a grid": (partial(of_spins, obs=np.ones((2, 2))), "Flatten", {"obs": np.ones(4)}),
    "an isolated node": (
        partial(of_spins, graph=[(0, 1), (1, 2)]),
        "pass a sparse matrix",
        {"graph": sparse.csr_array(np.pad(np.eye(3, k=1) + np.eye(3, k=-1), (0, 1)))},
    ),
    "a loop": (partial(of_spins, graph=[(0, 3), (1, 1)]), "Remove the loop", {"graph": [(0, 3)]}),
    "a node below 0": (partial(of_spins, graph=[(-1, 2)]), "counted from 0", {"graph": [(0, 3)]}),
    "a traced graph": (
        lambda: quick_jit(of_spins)(np.array([(0, 3)])),
        "pass a NumPy array",
        partial(of_spins, np.array([(0, 3)])),
    ),
    "too few couplings": (
        partial(of_spins, coupling=np.ones(3)),
        "one number, or one per edge",
        {"coupling": 1.0},
        {"coupling": np.ones(4)},
    ),
    "no states": (
        partial(of_spins, obs=[0, 1, 2, 0], family=families.Potts),
        r"zeros\(K\)",
        {"field": np.zeros(3)},
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)
