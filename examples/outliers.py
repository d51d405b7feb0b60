"""One normal regression under two rules, of which one discounts outliers. Writes outliers.png.

Data: murder and poverty rates of the US states and the District of Columbia in 2009, from the
Statistical Abstract of the United States, as shipped with statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import statecrime

import genbayes as gb


def regression(rule, poverty, murder):
    # A robust score is flat far from the data, so the priors keep to plausible values.
    level = numpyro.sample("level", dist.Normal(5, 3))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    sd = numpyro.sample("sd", dist.LogNormal(0.5, 0.7))
    mean = level + slope * (poverty - 14)
    gb.score_factor("murder", rule, dist.Normal(mean, sd), obs=murder)


data = statecrime.load_pandas().data
figure, axes = plt.subplots(layout="constrained")
grid = np.linspace(8, 22, 30)
for rule in (gb.rules.Log(), gb.rules.DensityPower(0.25)):
    fit = gb.fit(regression, rule, data["poverty"], data["murder"], eta=gb.Sandwich())
    print(f"\n{rule}\n{fit}")
    draws = fit.get_samples()
    means = draws["level"][:, None] + draws["slope"][:, None] * (grid - 14)
    axes.plot(grid, means.mean(0), label=str(rule))
    axes.fill_between(grid, *np.quantile(means, [0.025, 0.975], axis=0), alpha=0.25)

axes.plot(data["poverty"], data["murder"], "k.")
outlier = data["murder"].idxmax()
axes.annotate(f"{outlier}  ", data.loc[outlier, ["poverty", "murder"]], ha="right", va="center")
axes.set(xlabel="people in poverty, %", ylabel="murders per 100,000")
axes.legend(title="mean and its 95% band", frameon=False, loc="center left")
figure.savefig("outliers.png")
