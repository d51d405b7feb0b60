"""A normal regression that also answers for absolute error. Writes extended_likelihood.html.

The noise is skewed, so the normal is wrong and its mean is not the median. The extended likelihood
of Grünwald (2016) learns how much weight the absolute loss deserves, and Safe-Bayes chooses the
learning rate on top.

Data: the lengths of 62 strikes in US manufacturing, with the surprise in industrial production,
from Kennan (1985), as shipped with statsmodels.
"""

import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import strikes

import genbayes as gb


def regression(production, months):
    a = numpyro.sample("a", dist.Normal(1, 2))
    b = numpyro.sample("b", dist.Normal(0, 1))
    sd = numpyro.sample("sd", dist.LogNormal(0.5, 0.7))
    weight = numpyro.sample("weight", dist.Exponential(1))
    q = gb.ExtendedLikelihood(dist.Normal(a + b * production, sd), gb.losses.Absolute(), weight)
    numpyro.sample("months", q, obs=months)


# Each June's strikes are listed by length, an order that would look like dependence.
data = strikes.load_pandas().data.sample(frac=1, random_state=0)
production = (data["iprod"] - data["iprod"].mean()) / data["iprod"].std()
months = data["duration"] / 30
fit = gb.fit(regression, production, months, eta=gb.SafeBayes())
print(f"The mean strike lasts {months.mean():.2f} months, and the median {months.median():.2f}.")
print(fit)
fit.report("extended_likelihood.html")
