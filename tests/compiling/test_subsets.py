from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import sparse

import genbayes as gb
from genbayes._compiling import blocks, quadratic, row_axis, subsets, totals
from genbayes._rates import sequential
from tests.assertions import assert_moments, assert_within_mcse
from tests.models import draws_of, fit, target_of, toy, toy_posterior
from tests.oracles import conjugate_regression, exact_total, regression_data

pytestmark = pytest.mark.slow

ROWS = 67
rng = np.random.default_rng(0)
X, Y, GROUP = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS), rng.integers(3, size=ROWS)


@pytest.fixture(autouse=True)
def _small_data_shrink_too(monkeypatch, float64):
    monkeypatch.setattr(subsets, "_FEWEST_ROWS", 10)


def with_parameters(site):
    return target_of(lambda: site(numpyro.sample("b", dist.Normal(0, X.std(0)))))


def absolute(predict):
    return lambda b: gb.loss_factor("y", gb.losses.Absolute(), predict(b), obs=Y)


@jax.custom_jvp
def with_data_in_its_derivative(x):
    return x * Y


with_data_in_its_derivative.defjvps(lambda tangent, *_: tangent * Y)


def total_and_gradient(traced, weights, z):
    total = partial(totals.total_loss, traced.program, traced.data, weights)
    return np.hstack(jax.jit(jax.value_and_grad(total))(z))


@pytest.mark.parametrize(
    "site",
    [
        absolute(lambda b: (X - X.mean(0)) @ b + b[GROUP] + (X * b)[:, [0, 2]].sum(1)),
        lambda b: numpyro.sample("y", dist.Categorical(logits=X * b), obs=GROUP),
        lambda b: gb.loss_factor("y", gb.losses.Logistic(), X @ b, obs=Y > 0, weight=1 + GROUP),
        lambda b: gb.score_factor("y", gb.rules.Count(), dist.Poisson(jnp.exp(X @ b)), obs=GROUP),
        numpyro.handlers.scale(
            numpyro.handlers.mask(lambda b: numpyro.sample("y", dist.Laplace(b), obs=X), X > -1),
            1.0 + GROUP[:, None],
        ),
    ],
)
def test_fewer_rows_give_the_same_losses_and_gradients(site, monkeypatch):
    target, z = with_parameters(site), np.array([0.3, -0.2, 0.1])
    weights = np.arange(ROWS) * (np.arange(ROWS) % 6 == 5) * 1.0
    traced, fewer = target.fastest_total(weights, z[None])
    assert len(fewer) == ROWS // 4
    whole = total_and_gradient(target.traced, weights, z)
    np.testing.assert_allclose(total_and_gradient(traced, fewer, z), whole, rtol=1e-12)
    (total,) = target.sums(sparse.csr_array(weights[None]), z[None])
    np.testing.assert_allclose(total[0], next(target.terms(z[None])) @ weights, rtol=1e-12)

    every_row = np.arange(1.0, ROWS + 1)
    whole = total_and_gradient(target.traced, every_row, z)
    monkeypatch.setattr(blocks, "_ROWS", 5)
    monkeypatch.setattr(blocks, "MANY_ROWS", 2 * blocks._ROWS)
    blocked = blocks.total_in_blocks.__wrapped__(target.traced.program, ROWS)
    found = jax.jit(jax.value_and_grad(blocked, 2))(target.traced.data, every_row, z)
    np.testing.assert_allclose(np.hstack(found), whole, rtol=1e-12)


@pytest.mark.parametrize(
    "predict",
    [
        lambda b: jnp.cumsum(X @ b),
        lambda b: with_data_in_its_derivative(X @ b),
        lambda b: (X @ b)[::-1],
        lambda b: jnp.sort(X @ b),
        lambda b: jnp.roll(X @ b, 1),
        lambda b: jax.nn.softmax(X @ b),
        lambda b: (X @ b)[GROUP],
        lambda b: (X @ b).at[60].set(0),
        lambda b: jax.lax.dynamic_update_slice(X @ b, b, [60]),
        lambda b: (X * b).reshape(3, ROWS).sum(0),
        lambda b: np.outer(Y, Y) @ (X @ b),
        lambda b: b[0] * jnp.arange(ROWS),
        lambda b: numpyro.sample("own", dist.Normal().expand([ROWS])),
    ],
)
def test_rows_that_meet_or_know_their_place_are_left_whole(predict):
    target = with_parameters(absolute(predict))
    traced, weights = target.fastest_total(np.eye(ROWS)[0], np.zeros((1, target.size)))
    assert traced is target.traced
    assert len(weights) == ROWS


def test_a_fit_in_blocks_has_the_exact_posterior(monkeypatch):
    monkeypatch.setattr(blocks, "_ROWS", 2)
    monkeypatch.setattr(blocks, "MANY_ROWS", 32)
    y = np.random.default_rng(0).normal(size=101)
    assert_moments(draws_of(fit(toy, y, eta=0.5), "theta"), *toy_posterior(y, 0.5))
    assert isinstance(
        target_of(toy, y).fastest_total(np.ones(101), np.zeros((1, 1)))[1], blocks.Blocked
    )


def test_repeated_rows_are_merged_into_the_exact_posterior():
    def model(group, y):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([3]))
        numpyro.sample("y", dist.Bernoulli(rate[group]), obs=y)

    _, weights = target_of(model, GROUP, Y > 0).fastest_total(np.ones(ROWS), np.zeros((1, 3)))
    assert np.count_nonzero(weights) == 6
    a, b = (1 + 0.5 * np.bincount(GROUP, side) for side in (Y > 0, Y <= 0))
    sd = np.sqrt(a * b / (a + b + 1)) / (a + b)
    assert_moments(draws_of(fit(model, GROUP, Y > 0, eta=0.5), "rate"), a / (a + b), sd)


@pytest.mark.parametrize("variant", ["randomized", "in-model"])
def test_a_pass_in_blocks_over_fewer_rows_has_the_exact_total(variant, monkeypatch):
    monkeypatch.setattr(sequential, "_HELD", 16)
    monkeypatch.setattr(sequential, "_CACHED", 6)
    monkeypatch.setattr(subsets, "_FEWEST_ROWS", 50)
    X, y, _ = regression_data(np.random.default_rng(0), 300, 1, wrong=True)
    options = {"variant": variant, "start": 30, "progress_bar": False}
    found = gb.prequential(conjugate_regression, X, y, eta=0.5, **options)
    assert_within_mcse(found.total, exact_total(X, y, 0.5, variant, 30), found.mcse)


def test_only_listed_operations_count_as_entrywise():
    def reflected(b):
        return jax.lax.linalg.householder_product(X * b, jnp.ones(1) * b[0]).sum(1)

    target = with_parameters(absolute(reflected))
    assert not row_axis.is_separable(target.traced.program.select("terms"), ROWS)


def test_a_short_cut_that_is_wrong_is_not_used(monkeypatch):
    # The analysis is made to believe that every model is row-wise, and then quadratic.
    monkeypatch.setattr(row_axis, "is_separable", lambda *_: True)
    monkeypatch.setattr(blocks, "_ROWS", 5)
    monkeypatch.setattr(blocks, "MANY_ROWS", 2 * blocks._ROWS)
    monkeypatch.setattr(quadratic, "_degrees", lambda *_: [2])
    monkeypatch.setattr(quadratic, "MIN_ENTRIES", 0)
    monkeypatch.setattr(quadratic, "_MAX_FEATURES", 3)
    target = with_parameters(absolute(lambda b: jnp.cumsum(X @ b / 7)))
    assert quadratic.split(target.traced.program) is not None
    traced, weights = target.fastest_total(np.eye(ROWS)[5], np.zeros((1, 3)))
    assert traced is target.traced
    assert isinstance(weights, jax.Array)


def test_an_analysis_that_fails_leaves_the_plain_sum(monkeypatch):
    monkeypatch.setattr(row_axis, "is_separable", lambda *_: 1 / 0)
    monkeypatch.setattr(quadratic, "split", lambda *_: 1 / 0)
    assert_moments(draws_of(fit(toy, Y, eta=0.5), "theta"), *toy_posterior(Y, 0.5))
