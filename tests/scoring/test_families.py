"""Families against densities written out by hand, by enumeration and by the generic path."""

import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import sparse, special, stats

from genbayes import rules
from genbayes._scoring.unnormalized import Unnormalized
from genbayes.families import (
    ERGM,
    ConwayMaxwellPoisson,
    FisherBingham,
    GaussianField,
    GaussianGraphical,
    Ising,
    Overdispersed,
    Potts,
    lattice,
)
from tests.assertions import assert_within_mcse
from tests.scoring.compiling import compiled, quick_jit

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
# A triangle with a tail needs three colours, and a star has too uneven degrees for a padded table.
KITE = np.array([(0, 1), (2, 1), (0, 2), (2, 3)])
STAR = np.array([(0, leaf) for leaf in range(1, 8)])
WEALTH, CLANS = np.array([0.1, 0.5, -0.3, 0.0, 0.2]), np.array(list("aabab"))


def assert_mean(values, exact):
    assert_within_mcse(values.mean(0), exact, values.std(0) / np.sqrt(len(values)))


def ising(coupling, field, edges):
    x = np.array(list(itertools.product([-1, 1], repeat=edges.max() + 1)))
    log_q = (coupling * x[:, edges[:, 0]] * x[:, edges[:, 1]]).sum(1) + (field * x).sum(1)
    return Ising(coupling, field, edges), x, log_q


def potts(coupling, field):
    x = np.array(list(itertools.product(range(3), repeat=4)))
    alone = np.broadcast_to(field, (4, 3))[np.arange(4), x].sum(1)
    log_q = (coupling * (x[:, KITE[:, 0]] == x[:, KITE[:, 1]])).sum(1) + alone
    return Potts(coupling, field, KITE), x, log_q


def network(stars=None, triangles=None, gwesp=None):
    def by_hand(graph):
        total = sum(
            -0.5
            + 0.7 * (WEALTH[i] + WEALTH[j])
            + 0.4 * (CLANS[i] == CLANS[j])
            + (gwesp or 0)
            * np.exp(0.6)
            * (1 - (1 - np.exp(-0.6)) ** len({*graph[i]} & {*graph[j]}))
            for i, j in graph.edges
        )
        for k, coefficient in (stars or {}).items():
            total += coefficient * sum(special.comb(d, k, exact=True) for _, d in graph.degree)
        return total + (triangles or 0) * sum(nx.triangles(graph).values()) / 3

    x = np.zeros((2**10, 5, 5), int)
    x[:, *np.triu_indices(5, 1)] = list(itertools.product([0, 1], repeat=10))
    x += x.transpose(0, 2, 1)
    terms = {"covariates": [(0.7, WEALTH)], "matches": [(0.4, CLANS)], "stars": stars}
    q = ERGM(5, edges=-0.5, triangles=triangles, gwesp=gwesp, decay=0.6, sweeps=20, **terms)
    return q, x, np.array([by_hand(nx.from_numpy_array(each)) for each in x])


def overdispersed(q, x, log_q):
    return Overdispersed(q, 2.5), x, log_q / 2.5


FINITE = {
    "ising": lambda: ising(0.35, -0.2, lattice(1, 10)),
    "ising by edge": lambda: ising(np.array([0.5, -0.8, 0.3, 1.0]), WEALTH[:4], KITE),
    "cold ising star": lambda: ising(np.linspace(2, 3, 7), 0.05, STAR),
    "potts": lambda: potts(np.array([0.9, -0.8, 0.3, 1.5]), np.outer(WEALTH[:4], [0, 1, -2])),
    "overdispersed potts": lambda: overdispersed(*potts(0.8, np.array([0.0, 0.5, -0.4]))),
    "dyadic network": network,
    "network": lambda: network({2: -0.2, 3: 0.1}, 0.3, 0.5),
}


@pytest.fixture(scope="module", params=FINITE)
def enumerated(request):
    """A family, all its states in lexicographic order, and their log densities."""
    return FINITE[request.param]()


def test_density_and_conditionals_agree_with_enumeration(enumerated):
    q, x, log_q = enumerated
    size = q.coordinates(x).shape[-1]
    table = log_q.reshape((round(len(x) ** (1 / size)),) * size)
    exact = np.stack([-special.log_softmax(table, axis=j).ravel() for j in range(size)], -1)
    rule = rules.Pseudolikelihood()

    density, replicates, one, traced = quick_jit(
        lambda traced: (q.log_density(x), rule(q, x), rule(q, x[11]), rule(q, traced))
    )(x)
    np.testing.assert_allclose(density, log_q, atol=1e-12)
    np.testing.assert_allclose([replicates, traced], [exact.sum(-1)] * 2)
    np.testing.assert_allclose(one, exact[11])


def test_simulator_agrees_with_enumeration(enumerated):
    q, x, log_q = enumerated
    draws = compiled(lambda: q.sample(KEY, (3000,)), jax.jit)
    assert draws.shape == (3000, *x.shape[1:])
    assert q.support(draws).all()
    index = {state.tobytes(): i for i, state in enumerate(x)}
    visited = [index[draw.tobytes()] for draw in draws]
    features = np.column_stack([q.coordinates(x), log_q, log_q**2])
    assert_mean(features[visited], special.softmax(log_q) @ features)


@pytest.mark.parametrize("strength", [0.3, 1.0])
def test_ising_is_exact_whether_or_not_the_last_sweeps_settle_it(strength):
    # With one round, only coupling from the past can bring the weaker field to equilibrium. Of the
    # stronger, frustrated field it settles some draws and not others.
    edges = lattice(3, 3)
    coupling = strength * np.where(np.arange(len(edges)) % 5, 1, -1)
    _, x, log_q = ising(coupling, 0.1, edges)
    q = Ising(coupling, 0.1, edges, rounds=1 if strength < 1 else 30)
    draws = compiled(lambda: q.sample(KEY, (20_000,)), jax.jit)

    def features(x):
        return np.column_stack([x, x[:, edges[:, 0]] * x[:, edges[:, 1]]])

    assert_mean(features(draws), special.softmax(log_q) @ features(x))


def test_ising_mixes_on_a_large_lattice():
    # Onsager's nearest-neighbour correlation, which a 32 × 32 torus matches at this coupling.
    t = 2 * 0.35
    modulus = 2 * np.sinh(t) / np.cosh(t) ** 2
    exact = (
        (1 + 2 / np.pi * (2 * np.tanh(t) ** 2 - 1) * special.ellipk(modulus**2)) / np.tanh(t) / 2
    )
    edges = lattice(32, 32, periodic=True)
    draws = compiled(lambda: Ising(0.35, 0.0, edges).sample(KEY, (100,)), jax.jit)
    assert_mean((draws[:, edges[:, 0]] * draws[:, edges[:, 1]]).mean(1), exact)


def test_every_discrete_rule_agrees_with_the_generic_path():
    edges = lattice(4, 5)
    x = RNG.integers(0, 2, (3, 20))
    every = [rules.RatioMatching(), rules.DiscreteFisher() + rules.ProbabilityFlow(), rules.Count()]

    def log_density(bits):
        spins = 2 * bits - 1
        return 0.3 * spins[edges[:, 0]] @ spins[edges[:, 1]] - 0.2 * spins.sum()

    generic = Unnormalized(log_density, support=constraints.independent(constraints.boolean, 1))
    fast = Ising(0.3, -0.2, edges)
    for pair in compiled(lambda: [(rule(fast, 2 * x - 1), rule(generic, x)) for rule in every]):
        np.testing.assert_allclose(*pair)


def test_a_potts_models_table_of_patterns_agrees_with_its_nodes():
    edges, field = lattice(20, 20), np.array([0.0, 0.5, -0.4])
    x, rule = RNG.integers(0, 3, (2, 400)), rules.Pseudolikelihood() + rules.ProbabilityFlow()
    shared, by_edge = Potts(0.7, field, edges), Potts(np.full(len(edges), 0.7), field, edges)
    assert shared.patterns(x) is not None
    assert by_edge.patterns(x) is None
    scores = quick_jit(lambda x: [[rule(q, obs) for q in (shared, by_edge)] for obs in (x, x[0])])
    for pair in scores(x):
        np.testing.assert_allclose(*pair)


def test_a_field_for_each_replicate():
    fields, x = np.array([[5.0], [-5.0]]), np.array([1, -1, 1, 1])
    q, rule = Ising(0.3, fields, KITE, rounds=2), rules.Pseudolikelihood()
    together, apart, draws = compiled(
        lambda: (rule(q, x), [rule(Ising(0.3, h, KITE), x) for h in fields], q.sample(KEY, (3,)))
    )
    np.testing.assert_allclose(together, np.sum(apart, axis=1))
    np.testing.assert_array_equal(draws, np.broadcast_to([[1], [-1]], (3, 2, 4)))


def test_graph_formats():
    matrix = sparse.coo_array((np.ones(4), KITE.T), shape=(5, 5))
    numbered = nx.Graph(KITE[::-1].tolist())
    numbered.add_node(4)
    named = nx.relabel_nodes(nx.from_scipy_sparse_array(matrix), dict(enumerate("edcba")))
    for graph in (matrix, matrix + matrix.T, numbered, named):
        field = Ising(0.3, 0.0, graph).field(np.ones(5))
        assert sorted(np.sort(field.edges).tolist()) == sorted(np.sort(KITE).tolist())


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3), (1, 5)])
def test_lattice(shape, periodic):
    graph = nx.grid_2d_graph(*shape, periodic=periodic)
    exact = [sorted(np.ravel_multi_index(np.transpose(edge), shape)) for edge in graph.edges]
    assert sorted(np.sort(lattice(*shape, periodic)).tolist()) == sorted(exact)


def test_only_one_configuration_is_a_field():
    assert Ising(0.3, 0.0, KITE).field(np.ones((1, 4))) is None
    assert GaussianGraphical(0.0, np.eye(4)).field(np.ones(4)) is None
    assert ERGM(5).field(np.zeros((5, 5))).edges.shape == (0, 2)
    assert ERGM(5, triangles=0.1).field(np.zeros((5, 5))).edges is None
    assert ERGM(5).field(np.zeros((2, 5, 5))) is None


@pytest.mark.parametrize(
    ("coupling", "loc"), [(0.4, 0.7), (np.array([0.5, -0.8, 0.3, 1.0]), WEALTH[:4])]
)
def test_gaussian_families(coupling, loc):
    diagonal = np.array([2.0, 3.0, 2.5, 1.5])
    off = np.zeros((4, 4))
    off[*KITE.T] = coupling
    precision, x = np.diag(diagonal) - off - off.T, RNG.normal(size=(3, 4))
    both = GaussianField(coupling, diagonal, KITE, loc=loc), GaussianGraphical(loc, precision)
    residual = (x - loc) @ precision
    pseudolikelihood = -stats.norm(0, diagonal**-0.5).logpdf(residual / diagonal).sum(1)
    hyvarinen = (residual**2 / 2 - diagonal).sum(1)
    log_q = -((x - loc) * residual).sum(1) / 2

    def results(q):
        scores = rules.Pseudolikelihood()(q, x), rules.Hyvarinen()(q, x), q.log_density(x)
        return scores, Overdispersed(q, 4.0).sample(KEY, (2000,))

    for scores, draws in compiled(lambda: [results(q) for q in both]):
        np.testing.assert_allclose(scores, [pseudolikelihood, hyvarinen, log_q])
        z = draws - loc
        assert_mean(z[:, :, None] * z[:, None, :], 4 * np.linalg.inv(precision))


def test_large_gaussian_field():
    edges = lattice(50, 50, periodic=True)
    waves = np.cos(2 * np.pi * np.arange(50) / 50)
    spectrum = 1 / (1 + 0.24 * 2 * (waves[:, None] + waves))
    draws = compiled(lambda: GaussianField(-0.24, 1.0, edges).sample(KEY, (40,)))
    assert_mean((draws**2).mean(1), spectrum.mean())
    assert_mean((draws[:, edges[:, 0]] * draws[:, edges[:, 1]]).mean(1), (spectrum * waves).mean())


def test_conway_maxwell_poisson():
    rate = np.array([0.97, 0.9, 3.0, 30.0, 4.0, 1.0])
    dispersion = np.array([0.13, 0.0, 1.0, 3.0, 0.2, 0.5])
    k = np.arange(3000)[:, None]
    log_q = k * np.log(rate) - dispersion * special.gammaln(k + 1)
    q, x = ConwayMaxwellPoisson(rate, dispersion), np.array([0, 4, 1, 2, 900, 0])
    generic = Unnormalized(
        lambda x, rate, nu: x * jnp.log(rate) - nu * jax.lax.lgamma(x + 1.0),
        support=constraints.nonnegative_integer,
        given=(rate, dispersion),
    )
    fast, slow, draws = compiled(
        lambda: (rules.Count()(q, x), rules.Count()(generic, x), q.sample(KEY, (10_000,)))
    )
    np.testing.assert_allclose(fast, slow)
    p = special.softmax(log_q, axis=0)
    for feature in (lambda x: x, lambda x: x**2, lambda x: x <= (p * k).sum(0)):
        assert_mean(feature(draws), (p * feature(k)).sum(0))


def test_fisher_bingham_simulator():
    # In the second member the two terms pull hard in different directions.
    linear = np.array([[1.0, -2.0, 0.5], [60.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
    quadratic = np.stack([np.triu(np.ones((3, 3))), np.diag([0, 80.0, 0]), np.diag([0, 2.0, -3])])
    draws = compiled(lambda: FisherBingham(linear, quadratic).sample(KEY, (4000,)))
    height, area = np.polynomial.legendre.leggauss(120)
    height, angle = np.meshgrid(height, np.linspace(0, 2 * np.pi, 240, endpoint=False))
    radius = np.sqrt(1 - height**2)
    x = np.stack([radius * np.cos(angle), radius * np.sin(angle), height], -1).reshape(-1, 3)
    log_q = x @ linear.T + np.einsum("ni,bij,nj->nb", x, quadratic, x)
    p = special.softmax(log_q + np.log(np.tile(area, 240))[:, None], axis=0)
    assert_mean(np.concatenate([draws, draws**2], -1), p.T @ np.hstack([x, x**2]))


def test_overdispersion_estimate_is_equation_16():
    y = 3 * RNG.standard_t(5, 50)
    slope, curvature = -6 * y / (5 + y**2), -6 * (5 - y**2) / (5 + y**2) ** 2
    estimate = -(slope**2).sum() / curvature.sum()

    def total(phi):
        return rules.Hyvarinen()(Overdispersed(dist.StudentT(5.0), phi), y).sum()

    slopes = quick_jit(jax.vmap(jax.grad(total)))(estimate * np.array([0.99, 1, 1.01]))
    assert slopes[0] < 0 < slopes[2]
    assert slopes[1] == pytest.approx(0, abs=1e-12)


def test_overdispersed_numbers_are_simulated():
    # A gamma's power is a gamma, and a geometric's a geometric.
    phi = np.array([0.5, 3.0])
    reals, counts = compiled(
        lambda: [
            Overdispersed(base, phi).sample(KEY, (4000,))
            for base in (dist.Gamma(4.0, 2.0), dist.Geometric(0.5))
        ]
    )
    uniform = stats.gamma(3 / phi + 1, scale=phi / 2).cdf(reals)
    assert_mean(uniform[..., None] < [0.05, 0.5, 0.95], np.array([0.05, 0.5, 0.95]))
    assert_mean(counts, 1 / (2 ** (1 / phi) - 1))


def test_single_precision():
    x = np.array([1, -1, 1, 1])

    def results(a):
        pairs = [
            (rules.Pseudolikelihood(), Ising(a, 0.1, KITE), x),
            (rules.Count(), ConwayMaxwellPoisson(2.0, a), x + 1),
            (rules.Hyvarinen(), GaussianField(a, 2.0, KITE), x),
            (rules.CRPS(), dist.StudentT(10 * a), x),
        ]
        return jnp.stack([rule(q, obs) for rule, q, obs in pairs])

    double = quick_jit(jax.jacrev(results))(0.3)
    with jax.enable_x64(False):
        single = quick_jit(jax.jacrev(results))(0.3)
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, double, rtol=1e-3, atol=1e-6)
