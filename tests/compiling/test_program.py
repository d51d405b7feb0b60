import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import gammaln

import genbayes as gb
from genbayes._compiling.tracing import trace
from genbayes._model.weighting.objective import Weighting
from tests.assertions import assert_moments
from tests.models import TOY_DATA, draws_of, fit, target_of, terms_at, toy, toy_posterior


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_new_data_of_the_same_shape_compiles_nothing(compilations):
    y = np.arange(11.0)
    str(fit(toy, y, eta=1))
    assert compilations
    compilations.clear()
    again = fit(toy, 3 - y, eta=0.3, num_samples=1500, num_warmup=123, num_chains=3, rng_key=5)
    str(again)
    assert not compilations
    assert_moments(draws_of(again, "theta"), *toy_posterior(3 - y, 0.3))


@jax.enable_x64()
def test_numpyros_checks_of_a_matrix_are_not_compiled_again(compilations):
    def model(y):
        root = numpyro.sample("sd", dist.LogNormal()) * np.eye(2)
        numpyro.sample("y", dist.MultivariateNormal(np.zeros(2), scale_tril=root), obs=y)

    validate = dist.Distribution.validate_args
    target_of(model, np.ones((3, 2)))
    compilations.clear()
    target_of(model, np.zeros((3, 2)))
    assert not compilations
    assert dist.Distribution.validate_args is validate


def test_a_changed_global_gives_the_new_posterior_and_leaves_the_old_fit_alone():
    data = TOY_DATA.copy()

    def model():
        toy(data)

    old = fit(model, eta=1)
    data += 10
    assert_moments(draws_of(fit(model, eta=1), "theta"), *toy_posterior(data, 1))
    assert gb.loo(old).loss == gb.loo(fit(toy, TOY_DATA, eta=1)).loss


def test_a_global_that_jax_has_met_in_float32_is_read_afresh_in_float64():
    x = np.array([1e8 + 0.25, 2.0])

    def model():
        prediction = numpyro.sample("theta", dist.Normal()) * x
        gb.loss_factor("y", gb.losses.Absolute(), prediction, obs=np.zeros(2))

    users_own = jax.jit(lambda theta: theta * x)
    users_own(1.0)
    x[1] = 5
    np.testing.assert_array_equal(terms_at(model, 1), [1e8 + 0.25, 5])
    assert users_own(1.0).dtype == np.float32


@pytest.mark.parametrize("hidden", [np.array(1.0), np.ones(3)])
def test_data_hidden_in_an_inner_jit_is_never_stale(hidden):
    def model():
        theta = numpyro.sample("theta", dist.Normal())
        shifted = jax.jit(lambda x: x + hidden)(theta)
        gb.loss_factor("y", gb.losses.Absolute(), shifted, obs=np.zeros(3))

    np.testing.assert_array_equal(terms_at(model, 0), [1, 1, 1])
    hidden = hidden + 1
    np.testing.assert_array_equal(terms_at(model, 0), [2, 2, 2])


@pytest.mark.parametrize("custom", [jax.custom_jvp, jax.custom_vjp])
def test_data_hidden_in_a_custom_derivative_is_never_stale(custom):
    def model(y):
        loss = custom(lambda theta: (theta - y) ** 2)
        if custom is jax.custom_jvp:
            loss.defjvps(lambda tangent, _, theta: 2 * tangent * (theta - y))
        else:
            loss.defvjp(lambda t: (loss(t), t), lambda t, weights: (2 * weights @ (t - y),))
        numpyro.factor("y", -loss(numpyro.sample("theta", dist.Normal())))

    for y in (TOY_DATA, TOY_DATA + 5):
        with jax.enable_x64():
            objective = target_of(model, y, data_sites="y").objective(Weighting(np.ones(3)))
            assert objective(np.zeros(1))[1] == pytest.approx(-2 * y.sum())


@pytest.mark.usefixtures("float64")
def test_work_on_the_data_alone_is_done_once():
    traced = trace(lambda _, z: {"out": z * gammaln(TOY_DATA + 1)}, None, 0.0, hot=["out"])
    per_call = jax.make_jaxpr(lambda data, z: traced.program.call(data, "out", z))(traced.data, 0.0)
    assert "lgamma" not in str(per_call)
    np.testing.assert_allclose(traced.map("out", np.array([2.0]))[0], 2 * np.log([1, 2, 6]))
