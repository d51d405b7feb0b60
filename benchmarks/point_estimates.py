"""A calibrated posterior and its printout on large data, beside statsmodels' point estimate.

Each is cold, in a fresh process, and the median of 3 runs.
"""

import resource
import sys
from functools import partial

import numpy as np
import statsmodels.api as sm

import genbayes as gb
from benchmarks.processes import fresh, timed
from benchmarks.scale import measurements
from benchmarks.workloads import binary_data, correlated
from tests.models import fit, logistic, poisson, regression

RUNS = 3


def counts(rng):
    X, linear = correlated(rng, 1_000_000, 10)
    return X, rng.poisson(np.exp(linear / 2))


def with_robust_errors(kind, X, y):
    return kind(y, X).fit(disp=0, cov_type="HC1")


CASES = {
    "logistic": (
        logistic,
        partial(binary_data, 1_000_000, 10),
        partial(with_robust_errors, sm.Logit),
    ),
    "poisson": (poisson, counts, partial(with_robust_errors, sm.Poisson)),
    "median": (
        partial(regression, loss=gb.losses.Pinball(0.5)),
        partial(measurements, 100_000, 10),
        lambda X, y: sm.QuantReg(y, X).fit(0.5),
    ),
}


def ours(name, seed):
    """The seconds, the estimates, their errors, and the peak memory in GiB."""
    model, simulate, _ = CASES[name]
    fitting, result = timed(fit, model, *simulate(np.random.default_rng(seed)), eta=gb.Sandwich())
    seconds, table = fitting + timed(str, result)[0], result.summary()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return seconds, table["mean"].to_numpy(), table["sd"].to_numpy(), peak


def theirs(name, seed):
    _, simulate, estimate = CASES[name]
    seconds, result = timed(estimate, *simulate(np.random.default_rng(seed)))
    return seconds, result.params, result.bse


if __name__ == "__main__":
    print(
        "| work | genbayes | statsmodels | ratio | memory | largest gaps: mean, sd |\n|"
        + "---|" * 6
    )
    for name in sys.argv[1:] or CASES:
        runs = [(fresh(ours, name, seed), fresh(theirs, name, seed)) for seed in range(RUNS)]
        (seconds, mean, sd, peak), (other, estimate, error) = (
            map(np.array, zip(*side, strict=True)) for side in zip(*runs, strict=True)
        )
        seconds, other = np.median(seconds), np.median(other)
        gaps = f"{np.max(abs(mean - estimate) / error):.2f} sd, {np.max(abs(sd / error - 1)):.0%}"
        print(
            f"| {name} | {seconds:.1f} s | {other:.1f} s | {seconds / other:.1f}× "
            f"| {peak.max():.1f} GiB | {gaps} |",
            flush=True,
        )
