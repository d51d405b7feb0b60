from functools import partial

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
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import genbayes as gb
from genbayes._model.weighting.objective import Weighting
from tests.assertions import assert_moments
from tests.models import TOY_DATA, target_of, toy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]
rates = st.floats(0.01, 10)


def test_the_prior_is_not_tempered_under_plain_mcmc():
    mcmc = MCMC(NUTS(gb.tempered(toy, 0.5)), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), TOY_DATA)
    assert_moments(np.array(mcmc.get_samples(True)["theta"]), 1.2, 0.63246)


def plain(rate):
    numpyro.sample("y", dist.Exponential(rate), obs=TOY_DATA)


def in_a_scan(rate):
    scan(lambda c, y: (c, numpyro.sample("y", dist.Exponential(rate), obs=y)), 0, TOY_DATA)


def as_a_score(rate):
    gb.score_factor("y", gb.rules.Log(), dist.Exponential(rate), obs=TOY_DATA)


@pytest.mark.parametrize(
    ("site", "row_weights"),
    [
        (plain, [1, 1, 1]),
        (in_a_scan, [1, 1, 1]),
        (handlers.scope(plain, "old"), [1, 1, 1]),
        (handlers.scope(in_a_scan, "old"), [1, 1, 1]),
        (handlers.scale(plain, 0.2), [0.2, 0.2, 0.2]),
        (handlers.mask(handlers.scale(plain, TOY_DATA), TOY_DATA > 1), [0, 2, 3]),
        (handlers.scale(handlers.mask(as_a_score, TOY_DATA > 1), 3.0), [0, 3, 3]),
    ],
)
def test_only_the_data_are_tempered(site, row_weights):
    def model():
        site(numpyro.sample("rate", dist.Exponential(1.0)))

    z, eta = 0.7, 0.5
    rate = np.exp(z)
    exact = rate - z - eta * (row_weights @ stats.expon.logpdf(TOY_DATA, scale=1 / rate))
    by_handler = jax.jit(partial(potential_energy, gb.tempered(model, eta), (), {}))({"rate": z})
    by_target, _ = target_of(model).objective(Weighting(np.full(3, eta)))(np.array([z]))
    assert by_handler == pytest.approx(exact)
    assert by_target == pytest.approx(exact)


@given(rates, rates)
def test_tempering_twice_multiplies_the_rates(first, second):
    def density(model):
        return log_density(model, (TOY_DATA,), {}, {"theta": 0.3})[0]

    twice = gb.tempered(gb.tempered(toy, first), second)
    assert density(twice) == pytest.approx(density(gb.tempered(toy, first * second)))


def with_a_bare_factor():
    theta = numpyro.sample("theta", dist.Normal())
    numpyro.sample("y", dist.Normal(theta), obs=TOY_DATA)
    numpyro.factor("extra", -(theta**2))


def with_a_moving_observation():
    theta = numpyro.sample("theta", dist.Normal())
    numpyro.sample("y", dist.Normal(theta), obs=TOY_DATA)
    numpyro.sample("extra", dist.Normal(0, 0.5**0.5), obs=theta)


@pytest.mark.parametrize("model", [with_a_bare_factor, with_a_moving_observation])
def test_an_ambiguous_site_is_an_error_until_data_sites_settles_it(model):
    def by_handler(data_sites):
        energy = partial(potential_energy, gb.tempered(model, 0.5, data_sites), (), {})
        return jax.jit(jax.grad(energy))({"theta": 1.0})["theta"]

    def by_target(data_sites):
        target = target_of(model, data_sites=data_sites)
        return target.objective(Weighting(np.full(target.num_rows, 0.5)))(np.ones(1))[1][0]

    for slope in (by_handler, by_target):
        with pytest.raises(ValueError, match=r"'extra'.*data_sites"):
            slope(None)
        with pytest.raises(ValueError, match=r"\['why'\].*\['y', 'extra'\]"):
            slope(["why"])
        assert slope(["y"]) == pytest.approx(1 - 1.5 + 2)
        assert slope(["y", "extra"]) == pytest.approx(1 - 1.5 + 1)


@pytest.mark.parametrize("model", [with_a_bare_factor, with_a_moving_observation])
def test_every_verb_refuses_an_ambiguous_site(model, verb):
    with pytest.raises(ValueError, match=r"'extra'.*data_sites"):
        verb(model)


def mixture():
    mean = numpyro.sample("mean", dist.Normal().expand([2]))
    with numpyro.plate("rows", 3):
        label = numpyro.sample("label", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(mean[label]), obs=TOY_DATA)


def test_a_discrete_latent_is_refused(verb):
    with pytest.raises(ValueError, match=r"'label'.*MixtureSameFamily"):
        verb(mixture)
    with pytest.raises(ValueError, match=r"'label'.*MixtureSameFamily"):
        handlers.seed(gb.tempered(mixture, 0.5), 0)()


def test_a_subsampled_plate_is_refused(verb):
    def model():
        theta = numpyro.sample("theta", dist.Normal())
        with numpyro.plate("rows", 3, subsample_size=2) as batch:
            numpyro.sample("y", dist.Normal(theta), obs=jnp.asarray(TOY_DATA)[batch])

    with pytest.raises(ValueError, match="'rows' is subsampled"):
        verb(model)


@pytest.mark.parametrize("data_sites", [None, ["new"]])
def test_a_learned_scale_points_to_the_extended_likelihood(verb, data_sites):
    def model():
        numpyro.sample("new", dist.Normal(numpyro.sample("theta", dist.Normal())), obs=TOY_DATA)
        with handlers.scale(scale=numpyro.sample("power", dist.Beta(1, 1))):
            numpyro.sample("y", dist.Normal(), obs=TOY_DATA)

    with pytest.raises(ValueError, match=r"'y'.*ExtendedLikelihood"):
        verb(model, data_sites=data_sites)


@pytest.mark.parametrize("eta", [0, -1, np.nan, np.inf, True, [0.5], "half"])
def test_eta_must_be_a_positive_number(eta):
    with pytest.raises(ValueError, match="positive"):
        gb.tempered(toy, eta)
