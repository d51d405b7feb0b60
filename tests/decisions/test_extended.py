import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import integrate, optimize, special, stats

from genbayes import ExtendedLikelihood, losses
from tests.assertions import assert_within_mcse

pytestmark = pytest.mark.slow


def pinball(r):
    return r * (0.8 - (r < 0))


def huber(r):
    return special.huber(0.7, r)


def integrated_log_z(reference, cost, act, weight):
    """SciPy's adaptive quadrature, over pieces that shrink towards the act."""
    offsets = np.append(10.0 ** np.arange(-5, 3), [0.7, np.inf])
    edges = np.unique(np.clip(act + np.r_[-offsets, 0, offsets], *reference.support()))
    pieces = integrate.tanhsinh(
        lambda y: reference.pdf(y) * np.exp(-weight * cost(y - act)), edges[:-1], edges[1:]
    )
    return np.log(pieces.integral.sum())


@pytest.mark.parametrize(
    ("base", "reference", "loss", "cost", "level"),
    [
        (dist.Normal(1, 2), stats.norm(1, 2), losses.Absolute(), abs, 0.5),
        (dist.Normal(1, 2), stats.norm(1, 2), losses.Squared(), np.square, 0.5),
        (dist.Normal(1, 2), stats.norm(1, 2), losses.Pinball(0.8), pinball, 0.8),
        (dist.Normal(1, 2), stats.norm(1, 2), losses.Huber(0.7), huber, 0.5),
        (dist.Laplace(1, 2), stats.laplace(1, 2), losses.Absolute(), abs, 0.5),
        (dist.Cauchy(1, 2), stats.cauchy(1, 2), losses.Pinball(0.8), pinball, 0.8),
        (dist.LogNormal(0, 0.5), stats.lognorm(0.5), losses.Absolute(), abs, 0.5),
    ],
)
@pytest.mark.usefixtures("float64")
def test_density_and_its_slope_in_the_weight_match_scipy(base, reference, loss, cost, level):
    weights, act = np.array([0, 0.7, 30, 1e4]), reference.ppf(level)

    def exact(weights):
        log_z = [integrated_log_z(reference, cost, act, weight) for weight in weights]
        return reference.logpdf(1.5) - weights * cost(1.5 - act) - log_z

    @jax.jit
    def computed(weights):
        values, pull = jax.vjp(lambda w: ExtendedLikelihood(base, loss, w).log_prob(1.5), weights)
        return values, pull(np.ones(4))[0]

    values, slopes = computed(weights)
    np.testing.assert_allclose(values, exact(weights), rtol=0, atol=1e-6)
    assert slopes[1] == pytest.approx(np.diff(exact(np.array([0.699, 0.701])))[0] / 0.002, rel=1e-5)


@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-12), (False, 1e-4)])
def test_the_normal_normaliser_holds_at_any_weight(double, tolerance):
    # JAX's erfcx is 0 at the fourth in single precision, and at the fifth in double.
    x = np.array([0, 7.99, 8.01, 9.3, 26.6, 1e3, 1e12])

    def log_z(x):
        return ExtendedLikelihood(dist.Normal(0, 2**0.5), losses.Absolute(), x).log_normalizer

    with jax.enable_x64(double):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_z)))(x)
    np.testing.assert_allclose(values, np.log(special.erfcx(x)), atol=tolerance)
    assert slopes[-1] == pytest.approx(-1e-12, rel=tolerance, abs=0)


@pytest.mark.usefixtures("float64")
def test_the_slope_in_a_shape_parameter_follows_the_moving_act():
    def exact(shape):
        reference = stats.gamma(shape)
        act = reference.median()
        return reference.logpdf(1.5) - 2 * abs(1.5 - act) - integrated_log_z(reference, abs, act, 2)

    def log_prob(shape):
        return ExtendedLikelihood(dist.Gamma(shape), losses.Absolute(), 2).log_prob(1.5)

    expected = exact(3), (exact(3.001) - exact(2.999)) / 0.002
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(log_prob))(3.0), expected, rtol=1e-5)


def test_counts_match_a_direct_sum():
    k = np.arange(60)
    exact = special.softmax(stats.poisson.logpmf(k, 6.5) - 0.1 * (k - 6.5) ** 2)
    q = ExtendedLikelihood(dist.Poisson(6.5), losses.Squared(), 0.1)
    np.testing.assert_allclose(np.exp(q.log_prob([-1, 1.5, *k])), [0, 0, *exact], rtol=1e-10)
    draws = jax.jit(q.sample, static_argnums=1)(jax.random.key(0), (20_000,))
    shares, exact = np.bincount(draws)[2:11] / 20_000, exact[2:11]
    assert_within_mcse(shares, exact, np.sqrt(exact * (1 - exact) / 20_000))


def test_draws_give_back_their_weight():
    locations = np.array([0.0, 5.0])

    @jax.jit
    def simulate(key):
        q = ExtendedLikelihood(dist.Normal(locations, 2), losses.Absolute(), 1.5)
        return q.sample(key, (20_000,))

    draws = simulate(jax.random.key(0))

    def total(weight):
        q = ExtendedLikelihood(dist.Normal(locations, 2), losses.Absolute(), weight)
        return -q.log_prob(draws).sum()

    estimate = optimize.minimize_scalar(total, bounds=(0, 10)).x
    information = (total(estimate + 0.01) - 2 * total(estimate) + total(estimate - 0.01)) / 0.01**2
    assert_within_mcse(estimate, 1.5, information**-0.5)


def test_moments_of_a_narrowed_normal():
    q = ExtendedLikelihood(dist.Normal(3, 2), losses.Squared(), 1)
    assert jax.jit(lambda q: (q.act, q.mean, q.variance))(q) == pytest.approx((3, 3, 4 / 9), 1e-5)


class TestInModels:
    y = np.array([[0.5, -1.0], [2.0, 0.1], [1.0, 1.0]])

    @staticmethod
    def site(loc, y):
        # With the squared loss this is N(loc, sd ½).
        q = ExtendedLikelihood(dist.Normal(loc, 1), losses.Squared(), 1.5)
        with numpyro.plate("series", 2):
            return numpyro.sample("y", q, obs=y)

    def total(self, model):
        with jax.numpy_rank_promotion("allow"):
            return jax.jit(lambda: log_density(model, (), {}, {})[0])()

    def test_plate_and_mask(self):
        def model():
            with numpyro.plate("rows", 3, dim=-2), numpyro.handlers.mask(mask=self.y > 0):
                self.site(1.0, np.where(self.y > 0, self.y, np.nan))

        exact = stats.norm.logpdf(self.y[self.y > 0], 1, 0.5).sum()
        assert self.total(model) == pytest.approx(exact, rel=1e-5)

    @pytest.mark.parametrize("shared", [False, True])
    def test_scan(self, shared):
        def step(last, y):
            return self.site(last[0] if shared else last, y), None

        means = np.vstack([np.zeros(2), self.y[:-1]])
        exact = stats.norm.logpdf(self.y, means[:, :1] if shared else means, 0.5).sum()
        assert self.total(lambda: scan(step, jnp.zeros(2), self.y)) == pytest.approx(exact, 1e-5)

    def test_predictive(self):
        predictive = Predictive(lambda: self.site(1.0, None), num_samples=2000)
        with jax.numpy_rank_promotion("allow"):
            draws = jax.jit(predictive)(jax.random.key(0))["y"]
        assert draws.shape == (2000, 2)
        assert stats.kstest(draws.ravel(), stats.norm(1, 0.5).cdf).pvalue > 1e-4


def test_an_infinite_normaliser_is_an_error():
    def deviance(log_rate, y):
        return jnp.exp(log_rate) - y * log_rate

    # The tilt multiplies the mass at y by 4ʸ, and the base falls only like 0.8ʸ.
    with pytest.raises(ValueError, match="Z may be infinite"):
        ExtendedLikelihood(dist.Geometric(0.2), deviance, 1).log_prob(1)


@pytest.mark.parametrize(
    ("base", "weight", "value", "message"),
    [
        (dist.Normal(), -1, 0, "at least 0"),
        (dist.Normal(), np.nan, 0, "finite"),
        (dist.Normal(), 1, [0, np.nan], "hold NaN"),
        (dist.Dirichlet(np.ones(2)), 1, 0, "one number"),
        (dist.Normal().mask(False), 1, 0, "not on its base"),
    ],
)
def test_bad_input_is_named(base, weight, value, message):
    with pytest.raises(ValueError, match=message):
        ExtendedLikelihood(base, losses.Absolute(), weight).log_prob(value)
