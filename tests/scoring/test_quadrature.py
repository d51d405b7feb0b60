import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

from genbayes._scoring.quadrature import expectation, quadrature
from genbayes._scoring.unnormalized import Unnormalized

pytestmark = pytest.mark.slow

# Each distribution as a function of one parameter, with the same one from SciPy.
CASES = {
    "narrow and far": (lambda a: dist.Normal(1e3 * a, 0.01), lambda a: stats.norm(1e3 * a, 0.01)),
    "overflowing tail": (lambda a: dist.Gumbel(a, 2.0), lambda a: stats.gumbel_r(a, 2)),
    "pole": (lambda a: dist.Gamma(0.2 * a, 1.0), lambda a: stats.gamma(0.2 * a)),
    "moving bound": (lambda a: dist.Pareto(a, 3.0), lambda a: stats.pareto(3, scale=a)),
    "two poles": (lambda a: dist.Beta(0.5 * a, 0.6), lambda a: stats.beta(0.5 * a, 0.6)),
    "large counts": (lambda a: dist.Poisson(5000 * a), lambda a: stats.poisson(5000 * a)),
    "unnormalised": (
        lambda a: Unnormalized(lambda x: -((x + 40 * a) ** 2) / 2, support=constraints.real),
        lambda a: stats.norm(-40 * a),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_mean_and_its_gradient(case):
    q, reference = CASES[case]
    mean, slope = jax.jit(
        lambda a: jax.jvp(lambda a: expectation(q(a), lambda x: x), (a,), (1.0,))
    )(1.0)
    assert mean == pytest.approx(reference(1.0).mean(), rel=1e-6)
    exact = (reference(1.0001).mean() - reference(0.9999).mean()) / 0.0002
    assert slope == pytest.approx(exact, rel=1e-6)


def test_a_kink_at_the_split_with_a_batch():
    scale, split = np.array([0.5, 2.0]), np.array([[-1.0], [0.3], [40.0]])
    result = jax.jit(
        lambda: expectation(dist.Normal(0.0, scale), lambda x: jnp.abs(x - split[None]), split)
    )()
    np.testing.assert_allclose(result, stats.foldnorm(np.abs(split) / scale, scale=scale).mean())


def test_ranges_that_differ_by_row():
    result = jax.jit(lambda: expectation(dist.Binomial(np.array([2, 7]), 0.3), lambda x: x))()
    np.testing.assert_allclose(result, [0.6, 2.1])


@pytest.mark.parametrize(
    "q",
    [
        lambda: dist.Geometric(1e-3),
        lambda: dist.Cauchy(0.0, 1.0),
        lambda: Unnormalized(lambda k: -jnp.log1p(k), support=constraints.nonnegative_integer),
    ],
    ids=["past the window", "no mean", "no normaliser"],
)
def test_nan_rather_than_a_truncated_result(q):
    assert np.isnan(jax.jit(lambda: expectation(q(), lambda x: x))())


def test_lost_mass_stays_nan_through_exp_in_single_precision():
    with jax.enable_x64(False):
        total = jax.jit(lambda a: jnp.exp(quadrature(dist.Gamma(a, 2.0), 0.3)[1]).sum())
        assert np.isnan(total(0.1))
        assert total(2.0) == pytest.approx(1, rel=1e-5)


def test_numpyros_own_rounding_is_not_taken_for_lost_mass():
    # These probabilities sum to 1 only within 1.3e-6, and the mean is no better.
    a, b = np.meshgrid(np.geomspace(0.3, 300, 40), np.geomspace(0.3, 8, 20))
    mean = jax.jit(lambda: expectation(dist.BetaBinomial(a, b, 20), lambda x: x))()
    np.testing.assert_allclose(mean, 20 * a / (a + b), rtol=1e-5)


def test_refuses_a_vector():
    with pytest.raises(ValueError, match="one number"):
        quadrature(dist.Dirichlet(np.ones(3)))
