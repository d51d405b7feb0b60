"""A regression on 1,000 correlated covariates and 2,000 rows, at a fixed eta, beside NumPyro.

NumPyro may take an hour, so it is stopped once it has run for a multiple of our median time.
"""

import multiprocessing

import numpy as np
import numpyro

from benchmarks import peers
from benchmarks.processes import fresh, timed
from benchmarks.scale import CASES
from tests.models import coefficients, fit

CASE = CASES["1000-coefficients"]
RUNS, PATIENCE = 3, 5


def data(seed):
    return CASE.data(np.random.default_rng(seed))


def ours(seed):
    seconds, result = timed(fit, CASE.model, *data(seed), eta=CASE.eta)
    return seconds, result.summary()["ess_bulk"].min()


def by_hand(X, y):
    numpyro.factor("y", -CASE.eta * ((y - X @ coefficients(X)) ** 2).sum())


def theirs(is_dense, begun):
    peers.configure()
    mcmc, args = peers.numpyro_mcmc(by_hand, is_dense), data(0)
    begun.set()
    peers.run_mcmc(mcmc, args, 0)


if __name__ == "__main__":
    seconds, ess = np.median([fresh(ours, seed) for seed in range(RUNS)], axis=0)
    print(f"genbayes: {seconds:.1f} s, least ESS {ess:,.0f}", flush=True)
    context = multiprocessing.get_context("spawn")
    for is_dense in (False, True):
        process = context.Process(target=theirs, args=(is_dense, begun := context.Event()))
        process.start()
        begun.wait()
        waited, _ = timed(process.join, PATIENCE * seconds)
        outcome = "was stopped" if process.is_alive() else f"ended with code {process.exitcode}"
        process.kill()
        print(f"NumPyro, dense_mass={is_dense}: {outcome} after {waited:.0f} s", flush=True)
