"""Counts that vary more than a Poisson's, with no normaliser. Writes overdispersed_counts.png.

A Poisson to the power 1/φ has about φ times its variance. It is a Conway–Maxwell–Poisson
distribution, whose normalising sum the `Count` rule never needs.

Data: breast cancer counts and populations of 301 counties, from Rice, Mathematical Statistics and
Data Analysis, as shipped with statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.stats import poisson
from statsmodels.datasets import cancer

import genbayes as gb


def counties(thousands, cases=None):
    rate = numpyro.sample("rate", dist.LogNormal(1, 1))
    phi = numpyro.sample("phi", dist.LogNormal(0, 1))
    q = gb.families.ConwayMaxwellPoisson((rate * thousands) ** (1 / phi), 1 / phi)
    gb.score_factor("cases", gb.rules.Count(), q, obs=cases)


data = cancer.load_pandas().data
thousands, cases = data["population"] / 1000, data["cancer"]
fit = gb.fit(counties, thousands, cases, eta=gb.Sandwich())
print(fit)

grid, tails = np.geomspace(thousands.min(), thousands.max(), 12), np.array([0.025, 0.975])
overdispersed = np.quantile(fit.predict(grid)["cases"], tails, axis=0)
plain = poisson.ppf(tails[:, None], grid * cases.sum() / thousands.sum())

figure, axes = plt.subplots(layout="constrained")
axes.fill_between(grid, *overdispersed / grid, alpha=0.25, label="overdispersed")
axes.fill_between(grid, *plain / grid, alpha=0.35, label="Poisson")
axes.plot(thousands, cases / thousands, "k.", markersize=3)
axes.set(xscale="log", xlabel="population, in thousands", ylabel="cases per thousand")
axes.legend(title="95% of counties should lie in", frameon=False)
figure.savefig("overdispersed_counts.png")
