"""Fits on a GPU, beside NumPyro on the same GPU: cold, in float64, and the median of 3 runs."""

import sys
from functools import partial

import jax
import numpy as np
import numpyro

from benchmarks import loops, peers
from benchmarks.processes import fresh, timed
from benchmarks.speed import disagreement, with_genbayes
from benchmarks.workloads import WORKLOADS, binary_data
from tests.models import logistic

RUNS = 3
HIERARCHY = WORKLOADS["hierarchy"]
MODELS = {
    "million-rows": (logistic, partial(binary_data, 1_000_000, 10)),
    "hierarchy": (HIERARCHY.ours, HIERARCHY.data),
}


def theirs(model, args, seed):
    numpyro.enable_x64()
    mcmc = peers.numpyro_mcmc(model, chain_method="vectorized")
    return peers.run_mcmc(mcmc, args, seed)


def on_the_gpu(function, *args):
    assert jax.default_backend() == "gpu", "JAX has found no GPU"
    return function(*args)


def draws_by(sampler, name, seed):
    model, simulate = MODELS[name]
    seconds, draws = timed(sampler, model, simulate(np.random.default_rng(seed)), seed)
    return seconds, np.dstack([draws[site].reshape(4, 1000, -1) for site in sorted(draws)])


def compare(name):
    run = partial(fresh, on_the_gpu)
    if name == "Coverage":
        seconds, rates = np.median([run(loops.bootstrap) for _ in range(RUNS)], axis=0)
        return loops.report(name, seconds, "MCMC.run", run(loops.bootstrap_loop, rates))
    runs = [
        [run(draws_by, one, name, seed) for one in (with_genbayes, theirs)] for seed in range(RUNS)
    ]
    gap = max(disagreement(first[1], second[1]) for first, second in runs)
    seconds, other = np.median([[time for time, _ in pair] for pair in runs], axis=0)
    return loops.report(f"{name} (largest gap {gap:.1f})", seconds, "NumPyro", other)


if __name__ == "__main__":
    print("| work | genbayes | alternative | ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or [*MODELS, "Coverage"]:
        compare(name)
