"""What the coverage studies share: fit many data sets, and count the intervals that cover."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import genbayes as gb


class Scenario(NamedTuple):
    """`simulate(rng, n)` gives the model's arguments and the options of `gb.fit`."""

    model: Callable
    simulate: Callable
    truth: dict


def quick_fit(model: Callable, args: tuple, eta, seed: int, **options) -> gb.Fit:
    """One chain with a short warm-up, which is enough for a 95% interval."""
    settings = {"num_chains": 1, "num_warmup": 150, "progress_bar": False, "rng_key": seed}
    return gb.fit(model, *args, eta=eta, **settings, **options)


def covers(scenario: Scenario, size: int, eta, seed: int) -> np.ndarray | None:
    """Whether each parameter's 95% interval holds the truth, or None if the fit is refused."""
    args, options = scenario.simulate(np.random.default_rng([size, seed]), size)
    try:
        draws = quick_fit(scenario.model, args, eta, seed, **options).get_samples()
    except ValueError:
        return None
    shares = [np.mean(draws[name] < value, axis=0) for name, value in scenario.truth.items()]
    return abs(np.hstack(shares) - 0.5) <= 0.475


def cell(scenario: Scenario, size: int, eta, datasets: int) -> str:
    """The percentage covered for each parameter, among the fits that were not refused."""
    results = [covers(scenario, size, eta, seed) for seed in range(datasets)]
    fitted = [result for result in results if result is not None]
    text = ", ".join(f"{share:.1f}" for share in 100 * np.mean(fitted, axis=0)) if fitted else "-"
    return text + f" ({datasets - len(fitted)} refused)" * (len(fitted) < datasets)


def main(description: str, scenarios: dict, sizes: list[int], rates: dict, datasets: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--datasets", type=int, default=datasets)
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes)
    parser.add_argument("--rows", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument("--rates", nargs="+", choices=rates, default=list(rates))
    chosen = parser.parse_args()
    print(f"| problem | n | {' | '.join(chosen.rates)} |\n|{'---|' * (2 + len(chosen.rates))}")
    for size in chosen.sizes:
        for row in chosen.rows:
            cells = [cell(scenarios[row], size, rates[r], chosen.datasets) for r in chosen.rates]
            print(f"| {row} | {size} | {' | '.join(cells)} |", flush=True)
