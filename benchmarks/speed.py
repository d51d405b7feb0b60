"""genbayes beside other samplers, cold, in float64: least bulk ESS per second, median of 3 runs."""

import importlib
import sys

import jax
import numpy as np
from arviz_stats.base import array_stats

from benchmarks.peers import PEERS, configure
from benchmarks.processes import fresh, timed
from benchmarks.workloads import WORKLOADS
from tests.models import fit

RUNS = 3


def with_genbayes(model, args, seed):
    return fit(model, *args, eta=1, rng_key=seed).get_samples(group_by_chain=True)


def measure(work, sampler, seed):
    """Seconds from the call to the draws, and the draws as (chain, draw, parameter)."""
    workload = WORKLOADS[work]
    args = workload.data(np.random.default_rng(seed))
    if sampler != "genbayes":
        configure()
    importlib.import_module(sampler.lower())
    jax.devices()
    model = workload.ours if sampler == "genbayes" else workload.by_hand
    seconds, draws = timed(PEERS.get(sampler, with_genbayes), model, args, seed)
    return seconds, np.dstack([draws[name].reshape(4, 1000, -1) for name in sorted(draws)])


def disagreement(first, second):
    """The largest difference of posterior means, in Monte Carlo errors."""
    error = np.hypot(*(array_stats.mcse(draws, 0, 1) for draws in (first, second)))
    return np.max(abs(first.mean((0, 1)) - second.mean((0, 1))) / error)


def compare(work):
    # The exponential family takes minutes by hand, and is compared with NumPyro alone.
    samplers = ["genbayes", *(["NumPyro"] if work == "family" else PEERS)]
    runs = [{name: fresh(measure, work, name, seed) for name in samplers} for seed in range(RUNS)]
    rates, cells = {}, dict.fromkeys(["genbayes", *PEERS], "")
    for name in samplers:
        results = [run[name] for run in runs]
        rates[name] = np.median([array_stats.ess(x, 0, 1).min() / time for time, x in results])
        cells[name] = f"{rates[name]:,.0f} ({np.median([time for time, _ in results]):.1f} s)"
    gap = max(disagreement(run["genbayes"][1], draws) for run in runs for _, draws in run.values())
    lead = rates.pop("genbayes") / max(rates.values())
    print(f"| {work} | {' | '.join(cells.values())} | {lead:.1f}× | {gap:.1f} |", flush=True)
    return gap < 5


if __name__ == "__main__":
    print(f"| work | genbayes | {' | '.join(PEERS)} | lead | largest gap |\n|{'---|' * 7}")
    agreements = [compare(work) for work in sys.argv[1:] or WORKLOADS]
    sys.exit(not all(agreements))
