"""Fits on a Dask cluster of worker processes, on this machine's loopback interface."""

import os

import numpy as np
import pytest

import genbayes as gb
from genbayes._compiling import program
from tests.models import fit, toy

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ResourceWarning")]
Y = np.random.default_rng(0).normal(size=30)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def assert_same_as_local(client, eta):
    remote = fit(toy, Y, eta=eta, executor=client.get_executor())
    local = fit(toy, Y, eta=eta)
    assert remote.eta == local.eta
    assert remote.selection.equals(local.selection)
    np.testing.assert_array_equal(remote.get_samples()["theta"], local.get_samples()["theta"])


@pytest.mark.parametrize("eta", [0.5, gb.SafeBayes([1, 0.5], shuffles=2), gb.Coverage()])
def test_a_cluster_gives_the_local_result_and_each_worker_compiles_one_program(client, eta):
    assert_same_as_local(client, eta)
    programs = client.run(lambda: program.first_equal.cache_info().misses)
    assert set(programs.values()) == {1}


def test_a_fit_survives_the_loss_of_a_worker(client, monkeypatch):
    victim = next(iter(client.run(os.getpid).values()))
    submit, calls = distributed.Client.submit, []

    def submit_then_lose_a_worker(*args, **kwargs):
        calls.append(submit(*args, **kwargs))
        if len(calls) == 4:
            os.kill(victim, 9)
        return calls[-1]

    monkeypatch.setattr(distributed.Client, "submit", submit_then_lose_a_worker)
    assert_same_as_local(client, 2.0)
    assert victim not in client.run(os.getpid).values()
