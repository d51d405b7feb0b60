import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import genbayes as gb
from tests.models import TOY_DATA, fit

pytestmark = pytest.mark.slow

GAP = np.array([1.0, np.nan, 3.0])
SQUARED = gb.losses.Squared()


def zero_one(theta):
    gb.loss_factor("y", lambda act, obs: 1.0 * (act * obs < 0), theta, obs=[1, 1, -1])


def zero_one_beside_a_smooth_site(theta):
    gb.loss_factor("smooth", SQUARED, theta, obs=TOY_DATA)
    zero_one(theta)


def gap_in_a_loss(theta):
    gb.loss_factor("y", SQUARED, theta * GAP, obs=TOY_DATA)


def gap_in_a_likelihood(theta):
    numpyro.sample("y", dist.Normal(theta * GAP), obs=TOY_DATA)


def gap_in_a_scan(theta):
    scan(lambda c, y: (c, numpyro.sample("y", dist.Normal(theta), obs=y)), 0, GAP)


def gap_in_a_prior(theta):
    numpyro.sample("other", dist.Normal(theta * GAP))
    gb.loss_factor("y", SQUARED, theta, obs=TOY_DATA)


def frozen_parameter(theta):
    gb.loss_factor("y", SQUARED, theta * numpyro.param("slope", 1.0), obs=TOY_DATA)


def frozen_parameter_in_a_scan(theta):
    path = scan(lambda c, _: (c * numpyro.param("slope", 1.0), c), theta, None, 3)[1]
    gb.loss_factor("y", SQUARED, path, obs=TOY_DATA)


def factor_named_like_a_jacobian(theta):
    numpyro.factor("cov_log_det", -(theta**2))


def edge_past_the_nodes(theta):
    q = gb.families.Ising(theta, np.zeros(3), [(0, 1), (2, 3)])
    gb.score_factor("y", gb.rules.Pseudolikelihood(), q, obs=[1, -1, 1])


def bits_for_spins(theta):
    q = gb.families.Ising(theta, 0.0, [(0, 1), (1, 2)])
    gb.score_factor("y", gb.rules.Pseudolikelihood(), q, obs=np.uint8([1, 0, 1]))


def root_of_zero(theta):
    gb.loss_factor("y", SQUARED, jnp.sqrt(theta**2 * np.zeros(3)), obs=TOY_DATA)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (zero_one, "'y' has no gradient"),
        (zero_one_beside_a_smooth_site, "'y' has no gradient"),
        (gap_in_a_loss, r"'y' gives NaN.*row 1.*covariates"),
        (handlers.mask(gap_in_a_loss, np.isfinite(GAP)), r"'y' gives NaN in row 1.*masked"),
        (handlers.mask(gap_in_a_likelihood, np.isfinite(GAP)), r"'y' gives NaN in row 1.*masked"),
        (handlers.mask(gap_in_a_likelihood, False), "Every row is masked"),
        (gap_in_a_scan, r"'y' observes NaN.*row 1"),
        (gap_in_a_prior, "prior at site 'other'"),
        (frozen_parameter, r"'slope' is a numpyro.param"),
        (frozen_parameter_in_a_scan, r"'slope' is a numpyro.param"),
        (factor_named_like_a_jacobian, r"'cov_log_det' is a bare"),
        (edge_past_the_nodes, "node"),
        (bits_for_spins, r"'y'.*support"),
        (root_of_zero, r"gradient with respect to \['theta'\]"),
    ],
)
def test_a_model_that_cannot_be_sampled_is_refused_with_the_cause(site, message, verb):
    with pytest.raises(ValueError, match=message):
        verb(lambda: site(numpyro.sample("theta", dist.Normal())))


def test_a_model_with_no_parameters_is_refused():
    with pytest.raises(ValueError, match="no parameters"):
        fit(lambda: numpyro.sample("y", dist.Normal(), obs=TOY_DATA), eta=1)
