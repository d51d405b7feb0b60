"""Each refusal of a size comes before the memory is asked for, in a process that has little."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import genbayes as gb
from tests.models import fit, prequential

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap"),
]
MEMORY_CAP = 2 * 2**30


def model(parameters=1, rows=3, recorded=1):
    theta = numpyro.sample("theta", dist.Normal().expand([parameters]))
    numpyro.deterministic("recorded", jnp.broadcast_to(theta[0], (recorded,)))
    numpyro.sample("y", dist.Normal(theta.sum()), obs=np.arange(rows) % 2)


def many_states():
    q = dist.Binomial(10**10, numpyro.sample("p", dist.Beta(1, 1)))
    gb.score_factor("y", gb.rules.Pseudolikelihood(), q, obs=[1, 2])


PAST_A_LIMIT = {
    "250,000": lambda: gb.estimate(model, 10**9),
    "dense_mass=True has a limit": lambda: fit(model, 50_000, eta=1, dense_mass=True),
    "limits of 2,000 parameters": lambda: gb.estimate(model, 50_000),
    "200,000,000 entries": lambda: fit(model, 1000, 300_000, eta=gb.Sandwich()),
    "limit of 100,000,000 weights": lambda: fit(model, 1, 300_000, eta=gb.Coverage(0.9, 10_000)),
    "limit of 10,000,000": lambda: prequential(model, eta=1, counts=[1, 1, 10**10]),
    "stored values. Site 'recorded'": lambda: fit(model, 1, 3, 10**6, eta=1),
    "stored values. Site 'theta'": lambda: fit(model, 2, eta=1, num_samples=10**9),
    "Predict fewer rows": lambda: fit(model, eta=1).predict(1, 10**6),
    "pointwise values": lambda: fit(model, 1, 300_000, eta=1).to_arviz(pointwise=True),
    "1 to 200 positive": lambda: gb.SafeBayes(range(1, 10**10)),
    "limit of 10,000": lambda: fit(many_states, eta=1),
}


def cap_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def attempt(message):
    PAST_A_LIMIT[message]()


def test_sizes_past_a_limit_are_refused_under_a_memory_cap():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), cap_memory) as process:
        with pytest.raises(MemoryError):
            process.submit(bytearray, MEMORY_CAP).result()
        for message in PAST_A_LIMIT:
            with pytest.raises(ValueError, match=message):
                process.submit(attempt, message).result()
