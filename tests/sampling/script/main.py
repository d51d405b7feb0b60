"""A user's script, which sets globals that its worker processes do not see on importing it."""

import enum
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import settings

import genbayes as gb


class Tails(enum.Enum):
    LIGHT = 1
    HEAVY = 2


class Prior:
    sd = 1.0

    def __call__(self):
        return dist.Normal(CENTRE, self.sd)


Y = np.zeros(4)
TAILS = Tails.LIGHT
IS_SHIFTED = False
LINK = jnp.sinh


def model(prior, gain):
    theta = numpyro.sample("theta", prior())
    family = dist.Cauchy if TAILS is Tails.HEAVY else dist.Normal
    y = settings.shifted(Y) if IS_SHIFTED else Y
    numpyro.sample("y", family(gain * LINK(theta), settings.SCALE), obs=y)


def takes_an_argument(y, prior_sd):
    theta = numpyro.sample("theta", dist.Normal(0, prior_sd))
    numpyro.sample("y", dist.Normal(theta, 1), obs=y)


def reads_the_environment(y):
    takes_an_argument(y, float(os.environ.get("PRIOR_SD", 1)))


def needs_the_environment(y):
    takes_an_argument(y, float(os.environ["PRIOR_SD"]))


def multiplies(y):
    slope = numpyro.sample("theta", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(np.eye(4, 2) @ slope), obs=y)


def change_a_setting():
    jax.config.update("jax_default_matmul_precision", "highest")


@contextmanager
def one_worker(kind):
    if kind == "spawn":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool
        return
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with Client(n_workers=1, threads_per_worker=2, **options) as client:
        yield client.get_executor()


def draws(*arguments, **options):
    sizes = {"num_warmup": 20, "num_samples": 20, "num_chains": 2}
    return gb.fit(*arguments, eta=1, progress_bar=False, **sizes, **options).get_samples()["theta"]


if __name__ == "__main__":
    CENTRE, IS_SHIFTED, TAILS, Prior.sd = 0.5, True, Tails.HEAVY, 3.0
    settings.SCALE, settings.OPTIONS["gain"] = 2.0, 1.5
    LINK = jnp.tanh
    numpyro.enable_validation(False)
    with jax.enable_x64():
        run = partial(draws, model, Prior(), jnp.array(1.1))
    if sys.platform == "linux":
        # Below, the same call follows both pieces of advice.
        with (
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
            np.testing.assert_raises_regex(ValueError, "forks.*spawn.*leave executor out"),
        ):
            run(executor=pool)
    with one_worker(sys.argv[1]) as executor:
        for _ in range(2):
            Y = Y + np.arange(4)
            settings.OFFSETS += 0.1
            np.testing.assert_array_equal(run(executor=executor), run())

        os.environ["PRIOR_SD"] = "2"
        as_argument = draws(takes_an_argument, Y, 2.0, executor=executor)
        assert np.isfinite(as_argument).all()
        advice = "environment variable.*as arguments.*leave executor out"
        refused = {reads_the_environment: "something else", needs_the_environment: "fails in this"}
        for reader, words in refused.items():
            with np.testing.assert_raises_regex(ValueError, f"{words}.*{advice}"):
                draws(reader, Y, executor=executor)
            np.testing.assert_array_equal(draws(reader, Y), as_argument)

        change_a_setting()
        with np.testing.assert_raises_regex(ValueError, "give the workers the same settings"):
            draws(multiplies, Y, executor=executor)
        executor.submit(change_a_setting).result()
        np.testing.assert_array_equal(draws(multiplies, Y, executor=executor), draws(multiplies, Y))
