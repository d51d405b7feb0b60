import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import genbayes as gb
from genbayes._compiling import quadratic
from genbayes._compiling.quadratic import Quadratic
from genbayes._model.weighting.objective import Weighting
from tests.assertions import assert_moments
from tests.models import draws_of, fit, line_data, logistic, regression, target_of

ROWS = 30_000
X, Y = line_data(0, ROWS)


def exponential_family(x):
    natural = numpyro.sample("natural", dist.Normal(0, 10).expand([5]))
    q = gb.ExponentialFamily(
        lambda x: (x, x**2, x[0] * x[1]), natural, support=constraints.real_vector
    )
    gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)


def positive_slope(X, y):
    slope = numpyro.sample("slope", dist.LogNormal())
    beta = jnp.stack([numpyro.sample("intercept", dist.Normal()), slope])
    with numpyro.handlers.mask(mask=y > -1):
        numpyro.sample("y", dist.Normal(X @ beta, 2.0), obs=y)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("model", "args"),
    [
        (exponential_family, [np.column_stack([X[:, 1], Y])]),
        (regression, [X, Y + 1e7]),
        (positive_slope, [X, Y]),
    ],
)
def test_the_compressed_energy_is_the_plain_one(model, args):
    rng, target = np.random.default_rng(0), target_of(model, *args)
    weights = rng.poisson(1.0, ROWS).astype(float)
    assert isinstance(target.fastest_total(weights, np.zeros((1, target.size)))[1], Quadratic)
    compressed = target.objective(Weighting(weights))
    points = rng.normal(size=(3, target.size))
    for z in [*points, np.array([1e7, 2.0])] if model is regression else points:
        value, gradient, _ = target.evaluate(weights, z, 1.0)
        assert compressed(z)[0] == pytest.approx(value, rel=1e-10)
        np.testing.assert_allclose(compressed(z)[1], gradient, rtol=1e-7)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("model", "args"),
    [
        (regression, [X, Y, gb.losses.Huber(1e6)]),
        (regression, [X, Y, lambda act, obs: (act - obs) ** 4]),
        (logistic, [X, Y > 0]),
    ],
)
def test_other_losses_are_left_alone(model, args):
    assert quadratic.split(target_of(model, *args).traced.program) is None


@pytest.mark.parametrize("offset", [0, 1e5])
def test_the_posterior_is_exact_even_if_the_covariates_are_nearly_collinear(offset):
    result = fit(
        regression,
        np.add(X, [0, offset]),
        Y,
        eta=0.5,
        model_kwargs={"prior_sd": 1e12},
        num_chains=2,
        num_samples=400,
    )
    slope = draws_of(result, "beta")[..., 1]
    assert_moments(slope, np.linalg.lstsq(X, Y)[0][1], np.linalg.inv(X.T @ X)[1, 1] ** 0.5)
