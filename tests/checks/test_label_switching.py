"""Chains that differ only in the order of some components are told so."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.signal import lfilter

from genbayes._checks.convergence import convergence_notices, summarise
from tests.models import fit

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(4, 500, 3))
MEANS = np.array([[0, 10, 20], [10, 0, 20], [20, 10, 0], [0, 10, 20]])[:, None]
SWITCHED = MEANS + NOISE
Y = RNG.normal(size=150) + RNG.choice([-3, 3], 150, p=[0.3, 0.7])


def first_notice(**samples):
    return convergence_notices(summarise(samples), samples)[0]


def test_components_are_found_in_a_vector_in_a_matrix_and_among_scalars():
    assert "switching: mu[0], mu[1], mu[2] trade" in first_notice(mu=SWITCHED)
    matrix = np.stack([NOISE[::-1], SWITCHED], -1)
    assert "switching: mu[0, 1], mu[1, 1], mu[2, 1] trade" in first_notice(mu=matrix)
    scalars = dict(zip("abc", np.moveaxis(SWITCHED, 2, 0), strict=True))
    assert "switching: a, b, c trade" in first_notice(share=SWITCHED[..., 0] / 30, **scalars)


def test_other_modes_are_not_called_label_switching():
    assert "Raise num_samples" in first_notice(mu=SWITCHED + np.arange(4)[:, None, None])


@pytest.mark.parametrize("size", [2, 5, 50])
def test_slow_chains_are_not_called_label_switching(size):
    for spacing in (0, 0, 0, 30, 100):
        slow = lfilter([1], [1, -0.99], RNG.normal(size=(4, 500, size)), axis=1)
        assert "switching" not in first_notice(u=slow + spacing * np.arange(size))


def mixture(y, means):
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means())), obs=y
    )


def exchangeable():
    return numpyro.sample("mu", dist.Normal(0, 5).expand([2]))


def ordered():
    first = numpyro.sample("first", dist.Normal(0, 5))
    return jnp.stack([first, first + numpyro.sample("gap", dist.HalfNormal(5))])


@pytest.mark.slow
def test_a_mixture_is_told_to_order_its_components_and_that_works():
    (notice,) = fit(mixture, Y, exchangeable, eta=1).notices
    assert "label switching: mu[0], mu[1]" in notice
    assert fit(mixture, Y, ordered, eta=1).notices == []
