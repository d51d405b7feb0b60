"""How often 95% intervals cover, for models with no normaliser."""

from functools import cache, partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy.stats import truncnorm

import genbayes as gb
from benchmarks.study import Scenario, main
from genbayes.families import ERGM, ConwayMaxwellPoisson, Ising, lattice

NODES = 20


def vague(name):
    return numpyro.sample(name, dist.Normal(0, 10))


def ising(spins, side=32):
    q = Ising(vague("coupling"), vague("field"), lattice(side, side))
    gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=spins)


def counts(x, y):
    rate = jax.numpy.exp(vague("intercept") + vague("slope") * x)
    q = ConwayMaxwellPoisson(rate, numpyro.sample("dispersion", dist.LogNormal(0, 2)))
    gb.score_factor("y", gb.rules.Count(), q, obs=y)


def truncated(x):
    mean, sd = vague("mean"), numpyro.sample("sd", dist.LogNormal(0, 2))
    q = gb.Unnormalized(lambda x: -(((x - mean) / sd) ** 2) / 2, support=constraints.positive)
    gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)


def network(ties):
    q = ERGM(NODES, edges=vague("edges"), gwesp=vague("gwesp"), sweeps=15)
    gb.score_factor("ties", gb.rules.Pseudolikelihood(), q, obs=ties)


@cache
def simulator(coupling):
    """The sampler of one 32 × 32 field, or with no coupling, of one network."""
    q = Ising(coupling, 0.0, lattice(32, 32)) if coupling else ERGM(NODES, edges=-2.0, gwesp=0.4)
    return jax.jit(q.sample)


def one_observation(coupling, rng, n):
    return (np.asarray(simulator(coupling)(jax.random.key(rng.integers(2**31)))),), {}


def count_data(rng, n):
    x, values = rng.uniform(-1, 1, n), np.arange(200)
    logits = np.outer(0.7 + 0.5 * x, values) - 0.6 * np.cumsum(np.log(np.maximum(values, 1)))
    return (x, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)), {}


SCENARIOS = {
    "Ising-0.2": Scenario(ising, partial(one_observation, 0.2), {"coupling": 0.2, "field": 0}),
    "Ising-0.35": Scenario(ising, partial(one_observation, 0.35), {"coupling": 0.35, "field": 0}),
    "Conway-Maxwell-Poisson": Scenario(
        counts, count_data, {"intercept": 0.7, "slope": 0.5, "dispersion": 0.6}
    ),
    "truncated-normal": Scenario(
        truncated,
        lambda rng, n: ((truncnorm.rvs(-0.5, np.inf, 0.5, size=n, random_state=rng),), {}),
        {"mean": 0.5, "sd": 1},
    ),
    "ERGM": Scenario(network, partial(one_observation, None), {"edges": -2.0, "gwesp": 0.4}),
}

if __name__ == "__main__":
    main(__doc__, SCENARIOS, [1000], {"Sandwich": gb.Sandwich(), "eta=1": 1}, datasets=300)
