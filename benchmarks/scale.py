"""Time and peak memory on large inputs, each in a fresh process."""

import resource
import sys
from functools import partial

import jax
import numpy as np

import genbayes as gb
from benchmarks.fields import ising
from benchmarks.processes import fresh, timed
from benchmarks.workloads import correlated
from tests.models import fit, regression


def spins(side, shape):
    q = gb.families.Ising(0.2, 0.0, gb.families.lattice(side, side))
    return np.asarray(jax.jit(partial(q.sample, sample_shape=shape))(jax.random.key(0))), side


def rows(count):
    rng = np.random.default_rng(0)
    X, linear = correlated(rng, count, 10)
    return X, linear + rng.standard_t(5, count)


def measure(model, args, with_loo):
    seconds, result = timed(fit, model, *args, eta=gb.Sandwich())
    printing = timed(str, result)[0]
    loo = f"{timed(gb.loo, result)[0]:.1f} s" if with_loo else ""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{seconds:.1f} s | {printing:.1f} s | {loo} | {peak:.2f} GiB"


CASES = {
    "ising-replicates": (ising, partial(spins, 10, (1000,)), True),
    "ising-field": (ising, partial(spins, 256, ()), False),
    "100,000-rows": (regression, partial(rows, 100_000), True),
    "1,000,000-rows": (regression, partial(rows, 1_000_000), True),
}

if __name__ == "__main__":
    print("| input | fit with Sandwich | print | loo | peak memory |\n|" + "---|" * 5)
    for name in sys.argv[1:] or CASES:
        model, simulate, with_loo = CASES[name]
        print(f"| {name} | {fresh(measure, model, fresh(simulate), with_loo)} |", flush=True)
