"""How often 95% intervals cover, and how often a fit that misses is called sound.

Coverage, degrees of freedom and lengths are those of the fits that were not refused. The other
percentages are of all the data sets. A dagger marks a design that no method can calibrate.
"""

import argparse
import multiprocessing
import traceback
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import genbayes as gb
from benchmarks.designs import DESIGNS
from benchmarks.processes import timed
from benchmarks.study import quick_fit

RATES = {
    "Sandwich": gb.Sandwich(),
    "InformationMatching": gb.InformationMatching(),
    "Coverage": gb.Coverage(),
    "1": 1,
}
COLUMNS = [
    *("design", "coverage", "sound", "sound and missing", "refused"),
    *("median df", "median length", "seconds"),
]
# With fewer draws, one healthy chain often gets a notice about its effective sample size.
DRAWS = 1500
# Notices are counted by their openings, because the numbers further on vary.
OPENING = 40


class Outcome(NamedTuple):
    """One fit. A refused one has no intervals, and its one notice is the error's message."""

    notices: list[str]
    covers: np.ndarray | None = None
    lengths: np.ndarray | None = None
    is_sound: bool = False
    df: float = np.nan


class Row(NamedTuple):
    name: str
    cells: list[str]
    notices: Counter


def draws_of(samples: dict, label: str) -> np.ndarray:
    """The draws of an entry such as "mu" or "beta[1]"."""
    site, _, index = label.rstrip("]").partition("[")
    return samples[site][:, int(index)] if index else samples[site]


def least_df(fit: gb.Fit, labels: Iterable[str]) -> float:
    if "df" not in fit.selection:
        return np.nan
    return fit.selection["df"].to_series().reindex(list(labels)).min()


def outcome_of(name: str, eta, seed: int, lengths_only: bool) -> Outcome:
    design = DESIGNS[name]
    args, truth, dependence = design.simulate(
        np.random.default_rng([zlib.crc32(name.encode()), seed])
    )
    try:
        fit = quick_fit(design.model, args, eta, seed, dependence=dependence, num_samples=DRAWS)
    except ValueError as refusal:
        return Outcome([f"Refused: {str(refusal)[:OPENING]}"])
    samples, values = fit.get_samples(), np.array(list(truth.values()))
    low, high = np.quantile([draws_of(samples, label) for label in truth], [0.025, 0.975], axis=1)
    notices = [] if lengths_only else [notice[:OPENING] for notice in fit.notices]
    is_sound = not (lengths_only or notices) and "\nVerdict: sound" in str(fit)
    covers = (low <= values) & (values <= high)
    return Outcome(notices, covers, high - low, is_sound, least_df(fit, truth))


def listed(values, spec: str) -> str:
    return ", ".join("-" if np.isnan(x) else format(x, spec) for x in np.atleast_1d(values))


def cells_of(outcomes: list[Outcome], lengths_only: bool) -> list[str]:
    fitted = [outcome for outcome in outcomes if outcome.covers is not None]
    percent = 100 / len(outcomes)
    refused = listed(percent * (len(outcomes) - len(fitted)), ".1f")
    covers = np.array([outcome.covers for outcome in fitted], dtype=bool)
    is_sound = np.array([outcome.is_sound for outcome in fitted], dtype=bool)
    counts = [is_sound.sum(), np.max((~covers[is_sound]).sum(0))]
    verdicts = ["-" if lengths_only else listed(percent * count, ".1f") for count in counts]
    if not fitted:
        return ["-", *verdicts, refused, "-", "-"]
    df = pd.Series([outcome.df for outcome in fitted]).dropna().median()
    lengths = np.median([outcome.lengths for outcome in fitted], axis=0)
    coverage = listed(100 * covers.mean(0), ".1f")
    return [coverage, *verdicts, refused, listed(df, ".3g"), listed(lengths, ".4g")]


def row_of(name: str, rate: str, seeds: range, lengths_only: bool) -> Row:
    outcomes = []

    def run():
        for seed in seeds:
            outcomes.append(outcome_of(name, RATES[rate], seed, lengths_only))

    try:
        seconds, _ = timed(run)
    except Exception as error:
        # A crash is not a refusal. It is shown in full, and the other designs still run.
        traceback.print_exc()
        cell = f"{type(error).__name__} on seed {seeds[len(outcomes)]}"
        return Row(name, [cell, *["-"] * (len(COLUMNS) - 2)], Counter())
    notices = Counter(notice for outcome in outcomes for notice in outcome.notices)
    return Row(name, [*cells_of(outcomes, lengths_only), f"{seconds:.0f}"], notices)


def as_finished(measure, names: list[str], processes: int) -> Iterator[Row]:
    if processes == 1:
        yield from map(measure, names)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed([pool.submit(measure, name) for name in names]):
            yield future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Designs: {', '.join(DESIGNS)}.")
    parser.add_argument("--datasets", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", nargs="+", default=["*"], help="names, or patterns: 'regular-*'")
    parser.add_argument("--rate", choices=RATES, default="Sandwich")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--notices", action="store_true", help="count each notice and refusal")
    parser.add_argument("--lengths-only", action="store_true", help="skip notices and verdicts")
    chosen = parser.parse_args()
    if min(chosen.datasets, chosen.processes) < 1:
        parser.error("--datasets and --processes must be at least 1.")
    names = []
    for pattern in chosen.rows:
        if not (matches := [name for name in DESIGNS if fnmatchcase(name, pattern)]):
            parser.error(f"No design matches {pattern!r}. Choose from {', '.join(DESIGNS)}.")
        names += [name for name in matches if name not in names]

    seeds = range(chosen.first_seed, chosen.first_seed + chosen.datasets)
    measure = partial(row_of, rate=chosen.rate, seeds=seeds, lengths_only=chosen.lengths_only)
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    for name, cells, notices in as_finished(measure, names, chosen.processes):
        label = name + " †" * (not DESIGNS[name].can_calibrate)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        for notice, count in notices.most_common() if chosen.notices else []:
            print(f"| ↳ {count} × {notice} |{' |' * (len(COLUMNS) - 1)}", flush=True)


if __name__ == "__main__":
    main()
