"""Random small models: log density, gradient and predictions, against NumPyro's."""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax
from hypothesis import HealthCheck, Phase, given, settings

from tests.generated_models import compare_with_numpyro, recipes

# A process keeps what it compiles, so each takes only so many models.
MODELS_PER_PROCESS = 100


def generate(count):
    found = {}

    @settings(
        max_examples=2 * count,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(recipes)
    def collect(recipe):
        # Models that differ only in their data count once.
        found.setdefault(tuple(vars(recipe).values())[:-1], recipe)

    collect()
    return list(found.values())[:count]


def check(batch):
    # Nearly all the time goes on compiling code that runs a few times.
    jax.config.update("jax_disable_most_optimizations", True)
    tally = Counter(models=len(batch))
    for recipe in batch:
        try:
            tally.update(compare_with_numpyro(recipe))
        except BaseException as error:
            print(f"FAILED {recipe}: {error!r:.300}", flush=True)
            tally["FAILED"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=2)
    chosen = parser.parse_args()
    models, total = generate(chosen.models), Counter()
    batches = [
        models[i : i + MODELS_PER_PROCESS] for i in range(0, len(models), MODELS_PER_PROCESS)
    ]
    with ProcessPoolExecutor(chosen.processes, get_context("spawn"), max_tasks_per_child=1) as pool:
        for tally in pool.map(check, batches):
            total += tally
            print(dict(total), flush=True)
    raise SystemExit(total["FAILED"] > 0)
