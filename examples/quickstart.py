"""Median regression with no likelihood, and with intervals that cover. Writes engel.html.

Data: the income and food spending of 235 Belgian households, collected by Engel and used by Koenker
and Bassett (1982), as shipped with statsmodels.
"""

import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import engel

import genbayes as gb


def median_line(income, food):
    a = numpyro.sample("a", dist.Normal(0, 1000))
    b = numpyro.sample("b", dist.Normal(0, 10))
    gb.loss_factor("food", gb.losses.Pinball(0.5), a + b * income, obs=food)


data = engel.load_pandas().data
fit = gb.fit(median_line, data["income"], data["foodexp"], eta=gb.Sandwich())
print(fit)
fit.report("engel.html")
