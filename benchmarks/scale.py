"""Time and peak memory on large inputs, each in a fresh process."""

import resource
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import genbayes as gb
from benchmarks.fields import ising
from benchmarks.processes import fresh, timed
from benchmarks.workloads import binary_data, correlated, grouped_data, hierarchy
from tests.models import fit, logistic, regression

huber = partial(regression, loss=gb.losses.Huber(1.0))


class Case(NamedTuple):
    model: Callable
    data: Callable
    eta: Any = gb.Sandwich()
    has_loo: bool = True


def spins(side, shape, rng):
    q = gb.families.Ising(0.2, 0.0, gb.families.lattice(side, side))
    return np.asarray(jax.jit(partial(q.sample, sample_shape=shape))(jax.random.key(0))), side


def measurements(rows, columns, rng):
    X, linear = correlated(rng, rows, columns)
    return X, linear + rng.standard_t(5, rows)


def with_binary_covariates(rows, columns, rng):
    X, y = binary_data(rows, columns, rng)
    return X > 0, y


CASES = {
    "ising-replicates": Case(ising, partial(spins, 10, (1000,))),
    "ising-field": Case(ising, partial(spins, 256, ()), has_loo=False),
    **{
        f"{name}-{rows}": Case(model, partial(data, rows, 10))
        for name, model, data in [
            ("squared", regression, measurements),
            ("logistic", logistic, binary_data),
        ]
        for rows in (100_000, 1_000_000)
    },
    "repeated-100000": Case(logistic, partial(with_binary_covariates, 100_000, 10)),
    **{
        f"safe-bayes-{rows}": Case(huber, partial(measurements, rows, 5), gb.SafeBayes(), False)
        for rows in (1000, 10_000, 100_000)
    },
    "1000-groups": Case(
        partial(hierarchy, groups=996), partial(grouped_data, groups=996, rows=10_000)
    ),
    "1000-coefficients": Case(regression, partial(measurements, 2000, 1000), 0.3, False),
}


def measure(name, args):
    case = CASES[name]
    seconds, result = timed(fit, case.model, *args, eta=case.eta)
    printing = timed(str, result)[0]
    loo = f"{timed(gb.loo, result)[0]:.1f} s" if case.has_loo else ""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    ess = result.summary()["ess_bulk"].min()
    return f"{seconds:.1f} s | {ess:,.0f} | {printing:.1f} s | {loo} | {peak:.2f} GiB"


def simulate(name):
    return CASES[name].data(np.random.default_rng(0))


if __name__ == "__main__":
    print("| input | fit | least ESS | print | loo | peak memory |\n|" + "---|" * 6)
    for name in sys.argv[1:] or CASES:
        print(f"| {name} | {fresh(measure, name, fresh(simulate, name))} |", flush=True)
