"""The path that accelerators take, on the CPU."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import genbayes as gb
from genbayes._sampling import lockstep
from genbayes._sampling.nuts import kernel
from genbayes._sampling.workers import Workers, current_channel
from tests.assertions import assert_moments
from tests.models import TOY_DATA, draws_of, fit, toy, toy_posterior

pytestmark = pytest.mark.slow
by_nuts = partial(fit, sampler="nuts")


@pytest.fixture
def batched(monkeypatch):
    """Turns batching on, and returns the list that receives the size of each batch."""

    def turn_on():
        sizes, call_batch = [], kernel.Kernel._call_batch

        def counting(self, kind, calls, width):
            sizes.append(len(calls))
            return call_batch(self, kind, calls, width)

        monkeypatch.setattr(lockstep, "for_tasks", lockstep.Lockstep)
        monkeypatch.setattr(lockstep, "_MANY", 6)
        monkeypatch.setattr(kernel.Kernel, "_call_batch", counting)
        return sizes

    return turn_on


def test_batched_chains_make_the_draws_of_separate_ones(batched):
    apart = draws_of(by_nuts(toy, TOY_DATA, eta=0.5), "theta")
    sizes = batched()
    together = draws_of(by_nuts(toy, TOY_DATA, eta=0.5), "theta")
    assert max(sizes) == 4
    np.testing.assert_allclose(together, apart, atol=1e-6)
    assert_moments(together, *toy_posterior(TOY_DATA, 0.5))


def test_independent_proposals_need_no_lockstep(batched):
    apart = draws_of(fit(toy, TOY_DATA, eta=0.5), "theta")
    sizes = batched()
    np.testing.assert_array_equal(draws_of(fit(toy, TOY_DATA, eta=0.5), "theta"), apart)
    assert not sizes


def field(spins):
    coupling = numpyro.sample("coupling", dist.Normal(0, 1))
    q = gb.families.Ising(coupling, 0.0, gb.families.lattice(6, 6))
    gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=spins)


@pytest.mark.parametrize(
    ("model", "data", "eta"),
    [
        (toy, TOY_DATA, gb.SafeBayes(shuffles=2)),
        (field, np.random.default_rng(0).choice([-1, 1], 36), gb.Coverage(0.8, replicates=10)),
    ],
)
def test_batched_passes_and_replicates_give_the_same_evidence(
    model, data, eta, batched, monkeypatch
):
    # No replicate may be served by reweighting, so each needs a chain, on data of its own.
    monkeypatch.setattr("genbayes._rates.bootstrap._MIN_EFFECTIVE", np.inf)
    monkeypatch.setattr("genbayes._rates.bootstrap._MAX_SHIFT_ERROR", 0)
    apart = by_nuts(model, data, eta=eta, num_samples=1).selection
    sizes = batched()
    together = by_nuts(model, data, eta=eta, num_samples=1).selection
    assert max(sizes) == 6
    for name in apart:
        np.testing.assert_allclose(together[name], apart[name], rtol=1e-4)


def test_tasks_of_unequal_length_are_batched_by_kind_and_share_an_error(batched):
    batched()

    def scaled(factor, values, width):
        return [factor * 1 / value for value in values]

    def task(count):
        call = current_channel.get().lockstep.call
        return sum(call(count % 3, scaled, count) for _ in range(count))

    assert Workers().map(task, range(1, 50)) == pytest.approx([i % 3 for i in range(1, 50)])
    with pytest.raises(ZeroDivisionError):
        Workers().map(
            lambda value: current_channel.get().lockstep.call(1, scaled, value), range(50)
        )
