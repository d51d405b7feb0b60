"""Whatever NumPyro fits is fitted alike. Each model here has a posterior that is known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import CircularReparam
from scipy import stats

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA, draws_of, fit, terms_at, toy, toy_posterior

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(1, 2, 40)
SHIFT = 0.0


def through(identity):
    """The toy model, with its mean passed through a roundabout way of changing nothing."""

    def model(y):
        theta = numpyro.sample("theta", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(identity(theta), 1), obs=y)

    return model


def printed(theta):
    jax.debug.print("theta is {}", theta)
    return theta


def outside_jax(x):
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), -x)


called_back = jax.custom_jvp(outside_jax)
called_back.defjvps(lambda tangent, _, x: tangent * outside_jax(jnp.ones_like(x)))
called_back_in_reverse = jax.custom_vjp(outside_jax)
called_back_in_reverse.defvjp(lambda x: (outside_jax(x), None), lambda _, g: (outside_jax(g),))
in_reverse = jax.custom_vjp(lambda x: x)
in_reverse.defvjp(lambda x: (x, None), lambda _, g: (g,))


def solved(theta):
    return odeint(lambda _, __, slope: slope, 0.0, jnp.array([0.0, 1]), theta)[1]


def with_a_narrow_carry(theta):
    total = lax.scan(lambda c, x: (c + x * theta, None), jnp.float32(0), jnp.full(4, 0.25))[0]
    return jnp.zeros(2).at[jnp.array([1])].add(jax.nn.softplus(total) - jax.nn.softplus(-total))[1]


def recording_a_dict(theta):
    numpyro.deterministic("parts", {"twice": 2 * theta, "pair": (theta, jnp.zeros(2))})
    return theta


def hiding_deterministic_sites(model):
    return handlers.block(model, hide_fn=lambda site: site["type"] == "deterministic")


@pytest.mark.parametrize(
    "model",
    [
        *map(through, [called_back, called_back_in_reverse, in_reverse, solved]),
        *map(through, [with_a_narrow_carry, recording_a_dict]),
        hiding_deterministic_sites(through(recording_a_dict)),
    ],
)
def test_a_roundabout_model_has_the_plain_estimate_and_posterior(model):
    found = gb.estimate(model, Y, correction="unbiased")
    assert found.params["theta"] == pytest.approx(Y.mean(), rel=1e-6)
    assert found.std_errors["theta"] == pytest.approx(stats.sem(Y), rel=1e-5)
    result = fit(model, Y, eta=gb.Sandwich(), num_chains=2, num_samples=300)
    assert_moments(draws_of(result, "theta"), *toy_posterior(Y, 1 / Y.var(ddof=1)))
    assert result.predict(Y[:3])["y"].shape == (600, 3)


def test_a_parameter_can_be_printed(capsys):
    assert gb.estimate(through(printed), Y).params["theta"] == pytest.approx(Y.mean())
    fit(through(printed), Y, eta=1, num_chains=1, num_warmup=5, num_samples=5)
    assert "theta is" in capsys.readouterr().out


def test_each_array_of_a_deterministic_dict_gets_a_name():
    found = gb.estimate(through(recording_a_dict), Y).params
    assert list(found) == ["theta", "parts.twice", "parts.pair.0", "parts.pair.1"]
    assert found["parts.twice"] == pytest.approx(2 * Y.mean())


def test_another_default_generator_changes_no_draw():
    usual = fit(toy, TOY_DATA, eta=1).predict(TOY_DATA)["y"]
    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(fit(toy, TOY_DATA, eta=1).predict(TOY_DATA)["y"], usual)


def test_a_circular_prior_is_not_tempered():
    def model(y):
        with handlers.reparam(config={"angle": CircularReparam()}):
            angle = numpyro.sample("angle", dist.VonMises(0, 3))
        numpyro.sample("y", dist.VonMises(angle, 2), obs=y)

    resultant = 3 + 0.5 * 2 * np.exp(1j * TOY_DATA).sum()
    exact = stats.vonmises(abs(resultant))
    centred = draws_of(fit(model, TOY_DATA, eta=0.5), "angle") - np.angle(resultant)
    assert_moments(np.angle(np.exp(1j * centred)), 0, exact.std())


def test_an_open_end_of_an_interval_may_be_infinite():
    bounds = np.array([[4, np.inf], [1, 2], [-np.inf, 3], [0, 5]])

    def model(bounds):
        base = dist.LogNormal(numpyro.sample("theta", dist.Normal()))
        ends = bounds[:, 0] <= 0, np.isinf(bounds[:, 1])
        numpyro.sample("y", dist.IntervalCensoredDistribution(base, *ends), obs=bounds)

    exact = -np.log(np.diff(stats.lognorm.cdf(bounds, 1, scale=np.exp(0.5)))[:, 0])
    with jax.enable_x64():
        np.testing.assert_allclose(terms_at(model, 0.5, bounds), exact)
    assert np.isfinite(gb.estimate(model, bounds).std_errors["theta"])


def test_a_latent_in_a_cond_in_a_scan_has_a_value_for_each_step():
    def model(y):
        def step(_, obs):
            branches = (lambda _, sd=sd: numpyro.sample("e", dist.Normal(0, sd)) for sd in (1, 2))
            e = cond(obs < 2.5, *branches, None)
            return None, numpyro.sample("y", dist.Normal(e), obs=obs)

        scan(step, None, y)

    share = np.array([1 / 2, 1 / 2, 4 / 5])
    assert_moments(draws_of(fit(model, TOY_DATA, eta=1), "e"), share * TOY_DATA, np.sqrt(share))


def test_a_latent_in_a_scan_in_a_cond_has_a_value_for_each_step():
    def model(y):
        def branch(_):
            return scan(lambda c, _: (c, numpyro.sample("e", dist.Normal())), 0, None, 3)[1]

        numpyro.sample("y", dist.Normal(cond(y[0] > 0, branch, branch, None)), obs=y)

    assert_moments(draws_of(fit(model, TOY_DATA, eta=1), "e"), TOY_DATA / 2, np.sqrt(0.5))


def shifted_step(theta, _):
    return theta, theta + SHIFT


@jax.jit
def shifted(theta):
    return theta + SHIFT


@pytest.mark.parametrize("shift", [lambda t: lax.scan(shifted_step, t, None, 3)[1], shifted])
def test_a_function_that_jax_has_traced_reads_its_globals_afresh(shift, monkeypatch):
    assert gb.estimate(through(shift), TOY_DATA).params["theta"] == pytest.approx(2)
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert gb.estimate(through(shift), TOY_DATA).params["theta"] == pytest.approx(-3)


def test_a_site_outside_a_plate_shares_the_rows_of_one_inside():
    def model(y):
        theta = numpyro.sample("theta", dist.Normal())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("first", dist.Normal(theta), obs=y)
        numpyro.sample("second", dist.Normal(theta), obs=y)

    found = gb.estimate(model, Y, correction="unbiased")
    assert found.std_errors["theta"] == pytest.approx(stats.sem(Y), rel=1e-5)
