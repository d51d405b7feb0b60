"""What the width check adds to a cold fit under Sandwich and its printout."""

import numpy as np

import genbayes as gb
from benchmarks.designs import centred, groups_with_slope, heteroscedastic
from benchmarks.processes import fresh, timed
from benchmarks.scale import measurements
from benchmarks.workloads import binary_data
from tests.models import fit, logistic, regression

CASES = {
    "a median, n = 500": (regression, lambda rng: heteroscedastic(rng, 500, 0.5).args),
    "logistic, n = 10,000": (logistic, lambda rng: binary_data(10_000, 20, rng)),
    "30 groups": (centred, lambda rng: groups_with_slope(rng).args),
    "least squares, n = 1,000,000": (regression, lambda rng: measurements(10**6, 10, rng)),
}


def measure(name):
    """The seconds of the check, and of all else. The check is charged with what both compile."""
    model, simulate = CASES[name]
    fitting, result = timed(fit, model, *simulate(np.random.default_rng(0)), eta=gb.Sandwich())
    checking = timed(result._findings.check, "width")[0]
    return checking, fitting + timed(str, result)[0]


if __name__ == "__main__":
    print("| input | the check | all else | added |\n|---|---|---|---|")
    for name in CASES:
        check, rest = fresh(measure, name)
        print(f"| {name} | {check:.1f} s | {rest:.1f} s | {check / rest:.0%} |", flush=True)
