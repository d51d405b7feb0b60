"""The advice at each limit of size, which is lowered here so that a small model is past it."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import genbayes as gb
from tests.advice.following import assert_cured, brief, cases
from tests.models import regression, toy

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=40)
SAFE_BAYES = gb.SafeBayes([1, 0.25], shuffles=0)


def latent_per_row():
    own = numpyro.sample("own", dist.Normal(np.zeros(40) + numpyro.sample("theta", dist.Normal())))
    numpyro.sample("y", dist.Normal(own, 0.6), obs=Y)


def summed_out():
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal()), 1.36**0.5), obs=Y)


def under_svi():
    model = gb.tempered(latent_per_row, 0.5)
    svi = SVI(model, AutoDelta(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    return jax.jit(lambda: svi.run(jax.random.key(0), 20, progress_bar=False).params)()


def rated(eta=1, y=Y, **options):
    return brief(toy, y, eta=eta, **options)


def recorded(size=50, **options):
    def model():
        theta = numpyro.sample("theta", dist.Normal())
        numpyro.sample("y", dist.Normal(theta, 1), obs=Y)
        if size:
            numpyro.deterministic("copies", theta * np.ones(size))

    return brief(model, eta=1, **options)


LIMITS = {
    "parameters": (
        "_verbs.preparation.MAX_PARAMETERS",
        10,
        partial(gb.estimate, latent_per_row),
        "Sum out any latent variable per row, or run gb.tempered",
        partial(gb.estimate, summed_out),
        under_svi,
    ),
    "a dense mass": (
        "_sampling.choices.MAX_DENSE_MASS",
        0,
        partial(rated, dense_mass=True),
        "Leave it out",
        rated,
    ),
    "gradients": (
        "_estimation.identification.MAX_GRADIENTS",
        10,
        partial(rated, eta=gb.Sandwich()),
        "fix eta, or choose it with gb.SafeBayes",
        {"eta": 1},
        {"eta": SAFE_BAYES},
    ),
    "bootstrap weights": (
        "_rates.coverage.MAX_WEIGHTS",
        10,
        partial(rated, eta=gb.Coverage()),
        r"gb.Sandwich\(\) is accurate",
        {"eta": gb.Sandwich()},
    ),
    "steps": (
        "_dependence.design.MAX_STEPS",
        40,
        partial(rated, eta=SAFE_BAYES, counts=[2] * 40),
        "on a subsample, or use gb.InformationMatching",
        {"counts": None},
        {"eta": gb.InformationMatching()},
    ),
    "stored draws": (
        "_model.target.MAX_STORED_VALUES",
        3000,
        recorded,
        "Lower num_samples, or do not record",
        {"num_samples": 50},
        {"size": 0},
    ),
    "predictions": (
        "_model.target.MAX_STORED_VALUES",
        3000,
        lambda rows=40: rated().predict(Y[:rows]),
        "Predict fewer rows",
        {"rows": 20},
    ),
    "panels": (
        "_reporting.figures.canvas._MOST_PANELS",
        1,
        lambda name="beta": gb.plots.estimates(brief(regression, np.ones((40, 2)), Y, eta=1), name),
        "Name single entries",
        {"name": "beta[0]"},
    ),
    "pointwise values": (
        "_reporting.conversion.MAX_STORED_VALUES",
        3000,
        lambda: rated().to_arviz(pointwise=True),
        "Use gb.loo",
        lambda: gb.loo(rated()),
    ),
}


@cases(LIMITS)
def test_the_advice_at_a_limit_gives_a_result(case, monkeypatch):
    limit, value, *rest = case
    monkeypatch.setattr(f"genbayes.{limit}", value)
    assert_cured(*rest)
