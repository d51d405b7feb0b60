import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA, fit, line_data, regression, toy

pytestmark = pytest.mark.slow


def test_printing_states_the_rate_and_the_rows_and_ends_in_a_verdict():
    lines = str(fit(toy, TOY_DATA, eta=0.5)).splitlines()
    assert "3 rows, taken to be independent" in lines[0]
    assert lines[1] == "eta = 0.5, fixed"
    assert lines[-1].startswith("Verdict: sound")
    assert "Verdict: sound" not in str(fit(toy, TOY_DATA, eta=0.5, num_samples=20))


@pytest.mark.parametrize(("chains", "draws"), [(1, 1), (1, 1000), (2, 5)])
def test_any_number_of_draws_prints(chains, draws):
    result = fit(toy, TOY_DATA, eta=1, num_chains=chains, num_samples=draws)
    assert result.get_samples(group_by_chain=True)["theta"].shape == (chains, draws)
    assert "Verdict" in str(result)


def test_samples_and_summary_agree_and_cannot_be_changed_from_outside():
    result = fit(regression, *line_data(0), eta=0.3)
    result.get_samples()["beta"][:] = 0
    result.get_samples(group_by_chain=True)["beta"][:] = 0
    table = result.summary()
    assert list(table.index) == ["beta[0]", "beta[1]"]
    np.testing.assert_allclose(table["mean"], result.get_samples()["beta"].mean(0))
    assert np.all(table["sd"] > 0)


def test_a_loss_predicts_its_prediction_on_new_rows():
    result = fit(regression, *line_data(0), eta=0.3)
    new = pd.DataFrame({"one": [1, 1, 1], "x": [0, 1, 5]})
    exact = result.get_samples()["beta"] @ new.to_numpy().T
    np.testing.assert_allclose(result.predict(new, None)["y"], exact)
    np.testing.assert_allclose(result.predict(new, np.zeros(3))["y"], exact)


@pytest.mark.parametrize("obs", [None, TOY_DATA])
def test_a_likelihood_predicts_untempered_draws(obs):
    result = fit(toy, TOY_DATA, eta=0.5)
    predicted = result.predict(obs)
    assert list(predicted) == ["y"]
    assert_moments(predicted["y"].reshape(4, 1000, -1), 1.2, np.sqrt(1.4))
    np.testing.assert_array_equal(result.predict(obs)["y"], predicted["y"])
    assert not np.any(result.predict(obs, rng_key=1)["y"] == predicted["y"])


@pytest.mark.parametrize("obs", [None, TOY_DATA])
def test_a_score_predicts_draws_from_its_quote(obs):
    def model(y):
        q = dist.Normal(numpyro.sample("theta", dist.Normal(0, 1)))
        with numpyro.plate("rows", 3):
            gb.score_factor("y", gb.rules.Hyvarinen(), q, obs=y)

    predicted = fit(model, TOY_DATA, eta=0.5).predict(obs)["y"]
    assert_moments(predicted.reshape(4, 1000, 3), 1.2, np.sqrt(1.4))


def test_a_longer_scan_forecasts_from_the_fitted_latents():
    def walk(y, length):
        def step(level, _):
            level = numpyro.sample("level", dist.Normal(level))
            return level, numpyro.sample("y", dist.Normal(level))

        with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
            scan(step, 0.0, None, length=length)

    result = fit(walk, TOY_DATA, 3, eta=1)
    fitted, forecast = result.get_samples()["level"], result.predict(TOY_DATA, 5)
    np.testing.assert_array_equal(forecast["level"][:, :3], fitted)
    assert_moments((forecast["y"][:, 4] - fitted[:, 2])[None], 0, np.sqrt(3))


def test_a_latent_that_changes_shape_is_refused():
    with pytest.raises(ValueError, match=r"'beta' was fitted with shape \(2,\)"):
        fit(regression, *line_data(0), eta=1).predict(np.ones((4, 3)), None)
