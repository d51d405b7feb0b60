"""A rule that reads derivatives gets a notice at a cut or a kink, and nowhere else."""

import re
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

import genbayes as gb
from genbayes import families, rules
from genbayes._checks.smoothness import check
from tests.models import fit, toy

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
ROWS = 500
X, NOISE = RNG.normal(size=(2, 5 * ROWS))
LAPLACE = RNG.laplace(0, 2, ROWS)
ANGLES = np.random.default_rng(1).vonmises(0, 1, ROWS)
HYVARINEN = rules.Hyvarinen()
quick = partial(fit, eta=1, num_chains=1, num_warmup=100, num_samples=100, max_tree_depth=6)


def normal(r):
    return -(r**2) / 2


def laplace(r):
    return -abs(r)


def line(x, y, shape=normal, support=constraints.real, rule=HYVARINEN):
    a, b = numpyro.sample("ab", dist.Normal(0, 10).expand([2]))
    scale = numpyro.sample("scale", dist.LogNormal())
    given = (a + b * x,)
    q = gb.Unnormalized(lambda y, mean: shape((y - mean) / scale), support=support, given=given)
    gb.score_factor("y", rule, q, obs=y)


def cut(lower=-np.inf, upper=np.inf, slope=0):
    y = slope * X + NOISE
    kept = np.flatnonzero((lower < y) & (y < upper))[:ROWS]
    return X[kept], y[kept]


def notices(result):
    return [notice for notice in result.notices if "reads derivatives" in notice]


def advised_support(notice):
    code = re.search(r"give q the support (.*), by support=", notice)[1]
    return eval(code, {"constraints": constraints, "np": np})


@pytest.mark.parametrize(
    ("lower", "upper", "slope"),
    [(0, np.inf, 0), (-np.inf, 0.5, 0), (0, np.inf, 1), (-1, 1.5, 1)],
)
def test_a_cut_is_noticed_and_the_advised_support_mends_the_estimates(lower, upper, slope):
    data = cut(lower, upper, slope)
    (notice,) = notices(quick(line, *data))
    support = advised_support(notice)
    assert (support.lower_bound, support.upper_bound) == pytest.approx((lower, upper), abs=0.02)
    found = gb.estimate(line, *data, normal, support)
    assert np.all(abs(found.params["ab"] - [0, slope]) < 3 * found.std_errors["ab"])
    assert not notices(quick(line, *data, normal, support))


def test_a_cut_inside_a_declared_limit_is_noticed():
    (notice,) = notices(quick(line, *cut(0.5), normal, constraints.positive))
    assert "interval(0.5, np.inf)" in notice


@pytest.mark.parametrize(
    "rule",
    [rules.LogCosh(), rules.FromLocalEntropy(lambda x, q, dq: -(dq**2) / (2 * q))],
    ids=["LogCosh", "FromLocalEntropy"],
)
def test_every_rule_that_reads_derivatives_is_checked(rule):
    assert notices(quick(scored, cut(0)[1], lambda loc, _: dist.Normal(loc), rule))


def test_a_weight_that_vanishes_at_the_cut_needs_no_notice():
    rule = rules.Hyvarinen(lambda x: x**2)
    assert not notices(quick(line, *cut(0), normal, constraints.real, rule))


def scored(y, quote, rule=HYVARINEN):
    loc = numpyro.sample("loc", dist.Normal(0, 10).expand(np.shape(y)[1:]))
    gb.score_factor("y", rule, quote(loc, numpyro.sample("scale", dist.LogNormal())), obs=y)


def test_a_density_that_ends_by_itself_is_noticed():
    def quote(loc, scale):
        def log_density(y):
            return jnp.where(y > 0, normal((y - loc) / scale), -jnp.inf)

        return gb.Unnormalized(log_density, support=constraints.real)

    assert "interval(0.0, np.inf)" in notices(quick(scored, cut(0)[1], quote))[0]


def test_truncating_a_numpyro_distribution_works():
    y = cut(0)[1]
    assert notices(quick(scored, y, dist.Normal, HYVARINEN + rules.Log()))
    assert not notices(quick(scored, y, partial(dist.TruncatedNormal, low=0.0)))


def vector(support):
    def quote(loc, scale):
        return gb.Unnormalized(lambda y: normal((y - loc) / scale).sum(), support=support)

    return quote


def graphical(loc, scale):
    return families.GaussianGraphical(loc, np.eye(2) / scale**2)


PAIRS = np.column_stack(cut(0))


@pytest.mark.parametrize(
    ("quote", "rule"),
    [(dist.Normal, HYVARINEN), (graphical, rules.Conditional(HYVARINEN))],
    ids=["a table of numbers", "a Gaussian family"],
)
def test_a_cut_in_one_column_is_named(quote, rule):
    assert "at about 0 in column 1, inside" in notices(quick(scored, PAIRS, quote, rule))[0]


def test_the_advised_support_of_a_vector_works():
    (notice,) = notices(quick(scored, PAIRS, vector(constraints.real_vector)))
    mended = quick(scored, PAIRS, vector(advised_support(notice)))
    assert not notices(mended)
    assert abs(mended.get_samples()["loc"].mean(0)).max() < 0.4


@pytest.mark.parametrize(
    "noise",
    [NOISE[:ROWS], RNG.logistic(size=ROWS), RNG.standard_t(3, ROWS), np.round(NOISE[:ROWS])],
    ids=["normal", "logistic", "t", "rounded"],
)
def test_a_normal_on_data_that_fade_is_left_in_peace(noise):
    assert not notices(quick(line, X[:ROWS], noise))


@pytest.mark.parametrize(
    "shape",
    [
        lambda r: -2 * jnp.log1p(r**2 / 3),
        lambda r: -jnp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5),
        lambda r: normal(jnp.clip(r, -30, 30)),
    ],
    ids=["heavier tails than the data", "a jump in curvature", "a kink where q is negligible"],
)
def test_a_density_that_is_smooth_enough_is_left_in_peace(shape):
    assert not notices(quick(line, *cut(slope=10), shape))


@pytest.mark.parametrize("centre", [1e3, 1e5, 1e7])
def test_rounding_is_not_taken_for_a_kink(centre):
    def model(y, centre):
        natural = jnp.stack([centre + numpyro.sample("loc", dist.Normal()), -0.5])
        q = gb.ExponentialFamily(lambda y: (y, y**2), natural, support=constraints.real)
        gb.score_factor("y", HYVARINEN, q, obs=y)

    assert not notices(quick(model, centre + NOISE[:ROWS], np.array(centre)))


def test_counts_and_masks_say_which_rows_there_are():
    values, counts = np.unique(np.round(NOISE, 1), return_counts=True)
    assert not notices(quick(scored, values, dist.Normal, counts=counts))

    def masked(y, mask):
        q = dist.Normal(numpyro.sample("loc", dist.Normal()))
        with handlers.mask(mask=mask):
            gb.score_factor("y", HYVARINEN, q, obs=np.where(mask, y, np.nan))

    assert notices(quick(masked, NOISE, NOISE > 0))
    assert not notices(quick(masked, NOISE, X > 0))


def test_a_kink_is_noticed_and_both_cures_work():
    def rounded(loc, scale):
        c = LAPLACE.std() / 5
        return gb.Unnormalized(
            lambda y: -jnp.sqrt((y - loc) ** 2 + c**2) / scale, support=constraints.real
        )

    (notice,) = notices(quick(line, X[:ROWS], 50 + LAPLACE, laplace))
    assert "kink" in notice
    for cure in ((rounded,), (dist.Laplace, rules.Log())):
        mended = quick(scored, 50 + LAPLACE, *cure)
        assert not notices(mended)
        assert mended.get_samples()["scale"].mean() == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize(
    "shape",
    [lambda r: normal(r) - r**4 / 20 - 0.02 * abs(r), lambda r: normal(r) - 0.5 * (r > 1)],
    ids=["a slight kink", "a jump"],
)
def test_a_lesser_flaw_is_noticed(shape):
    assert "kink or a jump" in notices(quick(line, *cut(slope=1), shape))[0]


def test_a_kink_in_one_coordinate_is_named():
    def quote(loc, scale):
        def log_density(y):
            return normal((y - loc) / scale).sum() - abs(y[1] - 1) / scale

        return gb.Unnormalized(log_density, support=constraints.real_vector)

    assert "at 1 in column 1." in notices(quick(scored, np.column_stack(cut()), quote))[0]


def test_other_supports_fields_and_scans_get_no_false_notice():
    def model(y):
        scale = numpyro.sample("scale", dist.LogNormal())
        grid = families.GaussianField(0.0, scale, families.lattice(20, 25))
        gb.score_factor("field", HYVARINEN, grid, obs=y)
        gb.score_factor("gamma", HYVARINEN, dist.Gamma(0.5, scale), obs=y**2 / 2)
        gb.score_factor("angle", HYVARINEN, dist.VonMises(0, scale), obs=ANGLES)

    def serial(y):
        q = dist.Normal(numpyro.sample("loc", dist.Normal()))
        scan(lambda _, one: (0, gb.score_factor("y", HYVARINEN, q, obs=one)), 0, y)

    found = quick(model, NOISE[:ROWS])
    assert list(found._findings.check("smoothness")["site"]) == ["field", "gamma", "angle"]
    assert not notices(found)
    assert not notices(quick(serial, NOISE[:50]))


def test_a_model_without_such_a_rule_is_not_run_again(monkeypatch):
    monkeypatch.delattr(check, "is_unchanged")
    for args in ((toy, NOISE), (scored, cut(0)[1], dist.Normal, rules.Log())):
        assert not quick(*args)._findings.check("smoothness")


def test_a_changed_global_is_not_read_in_silence():
    y = cut(0)[1]

    def model():
        scored(y, dist.Normal)

    result = quick(model)
    y = NOISE[:ROWS]
    assert any("could not be checked" in text and "Fit it again" in text for text in result.notices)
    assert not any("could not be checked" in text for text in quick(model).notices)


def test_the_check_is_saved_with_the_fit(tmp_path):
    result = quick(line, *cut(0))
    result.save(tmp_path / "fit.nc")
    loaded = gb.load(tmp_path / "fit.nc")
    assert notices(loaded) == notices(result) != []
    assert loaded._findings.check("smoothness").equals(result._findings.check("smoothness"))
