import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA

SQUARED = gb.losses.Squared()


def both_factors(y):
    """Half a squared loss and a Hyvärinen score each act as a unit normal likelihood."""
    theta = numpyro.sample("theta", dist.Normal(0, 1))
    with numpyro.plate("rows", 3):
        gb.loss_factor("loss", SQUARED, theta, obs=y, weight=0.5)
        gb.score_factor("score", gb.rules.Hyvarinen(), dist.Normal(theta, 1), obs=y)


def test_factors_work_under_plain_mcmc():
    mcmc = MCMC(NUTS(both_factors), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), TOY_DATA)
    assert_moments(np.array(mcmc.get_samples(True)["theta"]), 12 / 7, 7**-0.5)


def test_factors_work_under_plain_svi():
    svi = SVI(both_factors, AutoDelta(both_factors), numpyro.optim.Adam(0.05), Trace_ELBO())
    found = svi.run(jax.random.key(0), 500, TOY_DATA, progress_bar=False)
    assert found.params["theta_auto_loc"] == pytest.approx(12 / 7, abs=1e-3)


def test_without_obs_a_factor_adds_nothing_and_records_its_prediction():
    density, _ = log_density(both_factors, (None,), {}, {"theta": 0.0})
    assert density == pytest.approx(-0.5 * np.log(2 * np.pi))
    draws = Predictive(both_factors, {"theta": jnp.full(2000, 5.0)})(jax.random.key(0), None)
    assert np.all(draws["loss"] == 5)
    assert draws["score"].shape == (2000, 3)
    assert_moments(np.array(draws["score"])[None], 5, 1)


def masked_plainly(theta, y):
    with handlers.mask(mask=np.isfinite(y)):
        gb.loss_factor("y", SQUARED, theta, obs=y, weight=0.5)


def masked_by_traced_values(theta, y):
    with handlers.mask(mask=jnp.isfinite(y)):
        gb.loss_factor("y", lambda act, obs: (obs - act) ** 2, theta, obs=jnp.array(y), weight=0.5)


def masked_round_a_scan(theta, y):
    with handlers.mask(mask=np.isfinite(y)):
        scan(lambda c, obs: (c, gb.loss_factor("y", SQUARED, theta, obs=obs, weight=0.5)), 0, y)


def masked_inside_a_scan(theta, y):
    def step(carry, obs):
        with handlers.mask(mask=jnp.isfinite(obs)):
            return carry, gb.loss_factor("y", SQUARED, theta, obs=obs, weight=0.5)

    scan(step, 0, y)


@pytest.mark.parametrize(
    "model", [masked_plainly, masked_by_traced_values, masked_round_a_scan, masked_inside_a_scan]
)
def test_nan_under_a_mask_leaves_the_gradient_clean(model):
    def density(theta):
        return log_density(model, (theta, np.array([1, np.nan, 3])), {}, {})[0]

    assert jax.jit(jax.value_and_grad(density))(0.0) == (-5, 4)


def summed_in_a_plate(theta):
    with numpyro.plate("rows", 3):
        gb.loss_factor("y", lambda act, obs: jnp.sum((obs - act) ** 2), theta, obs=TOY_DATA)


def summed_under_a_mask(theta):
    with handlers.mask(mask=TOY_DATA > 1):
        gb.loss_factor("y", lambda act, obs: jnp.sum((obs - act) ** 2), theta, obs=TOY_DATA)


COLUMN, ROW = TOY_DATA[:, None], np.ones(3)
BOTH_SHAPES = r"'y'.*\(3, 1\).*\(3,\)"


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (summed_in_a_plate, r"'y'.*\(\).*\(3,\)"),
        (summed_under_a_mask, r"'y'.*\(\).*\(3,\)"),
        (lambda t: gb.loss_factor("y", SQUARED, t * ROW, obs=COLUMN), BOTH_SHAPES),
        (
            lambda t: gb.loss_factor("y", lambda a, o: (a - o).sum(1), t * ROW, obs=COLUMN),
            BOTH_SHAPES,
        ),
        (lambda t: gb.loss_factor("y", SQUARED, t * COLUMN, obs=ROW), r"'y'.*\(3,\).*\(3, 1\)"),
        (
            lambda t: gb.score_factor("y", gb.rules.Log(), dist.Normal(t * ROW), obs=COLUMN),
            BOTH_SHAPES,
        ),
        (lambda t: numpyro.sample("y", dist.Normal(t * ROW), obs=COLUMN), BOTH_SHAPES),
        (lambda t: gb.loss_factor("y", SQUARED, t, obs=ROW, weight=COLUMN), r"'y'.*weight"),
        (lambda t: gb.loss_factor("y", SQUARED, t, obs=ROW, weight=[1, -1, 1]), r"'y'.*row 1"),
        (
            lambda t: gb.loss_factor("y", SQUARED, t, obs=[1, np.nan, np.inf]),
            r"'y'.*NaN.*rows 1, 2",
        ),
        (lambda t: numpyro.sample("y", dist.Normal(t), obs=[1, None, 3]), r"'y'.*NaN.*row 1"),
        (
            lambda t: numpyro.sample("y", dist.Poisson(jnp.exp(t)), obs=[1, -1]),
            r"'y'.*support.*row 1",
        ),
        (lambda t: gb.loss_factor("y", gb.losses.Hinge(), t, obs=[1, 2]), r"'y'.*support.*0/1"),
        (lambda t: gb.loss_factor("y", SQUARED, t, obs=["a", "b"]), r"'y'.*not numbers"),
        (lambda t: gb.loss_factor("y", SQUARED, t, obs=[]), r"'y' has no rows"),
        (lambda t: gb.loss_factor("y", SQUARED, t, obs=None), "no data"),
        (lambda t: gb.loss_factor("y", SQUARED, 0.0, obs=ROW, weight=t**2), "ExtendedLikelihood"),
    ],
)
def test_bad_shapes_and_values_name_the_site(site, message, verb):
    with pytest.raises(ValueError, match=message):
        verb(lambda: site(numpyro.sample("theta", dist.Normal())))


def scaled_inside_a_scan(theta):
    def step(carry, obs):
        with handlers.scale(scale=obs):
            return carry, gb.loss_factor("y", SQUARED, theta, obs=obs)

    scan(step, 0, TOY_DATA)


UNNORMALIZED = gb.Unnormalized(lambda x: -(x**2), support=dist.constraints.real)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda t: gb.loss_factor("y", gb.losses.Squared, t, obs=ROW), r"Squared\(\.\.\.\)"),
        (lambda t: gb.loss_factor("y", gb.rules.Log(), t, obs=ROW), "score_factor"),
        (lambda t: gb.score_factor("y", SQUARED, dist.Normal(t), obs=ROW), "loss_factor"),
        (lambda t: gb.score_factor("y", gb.rules.Log(), t, obs=ROW), "distribution"),
        (lambda t: gb.loss_factor("y", SQUARED, np.exp(t), obs=ROW), "jax.numpy"),
        (lambda t: numpyro.sample("y", UNNORMALIZED, obs=ROW), "Unnormalized"),
        (lambda t: gb.loss_factor("y", SQUARED, (t * ROW)[ROW], obs=ROW), "np.unique"),
        (lambda t: gb.loss_factor("y", SQUARED, (t * ROW)[list("abc")], obs=ROW), "np.unique"),
        (lambda t: gb.loss_factor("y", SQUARED, t * ROW.astype(str), obs=ROW), "Encode"),
        (lambda t: gb.loss_factor("y", SQUARED, t * ROW.cat.codes, obs=ROW), "pandas's methods"),
        (scaled_inside_a_scan, "round the scan"),
    ],
)
def test_the_wrong_kind_of_argument_names_the_right_one(site, message, verb):
    with pytest.raises(TypeError, match=message):
        verb(lambda: site(numpyro.sample("theta", dist.Normal())))


def test_unit_vectors_made_in_single_precision_lie_on_the_sphere():
    x = np.float32([[0.6, 0.8]])

    def model():
        q = dist.ProjectedNormal(jnp.zeros(2), validate_args=False)
        gb.score_factor("x", gb.rules.Log(), q, obs=x)

    assert log_density(model, (), {}, {})[0] == pytest.approx(-np.log(2 * np.pi))


def test_losses_share_a_label_only_if_they_close_over_the_same_things():
    def label(loss):
        def model():
            gb.loss_factor("y", lambda act, obs: loss(act, obs), 0.0, obs=TOY_DATA)

        return handlers.trace(model).get_trace()["y"]["fn"].label

    low, again, high = (label(gb.losses.Pinball(level)) for level in (0.1, 0.1, 0.9))
    assert low == again != high
