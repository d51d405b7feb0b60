"""A few fits that the tests share, because each new model costs a compilation."""

from functools import cache

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from statsmodels.datasets import engel

import genbayes as gb

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def normal_mean(y, kept):
    theta = numpyro.sample("theta", dist.Normal(0, 0.5))
    with numpyro.plate("unit", len(y)), handlers.mask(mask=kept):
        numpyro.sample("y", dist.Normal(theta, 1), obs=y)


class Conjugate:
    """Thirty rows, of which row 7 is an outlier and row 3 is masked, with an exact posterior."""

    model = staticmethod(normal_mean)
    prior_precision = 4
    y = np.random.default_rng(0).normal(1, 1, 30)
    y[[3, 7]] = 999, 5
    kept = np.arange(30) != 3

    @classmethod
    @cache
    def fit(cls, eta, **options):
        coords = {"unit": [f"unit {i}" for i in range(30)]}
        return gb.fit(
            normal_mean, cls.y, cls.kept, eta=eta, coords=coords, progress_bar=False, **options
        )

    @classmethod
    def moments(cls, eta, prior_power=1):
        precision = prior_power * cls.prior_precision + eta * cls.kept.sum()
        return eta * cls.y[cls.kept].sum() / precision, precision**-0.5


@pytest.fixture(scope="session")
def conjugate():
    return Conjugate


@pytest.fixture(scope="session")
def engel_fit():
    def median_line(income, food):
        a = numpyro.sample("a", dist.Normal(0, 1000))
        b = numpyro.sample("b", dist.Normal(0, 10))
        gb.loss_factor("food", gb.losses.Pinball(0.5), a + b * income, obs=food)

    data = engel.load_pandas().data
    return gb.fit(median_line, data.income, data.foodexp, eta=gb.Sandwich(), progress_bar=False)


@pytest.fixture(scope="session")
def funnel_fit():
    """A centred hierarchy of 1,000 parameters that the data barely touch, so NUTS struggles."""

    def funnel(y):
        log_scale = numpyro.sample("log_scale", dist.Normal(0, 3))
        with numpyro.plate("group", len(y)):
            effect = numpyro.sample("effect", dist.Normal(0, jnp.exp(log_scale)))
            numpyro.sample("y", dist.Normal(effect, 30), obs=y)

    y = np.random.default_rng(0).normal(0, 30, 999)
    options = {"num_warmup": 100, "num_samples": 200, "num_chains": 2, "max_tree_depth": 5}
    return gb.fit(funnel, y, eta=1, progress_bar=False, **options)


@pytest.fixture(scope="session")
def awkward_fit():
    """Names that mean something to HTML, to Matplotlib, to netCDF or to ArviZ."""

    def model(y):
        names = ["<script>alert(1)</script>", r"$\frac{$", "chain", "draw", "a.b", " 均值 "]
        total = sum(numpyro.sample(name, dist.Normal(0, 1)) for name in names)
        with handlers.scope(prefix="a"):
            total += numpyro.sample("b", dist.Normal(0, 1))
            with numpyro.plate("my plate", 2):
                pair = numpyro.sample("pair", dist.Normal(0, 1))
        numpyro.deterministic("square", jnp.outer(pair, pair))
        numpyro.deterministic("is positive", total > 0)
        numpyro.deterministic("nothing", pair[:0])
        numpyro.sample("<b>$y_$</b>", dist.Bernoulli(logits=total + pair[0]), obs=y)

    model.__name__ = "<img src=x onerror=alert(2)>" + "_long" * 30
    return gb.fit(
        model,
        np.arange(12) % 3 == 0,
        eta=gb.Coarsened(12),
        rng_key=2**63,
        num_samples=100,
        num_chains=2,
        progress_bar=False,
        dims={"square": ["draw", "draw"], "<b>$y_$</b>": ["day"]},
        coords={
            "a/my plate": pd.Index(["left/top", "ü"]),
            "draw": pd.period_range("2020", periods=2, freq="Y"),
            "day": pd.date_range("2020-01-01", periods=12),
        },
    )


@pytest.fixture(scope="session")
def scan_fit():
    def series(y):
        slope = numpyro.sample("slope", dist.Normal(0, 1))

        def step(last, now):
            numpyro.deterministic("forecast", slope * last)
            return numpyro.sample("y", dist.Normal(slope * last, 1), obs=now), None

        scan(step, 0.0, y)

    y = np.random.default_rng(0).normal(size=25)
    return gb.fit(series, y, eta=1, num_samples=100, dims={"y": ["time"]}, progress_bar=False)
