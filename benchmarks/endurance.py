"""How soon Ctrl-C stops each verb, and whether memory grows over many fits."""

import gc
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import genbayes as gb
from benchmarks.fields import network, one_observation
from benchmarks.processes import fresh
from benchmarks.workloads import binary_data
from tests.models import fit, line_data, logistic, prequential, regression

FITS = 500


def large(rows=300_000):
    return logistic, *binary_data(rows, 10, np.random.default_rng(0))


VERBS = {
    "fit": lambda: partial(fit, *large(), eta=1),
    "SafeBayes": lambda: partial(fit, *large(), eta=gb.SafeBayes()),
    "Coverage": lambda: partial(fit, *large(20_000), eta=gb.Coverage()),
    "prequential": lambda: partial(prequential, *large(), eta=1),
    "estimate": lambda: partial(gb.estimate, *large(2_000_000)),
    "loo": lambda: partial(gb.loo, fit(regression, *line_data(0, 1_000_000), eta=1)),
    "simulation": lambda: partial(
        fit,
        network,
        *one_observation(None, np.random.default_rng(0), 1)[0],
        eta=gb.Coverage(0.9, 5000),
    ),
}


def seconds_to_stop(name, after=6.0):
    verb = VERBS[name]()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = time.perf_counter()
    try:
        outcome = f"returned: {verb()._record.notices}"
    except KeyboardInterrupt:
        outcome = "raised"
    return f"{time.perf_counter() - began - after:.2f} s, {outcome}"


def memory_over_fits():
    """Each fit has one more row than the last, and so is compiled anew."""
    for count in range(1, FITS + 1):
        fit(regression, *line_data(count, 50 + count), eta=1, num_samples=100, num_chains=1)
        if count % 50 == 0:
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"{count} fits: {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*VERBS, "memory"]:
        if name == "memory":
            memory_over_fits()
        else:
            print(f"Ctrl-C in {name}: {fresh(seconds_to_stop, name)}", flush=True)
