import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm

import genbayes as gb
from genbayes.families import ERGM, Ising, lattice
from tests.assertions import assert_within_mcse
from tests.models import fit

pytestmark = pytest.mark.slow

GRAPH = lattice(16, 16)


def ising(spins):
    q = Ising(
        numpyro.sample("coupling", dist.Normal()), numpyro.sample("field", dist.Normal()), GRAPH
    )
    gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=spins)


@pytest.fixture(scope="module")
def fields():
    return np.asarray(jax.jit(lambda: Ising(0.2, 0.0, GRAPH).sample(jax.random.key(0), (150,)))())


def test_standard_errors_allow_for_the_neighbours(fields):
    found = [gb.estimate(ising, spins) for spins in fields]
    scores = [(one.params["coupling"] - 0.2) / one.std_errors["coupling"] for one in found]
    # Taking the terms to be independent would make this about 1.4.
    assert_within_mcse(np.std(scores), 1, 1 / np.sqrt(2 * len(fields)))


def test_each_selector_calibrates_one_field(fields):
    error = gb.estimate(ising, fields[0]).std_errors["coupling"]
    sandwich = fit(ising, fields[0], eta=gb.Sandwich())
    assert sandwich.summary().loc["coupling", "sd"] == pytest.approx(error, rel=0.1)
    assert sandwich.notices == []
    assert "one field" in str(sandwich)
    simulated = fit(ising, fields[0], eta=gb.Coverage())
    # J from one field of this size and the rate from 200 replicates are each off by about 15%.
    assert_within_mcse(np.log(simulated.eta), np.log(sandwich.eta), 0.2)
    assert simulated.eta < 1
    assert set(np.unique(sandwich.predict(None)["spins"])) == {-1, 1}


def test_what_has_no_meaning_for_one_field_is_refused(fields):
    with pytest.raises(ValueError, match=r"'spins'.*Sandwich"):
        fit(ising, fields[0], eta=gb.SafeBayes())
    with pytest.raises(ValueError, match=r"Leave-one-out.*'spins'"):
        gb.loo(fit(ising, fields[0], eta=1))
    with pytest.raises(ValueError, match="its own dependence"):
        fit(ising, fields[0], eta=1, dependence=gb.Serial())
    with pytest.raises(ValueError, match=r"'spins'.*support"):
        fit(ising, fields[0] > 0, eta=1)


def test_a_network_takes_j_from_simulation():
    def network(ties):
        # Two-stars with coefficient 0 make the dyads independent, without the family knowing.
        q = ERGM(20, edges=numpyro.sample("edges", dist.Normal(0, 10)), stars={2: 0.0}, sweeps=2)
        gb.score_factor("ties", gb.rules.Pseudolikelihood(), q, obs=ties)

    upper = np.triu(np.random.default_rng(0).random((20, 20)) < 0.3, 1)
    exact = sm.Logit(1.0 * upper[np.triu_indices(20, 1)], np.ones(190)).fit(disp=False)
    found = gb.estimate(network, upper + upper.T)
    assert found.params["edges"] == pytest.approx(exact.params[0])
    assert_within_mcse(found.std_errors["edges"] / exact.bse[0], 1, 1 / np.sqrt(2 * 400))
    assert "dependent terms" in str(fit(network, upper + upper.T, eta=gb.Sandwich()))
