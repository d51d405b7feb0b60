"""Models and helpers that many tests share, so that they share compiled code too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import genbayes as gb
from genbayes._model.building import build_target
from genbayes._model.call import Call

fit = partial(gb.fit, progress_bar=False)
prequential = partial(gb.prequential, progress_bar=False)
# Each verb that takes a model. The selectors, `loo` and `compare` go by way of `fit`.
VERBS = {
    "fit": partial(fit, eta=0.5),
    "estimate": gb.estimate,
    "prequential": partial(prequential, eta=0.5),
}
TOY_DATA = np.array([1.0, 2.0, 3.0])


def toy(y):
    theta = numpyro.sample("theta", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(theta, 1), obs=y)


def toy_posterior(y, eta):
    precision = 1 + eta * len(y)
    return eta * np.sum(y) / precision, precision**-0.5


def coefficients(X, prior_sd=100.0):
    # An array, unlike a Python number, is an argument of the compiled code.
    return numpyro.sample("beta", dist.Normal(0, np.broadcast_to(prior_sd, X.shape[1])))


def regression(X, y, loss=gb.losses.Squared(), weight=1.0, prior_sd=100.0):  # noqa: B008
    prediction = X @ coefficients(X, prior_sd)
    gb.loss_factor("y", loss, prediction, obs=y, weight=np.broadcast_to(weight, len(X)))


def logistic(X, y):
    numpyro.sample("y", dist.Bernoulli(logits=X @ coefficients(X)), obs=y)


def poisson(X, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(X @ coefficients(X))), obs=y)


def line_data(seed, rows=200):
    """A line with noise that grows with the covariate."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(rows), rng.normal(size=rows)])
    return X, X @ [1.0, 2.0] + rng.normal(size=rows) * np.exp(X[:, 1] / 2)


def draws_of(result, name):
    return result.get_samples(group_by_chain=True)[name]


def target_of(model, *args, data_sites=None):
    return build_target(Call.of(model, args, None, data_sites))


def terms_at(model, z, *args):
    """The row losses at an unconstrained point."""
    with jax.enable_x64():
        return next(target_of(model, *args).terms(np.atleast_2d(1.0 * np.asarray(z))))[0]
