"""Bad input is an error that names the cause and the cure, and never a number."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

from genbayes import rules
from genbayes._scoring.exponential_family import ExponentialFamily
from genbayes._scoring.unnormalized import Unnormalized
from genbayes.families import (
    ERGM,
    ConwayMaxwellPoisson,
    FisherBingham,
    GaussianGraphical,
    Ising,
    Overdispersed,
    Potts,
    lattice,
)

REAL = constraints.real
LINE = Unnormalized(lambda x: -(x**2), support=REAL)
HALF_LINE = Unnormalized(lambda x: -x, support=constraints.positive)
COUNTS = ConwayMaxwellPoisson(2.0, 1.0)
SPINS = Ising(0.3, 0.0, lattice(2, 2))
HYVARINEN, PSEUDO = rules.Hyvarinen(), rules.Pseudolikelihood()


def shifted_exponential():
    return dist.TransformedDistribution(dist.Exponential(), dist.transforms.AffineTransform(1, 1))


def matching(x, q, dq):
    return -(dq**2) / q


REFUSALS = [
    (lambda: rules.Log()(LINE, 1.0), "normalising constant.*Hyvarinen"),
    (lambda: (HYVARINEN + rules.Log())(LINE, 1.0), "normalising constant"),
    (lambda: rules.CRPS()(COUNTS, 1), "normalising constant.*Count"),
    (lambda: numpyro.handlers.seed(lambda: numpyro.sample("x", LINE), 0)(), "Unnormalized"),
    (lambda: LINE.log_prob(1.0), "score_factor"),
    (lambda: LINE.sample(jax.random.key(0)), "no simulator"),
    (lambda: rules.Log()(np.zeros(3), 1.0), "use a loss"),
    (lambda: HYVARINEN(COUNTS, 1), "Use rules.Count"),
    (lambda: HYVARINEN(SPINS, [1] * 4), "Use rules.Pseudolikelihood"),
    (lambda: rules.LogCosh()(HALF_LINE, 1.0), "Use rules.Hyvarinen"),
    (lambda: rules.Count()(LINE, 1.0), "Use rules.Hyvarinen"),
    (lambda: PSEUDO(LINE, 1.0), "Use rules.Hyvarinen"),
    (lambda: PSEUDO(COUNTS, 1), "Use rules.Count"),
    (lambda: PSEUDO(dist.Multinomial(2, np.ones(2) / 2), [1, 1]), "Use rules.Log"),
    (lambda: PSEUDO(dist.Binomial(10**9, 0.5), 1), "over the limit"),
    (lambda: rules.CRPS()(dist.Dirichlet(np.ones(2)), [0.5, 0.5]), "one number"),
    (lambda: HYVARINEN(dist.Laplace().expand([2]).to_event(1), [1.0, 1.0]), "kink.*rules.CRPS"),
    (lambda: rules.LogCosh()(Overdispersed(dist.Laplace(), 2.0), 1.0), "kink"),
    (lambda: HYVARINEN(shifted_exponential(), 2.0), "domain="),
    (lambda: jax.grad(lambda b: HYVARINEN(dist.Pareto(b, 2.0), 3.0))(1.0), "depends on a param"),
    (lambda: rules.Hyvarinen(2.0), "function h"),
    (lambda: rules.DensityPower(0), "rules.Log"),
    (lambda: -1 * HYVARINEN, "above 0"),
    (lambda: rules.Conditional(rules.Log), "takes a rule"),
    (lambda: rules.FromLocalEntropy(lambda x, q, dq: -q * jnp.log(q)), "1-homogeneous"),
    (lambda: rules.FromLocalEntropy(lambda x, q, dq: dq**2 / q)(LINE, 1.0), "concave"),
    (lambda: rules.FromLocalEntropy(matching)(HALF_LINE, 1.0), "vanishes on the boundary"),
    (lambda: rules.FromCliques(lambda q: -(q**2).sum())(SPINS, [1] * 4), "1-homogeneous"),
    (lambda: rules.FromCliques(jnp.sum)(SPINS, [1] * 4), "not linear"),
    (lambda: rules.FromEntropy(lambda q: q @ q)(dist.Bernoulli(0.3), 1), "concave"),
    (lambda: rules.Log().divergence(dist.Poisson(1.0), dist.Normal()), "one space"),
    (lambda: HYVARINEN.divergence(HALF_LINE, LINE), "one space"),
    (lambda: HYVARINEN.entropy(Unnormalized(jnp.sum, support=constraints.real_vector)), "draws"),
    (lambda: rules.Count()(COUNTS, [1, -1]), "IntegerNonnegative.*index 1"),
    (lambda: rules.Count()(COUNTS, [1.5]), "outside the support"),
    (lambda: HYVARINEN(HALF_LINE, [np.inf]), "outside the support"),
    (lambda: HYVARINEN(FisherBingham([1, 0]), [[1, 1]]), "Sphere"),
    (lambda: PSEUDO(SPINS, [0, 1, 1, 0]), "spins ±1"),
    (lambda: PSEUDO(SPINS, 2 * np.uint8([0, 1, 1, 0]) - 1), "signed dtype"),
    (lambda: PSEUDO(SPINS, np.ones((2, 2))), "4 nodes.*Flatten"),
    (lambda: PSEUDO(ERGM(2), [[0, 1], [0, 0]]), "symmetric"),
    (lambda: PSEUDO(ERGM(3), np.zeros((2, 2))), r"shape \(3, 3\)"),
    (lambda: HYVARINEN(Unnormalized(lambda x: x * np.ones(2), support=REAL), [1, 2]), "given="),
    (lambda: HYVARINEN(dist.Normal(np.zeros(2)), np.ones(3)), "one row per"),
    (lambda: Unnormalized(jnp.sum, support=REAL, given=([1], [1, 2])), "one row per"),
    (lambda: Unnormalized(jnp.sum, support="real"), "NumPyro constraint"),
    (lambda: HYVARINEN(ExponentialFamily(jnp.sin, [1, 2], support=REAL), 1), "per statistic"),
    (lambda: Ising(0.1, 0.0, [(0, -1)]), "out of range"),
    (lambda: Ising(0.1, np.zeros(3), [(0, 3)]), "4 nodes"),
    (lambda: Ising(0.1, 0.0, [(0, 1), (1, 0)]), "twice"),
    (lambda: Ising(0.1, 0.0, [(1, 1)]), "loop"),
    (lambda: Ising(0.1, 0.0, np.ones((3, 3))), "csr_array"),
    (lambda: Ising(np.ones(3), 0.0, lattice(2, 2)), "4 edges"),
    (lambda: Potts(0.1, 0.0, lattice(2, 2)), r"zeros\(K\)"),
    (lambda: GaussianGraphical(np.zeros(3), np.eye(2)), "shape"),
    (lambda: ERGM(3, covariates=[(1.0, [1, 2])]), "each of the 3 nodes"),
    (lambda: ERGM(3, stars={1: 0.2}), "from 2"),
    (lambda: ConwayMaxwellPoisson(1.0, -1.0), "0 or more"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_refusal(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


def test_traced_obs_outside_the_support_give_nan():
    counts, spins = jax.jit(lambda k, x: (rules.Count()(COUNTS, k), PSEUDO(SPINS, x)))(
        np.array([1, -1, 0.5]), np.array([[1, -1, 1, 1], [1, 0, 1, 1]])
    )
    assert np.isnan(counts).tolist() == [False, True, True]
    assert np.isnan(spins).tolist() == [False, True]


def test_a_traced_boundary_that_is_only_data_is_accepted():
    def score(loc, low):
        return HYVARINEN(dist.TruncatedNormal(loc, 1.0, low=low), 3.0)

    assert jax.jit(jax.grad(score))(1.0, 1.0) == pytest.approx(-4 * 2 + 2 * 2)


def test_an_entropy_is_checked_again_when_an_array_that_it_reads_has_changed():
    weights = np.ones(200)
    rule = rules.FromEntropy(lambda q: -(weights.copy() * q**2).sum())
    q = dist.Categorical(logits=np.zeros(200))
    jax.eval_shape(lambda: rule(q, 0))
    weights *= -1
    with pytest.raises(ValueError, match="concave"):
        jax.eval_shape(lambda: rule(q, 0))
