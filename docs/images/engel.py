"""Draws engel.png, the README's figure. Run it with `python docs/images/engel.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.stats import gaussian_kde
from sklearn.linear_model import QuantileRegressor
from statsmodels.datasets import engel

import genbayes as gb

BLUE, ORANGE = "#1f6fb2", "#c8500a"


def quantile_line(income, food, quantile):
    a = numpyro.sample("a", dist.Normal(0, 1000))
    b = numpyro.sample("b", dist.Normal(0, 10))
    gb.loss_factor("food", gb.losses.Pinball(quantile), a + b * income, obs=food)


data = engel.load_pandas().data
income, food = data["income"].to_numpy(), data["foodexp"].to_numpy()
figure, (lines, slopes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")

fits = {q: gb.fit(quantile_line, income, food, q, eta=gb.Sandwich()) for q in (0.1, 0.5, 0.9)}
grid = np.linspace(350, 5000, 50)
lines.plot(income, food, ".", color="0.35", markersize=3)
for quantile, fit in fits.items():
    predicted = fit.predict(grid, None, quantile)["food"]
    low, middle, high = np.quantile(predicted, [0.025, 0.5, 0.975], axis=0)
    lines.fill_between(grid, low, high, color=BLUE, alpha=0.2, linewidth=0)
    lines.plot(grid, middle, color=BLUE)
    lines.text(grid[-1] + 60, middle[-1], quantile, color=BLUE, va="center")
lines.set(title="Quantiles from a loss, with 95% bands", xlabel="income", ylabel="spending on food")
lines.set_xlim(right=5500)

resamples = np.random.default_rng(0).integers(len(food), size=(1000, len(food)))
regression = QuantileRegressor(alpha=0)
bootstrap = [regression.fit(income[rows, None], food[rows]).coef_[0] for rows in resamples]
slopes.hist(bootstrap, bins=20, density=True, color="0.82", label="bootstrap")
uncalibrated = gb.fit(quantile_line, income, food, 0.5, eta=1)
grid = np.linspace(0.44, 0.68, 500)
for fit, colour, label in [(uncalibrated, ORANGE, "eta=1"), (fits[0.5], BLUE, "eta=gb.Sandwich()")]:
    slopes.plot(grid, gaussian_kde(fit.get_samples()["b"])(grid), color=colour, label=label)
slopes.set(title="The learning rate sets the width", xlabel="slope of the median", yticks=[])
# The uncalibrated density runs far off the top.
slopes.set(xlim=(grid[0], grid[-1]), ylim=(0, 35))
slopes.legend(frameon=False, loc="upper left", fontsize="small")

lines.spines[["top", "right"]].set_visible(False)
slopes.spines[["top", "right", "left"]].set_visible(False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
