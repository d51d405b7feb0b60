"""The quick forms of functions and scores, against SciPy and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from genbayes import rules
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.shortcuts.elementary import normal_cdf, softplus
from tests.scoring.compiling import compiled, quick_jit

RNG = np.random.default_rng(0)


def test_softplus_is_exact_to_rounding_with_smooth_derivatives():
    x = np.concatenate([np.linspace(-40, 40, 801), [-700, 1e-9, 1e300, -np.inf, np.inf, np.nan]])
    slope = jax.grad(softplus)
    found = quick_jit(jax.vmap(lambda x: (softplus(x), slope(x), jax.grad(slope)(x))))(x)
    np.testing.assert_allclose(found[0], -special.log_expit(-x), rtol=1e-15)
    np.testing.assert_allclose(found[1], special.expit(x), rtol=1e-14)
    np.testing.assert_allclose(found[2], special.expit(x) * special.expit(-x), atol=1e-15)


def test_normal_cdf_is_accurate_far_into_the_lower_tail():
    z = np.linspace(-30, 9, 79)
    np.testing.assert_allclose(quick_jit(normal_cdf)(z), special.ndtr(z), rtol=1e-12)


def test_poisson_ratios_including_a_rate_of_zero():
    rate, x = np.array([0.0, 0.3, 40.0]), np.array([0, 2, 50])
    values = np.stack([np.maximum(x - 1, 0), x + 1])
    found = compiled(lambda: Normalized(dist.Poisson(rate)).log_ratios(x, values[..., None]))
    exact = stats.poisson.logpmf(values, rate) - stats.poisson.logpmf(x, rate)
    np.testing.assert_allclose(found[..., 0], exact, atol=1e-12)


@pytest.mark.parametrize("size", [2, 3, 12])
@pytest.mark.parametrize("rows", [(), (5,)])
def test_scores_from_logits(size, rows):
    logits, x = 3 * RNG.normal(size=(*rows, size)), RNG.integers(size, size=(2, 5))
    p = special.softmax(logits, -1)
    at_x, squares = (p * np.eye(size)[x]).sum(-1), (p**2).sum(-1)
    q = dist.Bernoulli(logits=logits @ [-1, 1]) if size == 2 else dist.Categorical(logits=logits)
    exact = {
        rules.Log(): -np.log(at_x),
        rules.Brier(): (squares + 1) / 2 - at_x,
        rules.Spherical(): -at_x / np.sqrt(squares),
        rules.FromEntropy(lambda q: -jnp.sum(q * jnp.log(q))): -np.log(at_x),
        rules.FromEntropy(lambda q: -jnp.sqrt(q @ q)): -at_x / np.sqrt(squares),
    }
    found = compiled(lambda: [rule(q, x) for rule in exact])
    np.testing.assert_allclose(found, list(exact.values()), atol=1e-13)
