import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

import genbayes as gb
from genbayes._model.inversion import unconstrainer
from genbayes._model.weighting.objective import Weighting
from tests.models import TOY_DATA, line_data, regression, target_of, terms_at, toy

pytestmark = pytest.mark.usefixtures("float64")


def everything(y):
    bound = numpyro.sample("bound", dist.LogNormal())
    inner = numpyro.sample("inner", dist.Uniform(0, bound))
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    factor = numpyro.sample("factor", dist.LKJCholesky(2))
    with handlers.reparam(config={"effect": LocScaleReparam(0)}), numpyro.plate("rows", 3):
        effect = numpyro.sample("effect", dist.Normal(inner, bound))
        numpyro.sample("y", dist.Normal(effect + shares * factor[1, 0]), obs=y)

    def step(level, obs):
        level = numpyro.sample("level", dist.Gamma(2, 1 / level))
        numpyro.sample("series", dist.Poisson(level), obs=obs)
        return level, None

    scan(step, bound, y)


def test_the_energy_is_numpyros_for_every_kind_of_site():
    target = target_of(everything, TOY_DATA)
    z = np.random.default_rng(0).normal(size=target.size)
    sites = {site.name: z[site.span].reshape(site.shape) for site in target.latents}
    reference = jax.jit(
        jax.value_and_grad(lambda p: potential_energy(everything, (TOY_DATA,), {}, p))
    )
    energy, slopes = reference(sites)
    value, gradient = target.objective(Weighting(np.ones(target.num_rows)))(z)
    assert value == pytest.approx(energy)
    np.testing.assert_allclose(gradient, np.concatenate([slopes[name].ravel() for name in sites]))
    values = target.constrain(z[None], deterministic=False)
    np.testing.assert_allclose(unconstrainer(target)(values)[0], z)


@pytest.mark.parametrize("reverse", [False, True])
def test_latents_in_scoped_scans_stay_apart(reverse):
    def walk():
        def step(level, obs):
            level = numpyro.sample("level", dist.Normal(level))
            return level, numpyro.sample("y", dist.Normal(level), obs=obs)

        scan(step, 0.0, TOY_DATA, reverse=reverse)

    def model():
        handlers.scope(walk, "a")()
        handlers.scope(walk, "b")()

    z = np.arange(6.0)
    values = target_of(model).constrain(z[None])
    np.testing.assert_array_equal([values["a/level"][0], values["b/level"][0]], z.reshape(2, 3))
    exact = -stats.norm.logpdf(TOY_DATA[:: -1 if reverse else 1], z.reshape(2, 3)).sum(0)
    np.testing.assert_allclose(terms_at(model, z), exact)


def test_rows_follow_plates_and_lengths():
    def site(name, obs):
        gb.loss_factor(name, gb.losses.Absolute(), 0.0, obs=obs)

    def model():
        numpyro.sample("theta", dist.Normal())
        with numpyro.plate("outer", 2):
            site("a", [1, 2])
            with numpyro.plate("inner", 3):
                site("b", [[10, 20]] * 3)
        site("c", [100, 200])
        site("d", [[1, 1], [2, 2]])
        site("e", 7)
        site("f", 8)

    np.testing.assert_array_equal(terms_at(model, 0), [133, 266, 7, 8])


def test_a_site_that_could_share_the_rows_of_two_plates_is_refused():
    def model():
        theta = numpyro.sample("theta", dist.Normal())
        for name in "ab":
            with numpyro.plate(f"rows of {name}", 3):
                numpyro.sample(name, dist.Normal(theta), obs=TOY_DATA)
        numpyro.sample("c", dist.Normal(theta), obs=TOY_DATA)

    with pytest.raises(ValueError, match=r"'c'.*any of the plates"):
        target_of(model)


def test_a_model_is_a_likelihood_only_if_all_its_sites_are():
    def mixed(y):
        toy(y)
        gb.loss_factor("more", gb.losses.Squared(), 0.0, obs=y)

    assert target_of(toy, TOY_DATA).is_likelihood
    assert not target_of(mixed, TOY_DATA).is_likelihood


def test_a_million_float32_rows_are_summed_in_float64():
    y = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    energy, _ = target_of(toy, jnp.asarray(y)).objective(Weighting(np.ones(len(y))))(np.zeros(1))
    assert energy == pytest.approx(
        -stats.norm.logpdf(np.append(y.astype(float), 0.0)).sum(), abs=1e-6
    )


X, Y = line_data(0, 20)


def energy_of(X, y, eta=1.0, weight=1.0):
    target = target_of(regression, X, y, gb.losses.Squared(), weight)
    return target.objective(Weighting(np.full(len(y), eta)))(np.array([0.3, -0.2]))[0]


@given(st.permutations(range(20)))
def test_row_order_changes_no_target(order):
    assert energy_of(X[order], Y[order]) == pytest.approx(energy_of(X, Y))


@given(st.floats(1e-6, 1e6))
def test_scaling_the_loss_and_eta_inversely_changes_nothing(factor):
    assert energy_of(X, Y, 1 / factor, factor) == pytest.approx(energy_of(X, Y))


def test_a_target_survives_pickling():
    copy = pickle.loads(pickle.dumps(target_of(toy, TOY_DATA)))
    np.testing.assert_allclose(next(copy.terms(np.zeros((1, 1))))[0], -stats.norm.logpdf(TOY_DATA))


def test_latents_in_nested_scans_are_refused():
    def inner(carry, obs):
        return carry, numpyro.sample("y", dist.Normal(numpyro.sample("e", dist.Normal())), obs=obs)

    with pytest.raises(ValueError, match=r"'e'.*nested"):
        target_of(lambda: scan(lambda c, row: scan(inner, c, row), 0, np.zeros((3, 4))))


def test_a_distribution_needs_only_a_log_prob():
    class Bare(dist.Distribution):
        def log_prob(self, value):
            return -abs(value)

    def model():
        numpyro.sample("theta", dist.Normal())
        numpyro.sample("y", Bare(), obs=TOY_DATA)

    np.testing.assert_array_equal(terms_at(model, 0), TOY_DATA)


def test_a_mask_inside_an_event_hides_its_nan():
    y = np.array([[1, np.nan], [2, 3]])

    def model():
        theta = numpyro.sample("theta", dist.Normal())
        numpyro.sample("y", dist.Normal(theta).mask(np.isfinite(y)).to_event(1), obs=y)

    np.testing.assert_allclose(terms_at(model, 0), -np.nansum(stats.norm.logpdf(y), 1))
