"""Every loss, rule, family, selector and verb, cold and warm, on few rows and on many.

Each cell has a process of its own. Its warm time is that of a second call, on new data.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

import genbayes as gb
from benchmarks import catalogue
from benchmarks.processes import fresh, timed
from tests.models import fit

SIZES = (200, 10_000)
MODEL, DATA = catalogue.LOSSES["Huber"]


class Feature(NamedTuple):
    """`call` is timed, on the arguments that `given(rng, n)` makes."""

    call: Callable
    given: Callable


def fitted(rng, n, eta=1):
    return (fit(MODEL, *DATA(rng, n), eta=eta),)


def two_fits(rng, n):
    data = DATA(rng, n)
    return ({eta: fit(MODEL, *data, eta=eta) for eta in (1, 0.5)},)


def in_a_file(write, result):
    with tempfile.TemporaryDirectory() as folder:
        write(result, Path(folder, "fit"))


def save_and_load(result, path):
    result.save(path)
    gb.load(path)


def quote_next(past):
    quote = gb.sequential_quote(lambda mean: dist.Normal(mean, 1.0), past, start=0.0)
    return float(quote.log_prob(0.5))


MODELS = catalogue.LOSSES | catalogue.RULES | catalogue.FAMILIES
SELECTORS = gb.Sandwich(), gb.InformationMatching(), gb.Coverage(), gb.SafeBayes(), gb.Coarsened(99)
FEATURES = {
    **{name: Feature(partial(fit, model, eta=1), data) for name, (model, data) in MODELS.items()},
    **{type(eta).__name__: Feature(partial(fit, MODEL, eta=eta), DATA) for eta in SELECTORS},
    "estimate": Feature(partial(gb.estimate, MODEL), DATA),
    "prequential": Feature(partial(gb.prequential, MODEL, eta=1, progress_bar=False), DATA),
    "loo": Feature(gb.loo, fitted),
    "compare": Feature(gb.compare, two_fits),
    "print": Feature(str, fitted),
    "report": Feature(partial(in_a_file, gb.Fit.report), fitted),
    "save-and-load": Feature(partial(in_a_file, save_and_load), fitted),
    "to_arviz": Feature(partial(gb.Fit.to_arviz, pointwise=True), fitted),
    "predict": Feature(gb.Fit.predict, lambda rng, n: (*fitted(rng, n), DATA(rng, n)[0], None)),
    "bayes_act": Feature(
        lambda draws: np.asarray(gb.bayes_act(gb.losses.Huber(1.0), draws)),
        lambda rng, n: (rng.gamma(2, size=(1000, n)),),
    ),
    "worst_case": Feature(
        partial(gb.worst_case, radius=0.1), lambda rng, n: (rng.gamma(2, size=20 * n),)
    ),
    "sequential_quote": Feature(quote_next, lambda rng, n: (rng.normal(size=n),)),
}


def cold_and_warm(name, n):
    (call, given), rng = FEATURES[name], np.random.default_rng(n)
    return " | ".join(f"{timed(call, *given(rng, n))[0]:.2f}" for _ in range(2))


def importing(modules):
    command = [sys.executable, "-c", f"import {modules}"]
    return np.median([timed(subprocess.run, command, check=True)[0] for _ in range(3)])


if __name__ == "__main__":
    if not sys.argv[1:]:
        print(
            f"import genbayes: {importing('genbayes'):.2f} s; numpyro: {importing('numpyro'):.2f} s"
        )
    print("| seconds |", " | ".join(f"n = {n:,}, cold | warm" for n in SIZES), "|\n|" + "---|" * 5)
    for name in sys.argv[1:] or FEATURES:
        print(
            f"| {name} |", " | ".join(fresh(cold_and_warm, name, n) for n in SIZES), "|", flush=True
        )
