import itertools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import genbayes as gb
from genbayes._sampling.workers import Channel
from tests.assertions import assert_moments
from tests.models import TOY_DATA, fit, line_data, prequential, regression, toy, toy_posterior

pytestmark = pytest.mark.slow

SHIFT = 1.0


def toy_on_global():
    toy(TOY_DATA + SHIFT)


@pytest.fixture
def ctrl_c_after(monkeypatch):
    """Send a real SIGINT once the chains have made this many calls to the sampler."""

    def arm(calls):
        counter, report = itertools.count(), Channel.report

        def counting(*args):
            if next(counter) == calls:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            report(*args)

        monkeypatch.setattr(Channel, "report", counting)
        return counter

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("sampler", "calls"), [("nuts", 100), ("auto", 100), ("auto", 500)])
def test_ctrl_c_keeps_the_draws_already_made(sampler, calls, ctrl_c_after):
    ctrl_c_after(calls)
    stopped = fit(toy, TOY_DATA, eta=1, num_samples=10_000_000, sampler=sampler)
    kept = stopped.get_samples(group_by_chain=True)["theta"]
    assert 0 < kept.shape[1] < 100_000
    assert "interrupted" in stopped.notices[0]
    assert_moments(kept, *toy_posterior(TOY_DATA, 1))
    whole = fit(toy, TOY_DATA, eta=1, num_samples=kept.shape[1], sampler=sampler)
    if sampler == "nuts":
        np.testing.assert_array_equal(kept, whole.get_samples(group_by_chain=True)["theta"])
    assert not any("interrupted" in notice for notice in whole.notices)


def test_ctrl_c_keeps_the_draws_of_a_pool_that_is_too_small_for_all_the_chains(ctrl_c_after):
    with ThreadPoolExecutor(2) as pool:
        ctrl_c_after(100)
        stopped = fit(toy, TOY_DATA, eta=1, num_samples=10_000_000, executor=pool, sampler="nuts")
    assert len(stopped.get_samples(group_by_chain=True)["theta"]) <= 2
    assert "of 4 chains" in stopped.notices[0]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: partial(fit, toy, TOY_DATA, eta=gb.SafeBayes(shuffles=100)),
        lambda: partial(fit, regression, *line_data(0), eta=gb.Coverage(replicates=2000)),
        lambda: partial(prequential, regression, *line_data(0), eta=1, num_samples=100_000),
        lambda: partial(gb.loo, fit(toy, [-30, 0, 30], eta=1)),
    ],
)
def test_ctrl_c_stops_a_verb_and_its_tasks(prepare, ctrl_c_after):
    # Any fit starts the thread that compiles ahead, which stays.
    fit(toy, TOY_DATA, eta=1, num_samples=1)
    verb, before = prepare(), set(threading.enumerate())
    calls = ctrl_c_after(10)
    with pytest.raises(KeyboardInterrupt):
        verb()
    for thread in set(threading.enumerate()) - before:
        if thread.is_alive() and not thread.daemon:
            thread.join()
    assert next(calls) < 100


def test_fits_from_two_threads_do_not_disturb_each_other():
    def draws(shift):
        return fit(toy, TOY_DATA + shift, eta=1).get_samples()["theta"]

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(draws, range(8)))
    np.testing.assert_array_equal(together, [draws(shift) for shift in range(8)])


def test_a_fit_outlives_its_executor():
    with ThreadPoolExecutor(2) as pool:
        result = fit(toy, [0.0, 0.0, 6.0], eta=1, executor=pool)
    assert gb.loo(result).refitted.any()


@pytest.mark.parametrize("kind", ["spawn", "dask"])
def test_worker_processes_compute_what_the_caller_traced(kind):
    if kind == "dask":
        pytest.importorskip("distributed")
    subprocess.run(
        [sys.executable, Path(__file__).with_name("script") / "main.py", kind], check=True
    )


def test_unpickling_a_fit_leaves_the_globals_alone(monkeypatch):
    result = fit(toy_on_global, eta=1, num_samples=100)
    pickled = pickle.dumps(result)
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert repr(pickle.loads(pickled)) == repr(result)
    assert SHIFT == 5.0


forking = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks by default.")


@forking
def test_a_forking_pool_is_refused_before_it_forks():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with pytest.raises(ValueError, match=r'forks.*get_context\("spawn"\)'):
            fit(toy, TOY_DATA, eta=1, executor=pool)
        assert not pool._processes


@forking
@pytest.mark.filterwarnings("ignore:.*fork")
def test_any_other_executor_that_forks_is_refused_by_its_first_task():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(ValueError, match="forks"),
    ):
        fit(toy, TOY_DATA, eta=1, executor=SimpleNamespace(submit=pool.submit))


def test_the_progress_bar_shows_only_when_asked(capsys):
    gb.fit(toy, TOY_DATA, eta=1)
    assert "Sampling" in capsys.readouterr().err
    fit(toy, TOY_DATA, eta=1)
    assert capsys.readouterr() == ("", "")


def test_the_users_precision_is_left_alone():
    assert fit(toy, TOY_DATA, eta=1).get_samples()["theta"].dtype == np.float64
    assert not jax.config.jax_enable_x64
