import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.nn import logsumexp

import genbayes as gb
from genbayes._sampling.numerics import numerics
from genbayes._verbs.preparation import Request, minimisation_of
from tests.models import fit

pytestmark = pytest.mark.slow

ROWS = 60
rng = np.random.default_rng(0)
Z, NOISE = rng.normal(size=(2, ROWS))
X = Z + rng.normal(size=ROWS)
Y = X + NOISE
EVENT, GROUP = rng.random(ROWS) < 0.7, np.arange(ROWS) // 3
AT_RISK = np.tri(ROWS, dtype=bool)
SQUARED = gb.losses.Squared()


def factor(losses):
    numpyro.factor("y", -losses)


def custom(losses):
    gb.loss_factor("y", lambda act, obs: act + 0 * obs, losses, obs=Y[: len(losses)])


def likelihood(mean, sd=1.0):
    numpyro.sample("y", dist.Normal(mean, sd), obs=Y)


def moments(b):
    return Z * (Y - b * X)


def cox(b):
    return EVENT * (lax.cumlogsumexp(b * X) - b * X)


def cox_by_scan(b):
    risk = b * X
    totals = lax.scan(lambda total, r: (jnp.logaddexp(total, r),) * 2, -30.0, risk)[1]
    custom(EVENT * (totals - risk))


def within_groups(b):
    risk = b * X
    custom(EVENT * (jnp.log(jax.ops.segment_sum(jnp.exp(risk), GROUP, ROWS // 3))[GROUP] - risk))


def reshaped_groups(b):
    custom(-jax.nn.log_softmax((b * X).reshape(-1, 3)).ravel() * EVENT)


def volatility(b):
    residual = Y - b * X
    variance = lax.scan(lambda v, r: (0.1 + 0.8 * v + 0.1 * r**2, v), 1.0, residual)[1]
    likelihood(Y - residual, jnp.sqrt(variance))


def kernel(b):
    x = X / jnp.exp(b)
    return jnp.exp(-((x[:, None] - x) ** 2)) + 0.01 * np.eye(ROWS)


def latents(size=ROWS):
    return numpyro.sample("u", dist.Normal().expand([size]))


def centred(values):
    return values - values.mean()


def model_of(site):
    return lambda x, y: site(numpyro.sample("b", dist.Normal(0, 10)))


def coupled_site(site, dependence=None):
    request = Request(model_of(site), (X, Y), data_sites="y", dependence=dependence)
    with numerics():
        return minimisation_of(request, np.random.default_rng(0)).coupled_site


@pytest.mark.parametrize(
    "site",
    [
        lambda b: factor(moments(b) * moments(b).mean()),
        lambda b: custom((g := jnp.outer(Y - b * X, np.ones(2)) * X[:, None]) @ g.mean(0)),
        lambda b: factor(cox(b)),
        lambda b: custom(cox(b)[EVENT]),
        lambda b: custom(EVENT * (jnp.log(AT_RISK @ jnp.exp(b * X)) - b * X)),
        lambda b: custom(EVENT * (logsumexp(jnp.where(AT_RISK, b * X, -jnp.inf), 1) - b * X)),
        lambda b: factor(abs((r := Y - b * X)[:, None] - r).mean(1)),
        lambda b: likelihood(b * X, (Y - b * X).std()),
        lambda b: gb.loss_factor("y", SQUARED, b * X + jnp.median(Y - b * X), obs=Y),
        lambda b: gb.score_factor("y", gb.rules.CRPS(), dist.Normal(Y - centred(Y - b * X)), obs=Y),
        lambda b: numpyro.sample("y", dist.Poisson(jnp.exp(-cox(b))), obs=EVENT),
        lambda b: gb.loss_factor("y", SQUARED, np.outer(Z, Z) @ (Y - b * X), obs=0 * Y),
        lambda b: factor(moments(b) * (Z @ Y - Z @ (b * X))),
        lambda b: factor(jnp.log(AT_RISK[EVENT] @ jnp.exp(b * X)) - b * X[EVENT]),
        lambda b: custom(EVENT * jnp.log((AT_RISK * jnp.exp(b * (X - X[:, None]))).sum(1))),
        lambda b: factor(lax.scan(lambda c, x: (jnp.logaddexp(c, b * x), c - b * x), 0.0, X)[1]),
        lambda b: likelihood(((w := jnp.exp(b * X.reshape(-1, 3))) / w.sum(1)[:, None]).ravel()),
        cox_by_scan,
        within_groups,
        reshaped_groups,
        volatility,
    ],
)
def test_rows_that_read_each_other_are_found(site):
    assert coupled_site(site) == "y"


@pytest.mark.parametrize(
    "site",
    [
        lambda b: likelihood(b * X + jnp.linalg.cholesky(kernel(b)) @ latents()),
        lambda b: likelihood(centred(kernel(b) @ latents())),
        lambda b: likelihood(b * X + jnp.cumsum(jnp.exp(b) * latents())),
        lambda b: likelihood(b * X + centred(latents(ROWS // 3))[GROUP]),
        lambda b: likelihood(centred(b * X + latents(ROWS // 3)[GROUP])),
        lambda b: likelihood(b * centred(jnp.asarray(X)) / jnp.std(X)),
        lambda b: likelihood(centred(jnp.exp(-((X - b) ** 2)))),
        lambda b: numpyro.sample("y", dist.Poisson(jax.nn.softmax(b * X)), obs=EVENT),
        lambda b: likelihood(X * numpyro.sample("u", dist.ZeroSumNormal(b**2, (3,)))[GROUP % 3]),
        lambda b: custom(jnp.tanh(jnp.outer(b * X, Z)).sum(1)),
        lambda b: custom(jnp.logaddexp(0, lax.map(lambda x: b * x, X))),
        lambda b: likelihood(jnp.cumsum(jnp.tanh(b * X))),
        lambda b: likelihood(jnp.tanh(jnp.outer(b * X, Z)).sum(1)),
        lambda b: custom(logsumexp(b * np.linspace(0, 1, ROWS)) - b * X),
        lambda b: numpyro.sample("y", dist.Categorical(logits=b * X), obs=np.arange(ROWS)),
        lambda b: custom(logsumexp((b * X).reshape(-1, 3), 1) - (b * X)[::3]),
    ],
)
def test_latent_processes_constraints_and_normalisers_are_no_coupling(site):
    assert coupled_site(site) is None


def test_rows_may_read_each_other_as_their_dependence_allows():
    assert coupled_site(within_groups, gb.Clusters(GROUP)) is None
    assert coupled_site(volatility, gb.Serial()) is None
    assert coupled_site(within_groups, gb.Clusters(np.arange(ROWS) % 20)) == "y"
    assert coupled_site(lambda b: factor(moments(b) * moments(b).mean()), gb.Serial()) == "y"


@pytest.mark.parametrize(
    "site", [lambda b: factor(moments(b) * moments(b).mean() / 2), lambda b: custom(cox(b))]
)
def test_calibration_and_loo_refuse_them_and_a_fixed_rate_fits(site):
    model, options = model_of(site), {"data_sites": ["y"]}
    for eta in (gb.Sandwich(), gb.InformationMatching(), gb.Coverage(), gb.SafeBayes([1])):
        with pytest.raises(ValueError, match="'y' reads other rows"):
            fit(model, X, Y, eta=eta, **options)
    with pytest.raises(ValueError, match="'y' reads other rows"):
        gb.estimate(model, X, Y, **options)
    result = fit(model, X, Y, eta=1, **options)
    with pytest.raises(ValueError, match="'y' reads other rows"):
        gb.loo(result)
    (notice,) = result.notices
    assert "widths could not be checked" in notice
    assert "sound" not in str(result)
    with pytest.raises(ValueError, match="read each other"):
        gb.plots.width(result)
