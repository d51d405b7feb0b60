"""How often a fit of a right model at eta = 1 raises any notice."""

from collections import Counter

import numpy as np

from benchmarks.extended_likelihood import normal
from benchmarks.workloads import binary_data, correlated, grouped_data, hierarchy
from tests.models import fit, logistic, poisson, toy


def linear_data(rng):
    X, linear = correlated(rng, 100, 5)
    return X, linear + rng.normal(size=100)


def count_data(rng):
    X, linear = correlated(rng, 200, 3)
    return X, rng.poisson(np.exp(linear))


MODELS = [
    (toy, lambda rng: (rng.normal(rng.normal(), size=20),)),
    (normal, linear_data),
    (logistic, lambda rng: binary_data(300, 5, rng)),
    (poisson, count_data),
    (hierarchy, grouped_data),
]

if __name__ == "__main__":
    noticed = Counter()
    for model, simulate in MODELS:
        for seed in range(20):
            notices = fit(
                model, *simulate(np.random.default_rng(seed)), eta=1, rng_key=seed
            ).notices
            noticed[model.__name__] += bool(notices)
            for notice in notices:
                print(model.__name__, seed, notice[:110], flush=True)
    print(f"{noticed.total()} of {20 * len(MODELS)} fits raised a notice: {dict(noticed)}")
