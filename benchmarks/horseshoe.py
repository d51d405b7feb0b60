"""The processor time that Sandwich takes on a shrinkage prior, against that of a fixed eta.

The model has a horseshoe prior on the 105 couplings of 15 binary items, and 500 rows.
"""

import time
from itertools import combinations, product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import softmax

import genbayes as gb
from benchmarks.processes import fresh


def pairs_of(items):
    return np.array(list(combinations(range(items), 2)))


def sparse_couplings(spins):
    pairs = pairs_of(spins.shape[1])
    overall = numpyro.sample("overall", dist.HalfCauchy(0.1))
    with numpyro.plate("pairs", len(pairs)):
        local = numpyro.sample("local", dist.HalfCauchy())
        raw = numpyro.sample("raw", dist.Normal())
    coupling = numpyro.deterministic("coupling", overall * local * raw)
    field = numpyro.sample("field", dist.Normal(np.zeros(spins.shape[1]), 2))
    # The pseudolikelihood is a logistic regression of each item on the others.
    upper = jnp.zeros((len(field),) * 2).at[tuple(pairs.T)].set(coupling)
    gb.loss_factor(
        "spins", gb.losses.Logistic(), 2 * (field + spins @ (upper + upper.T)), obs=spins
    )


def chain_of_items(items, rows):
    """Exact draws of items in which only neighbours are coupled, and the true couplings."""
    first, second = pairs_of(items).T
    coupling = 0.4 * (second == first + 1)
    states = np.array(list(product([-1, 1], repeat=items)))
    chances = softmax((states[:, first] * states[:, second]) @ coupling)
    return np.random.default_rng(0).choice(states, rows, p=chances), coupling


def measure(eta):
    """The processor's seconds for a cold fit and its printout, and its rate."""
    spins, _ = chain_of_items(15, 500)
    began = time.process_time()
    str(fit := gb.fit(sparse_couplings, spins, eta=eta, progress_bar=False))
    return time.process_time() - began, fit.eta


if __name__ == "__main__":
    calibrated, eta = fresh(measure, gb.Sandwich())
    print(f"Sandwich: {calibrated:.0f} s", flush=True)
    print(f"The same rate, {eta:.2f}, fixed: {fresh(measure, eta)[0]:.0f} s")
