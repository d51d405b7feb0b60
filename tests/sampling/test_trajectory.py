"""One step of NUTS, against exact draws and against NumPyro's step, and its random numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer.hmc import hmc
from scipy import stats

from genbayes._sampling.nuts.trajectory import nuts_step
from genbayes._sampling.nuts.uniforms import normals, word

COUNT = 40_000
# A skewed coordinate, a wide one, and one that a wall cuts off.
EXACT = stats.loggamma(1.5), stats.norm(scale=6), stats.truncnorm(-1, np.inf)

pytestmark = pytest.mark.usefixtures("float64")


def awkward(u):
    energy = jnp.exp(u[0]) - 1.5 * u[0] + u[1] ** 2 / 72 + u[2] ** 2 / 2
    return jnp.where(u[2] > -1, energy, jnp.nan)


def exact_draws():
    rng = np.random.default_rng(0)
    return np.column_stack([exact.rvs(COUNT, random_state=rng) for exact in EXACT])


@partial(jax.jit, static_argnums=(0, 3))
def steps_from(potential, points, step_size, depth, seed):
    def step(u, index):
        value, gradient = jax.value_and_grad(potential)(u)
        return nuts_step(potential, depth, (u, gradient, value), step_size, word(seed, index))

    return jax.lax.map(lambda pair: step(*pair), (points, jnp.arange(len(points))))


@pytest.mark.parametrize(("step_size", "depth"), [(0.2, 3), (0.2, 8), (1.3, 8)])
def test_steps_keep_exact_draws_exact(step_size, depth):
    points = start = exact_draws()
    for seed in range(10):
        points = np.asarray(steps_from(awkward, points, step_size, depth, seed).point.u)
    assert np.mean(points[:, 0] != start[:, 0]) > 0.95
    for column, exact in zip(points.T, EXACT, strict=True):
        assert stats.kstest(column, exact.cdf).pvalue > 1e-4


@pytest.mark.parametrize(("step_size", "depth"), [(0.05, 4), (0.15, 8), (2.3, 8)])
def test_trees_and_moves_are_like_numpyros(step_size, depth):
    points, (begin, advance) = exact_draws(), hmc(awkward)
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}

    def numpyros(u, key):
        return advance(begin(u, 0, step_size=step_size, max_tree_depth=depth, rng_key=key, **fixed))

    theirs = jax.jit(jax.vmap(numpyros))(points, jax.random.split(jax.random.key(0), COUNT))
    ours = steps_from(awkward, points, step_size, depth, 0)
    pairs = [
        (ours.num_steps, theirs.num_steps),
        (ours.accept_prob, theirs.accept_prob),
        (ours.diverging, theirs.diverging),
        (ours.point.energy, theirs.energy),
        (np.sum((ours.point.u - points) ** 2, 1), np.sum((theirs.z - points) ** 2, 1)),
    ]
    for first, second in pairs:
        gaps = np.asarray(first - second)
        assert abs(gaps.mean()) <= 4 * stats.sem(gaps)


def test_a_step_of_no_length_finds_the_gradient_and_the_value():
    u = np.array([0.5, 3.0, -0.5])
    unknown = u, np.zeros(3), 0.0
    point = jax.jit(partial(nuts_step, awkward, 10))(unknown, 0.0, 1).point
    np.testing.assert_array_equal(point.u, u)
    np.testing.assert_allclose(point.gradient, [np.exp(0.5) - 1.5, 1 / 12, -0.5])
    np.testing.assert_allclose(point.potential, np.exp(0.5) - 0.5)


def test_words_are_the_published_outputs_of_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert word(jnp.array(1234567), np.arange(3)).tolist() == published


def test_momenta_of_successive_steps_are_independent_normals():
    draws = jax.vmap(lambda step: normals(word(jnp.array(0), step), 9))(jnp.arange(COUNT))
    assert stats.kstest(np.ravel(draws), stats.norm.cdf).pvalue > 1e-3
    for values in (draws, draws**2):
        correlations = np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(18)
        assert abs(correlations).max() < 4.5 / np.sqrt(COUNT)


@pytest.mark.parametrize(("below", "above"), [(np.inf, 0), (0, -np.inf)])
def test_an_infinite_fall_in_the_energy_is_taken(below, above):
    def potential(u):
        return jnp.where(u[0] > 0, above, below) + u @ u / 2

    moved = steps_from(potential, np.full((2000, 1), -0.001), 0.5, 1, 0).point.u > 0
    # One leapfrog crosses 0 if its momentum is positive, which half of them are.
    assert abs(moved.mean() - 0.5) < 4 * 0.5 / np.sqrt(2000)
