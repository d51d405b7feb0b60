"""Grünwald and van Ommen's experiment: Safe-Bayes on a wrong model, and on a right one."""

import numpy as np

import genbayes as gb
from tests.models import fit
from tests.oracles import conjugate_regression, exact_posterior, exact_total, regression_data

RUNS = 30
GRID = 0.5 ** np.arange(8)


def risk(estimate, truth):
    error = estimate - truth
    return 0.025 + error[0] ** 2 + np.sum(error[1:] ** 2) / 2


def wrong_model(seed):
    """The rows are in random order already, and keeping it lets the exact oracle follow."""
    X, y, truth = regression_data(np.random.default_rng(seed), 100, 50, wrong=True)
    result = fit(conjugate_regression, X, y, eta=gb.SafeBayes(shuffles=0), rng_key=seed)
    totals = [exact_total(X, y, eta, "randomized", result.selection.start) for eta in GRID]
    return (
        risk(result.get_samples()["beta"].mean(0), truth),
        risk(exact_posterior(X, y, GRID[np.argmin(totals)])[0], truth),
        risk(exact_posterior(X, y, 1)[0], truth),
        result.selection.start > len(y) // 4 or result.selection.skipped > 0,
        *((result.selection.loss - totals) / result.selection.mcse).values,
    )


def right_model(seed):
    X, y, _ = regression_data(np.random.default_rng(seed), 100, 4, wrong=False)
    return fit(conjugate_regression, X, y, eta=gb.SafeBayes(), rng_key=seed).eta


if __name__ == "__main__":
    rates = [right_model(seed) for seed in range(RUNS)]
    print(f"Right model: eta = 1 in {rates.count(1)} of {RUNS} runs", flush=True)
    runs = np.array([wrong_model(seed) for seed in range(RUNS)])
    risks, left_out, errors = np.split(runs, [3, 4], axis=1)
    for name, column in zip(["Safe-Bayes", "exact Safe-Bayes", "Bayes"], risks.T, strict=True):
        print(
            f"Wrong model, {name}: risk {column.mean():.4f} ± {column.std(ddof=1) / RUNS**0.5:.4f}"
        )
    print(
        f"Totals less the exact ones, in reported errors: mean {errors.mean():.2f}, "
        f"sd {errors.std():.2f}, largest {abs(errors).max():.2f} of {errors.size}"
    )
    print(f"Rows were left out as noise in {left_out.sum():.0f} of {RUNS} runs")
