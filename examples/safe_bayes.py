"""A Poisson regression that is too sure of itself, and Safe-Bayes. Writes safe_bayes.png.

Visits to a doctor vary far more than a Poisson allows, so ordinary Bayes fits the noise of a small
sample. Both posteriors see 100 rows, and are judged on 2,000 others.

Data: the RAND Health Insurance Experiment, from Cameron and Trivedi (2005), as shipped with
statsmodels.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import logsumexp
from scipy.stats import poisson
from statsmodels.datasets import randhie

import genbayes as gb


def regression(X, visits):
    intercept = numpyro.sample("intercept", dist.Normal(1, 1))
    slopes = numpyro.sample("slopes", dist.Normal(0, 0.2).expand([X.shape[1]]))
    numpyro.sample("visits", dist.Poisson(jnp.exp(intercept + X @ slopes)), obs=visits)


def losses(fit, X, visits):
    """Minus the log predictive probability of each row, and the squared error of its mean."""
    draws = fit.get_samples()
    means = np.exp(draws["intercept"][:, None] + draws["slopes"] @ X.T)
    log_loss = -logsumexp(poisson.logpmf(visits, means), axis=0, b=1 / len(means))
    return {"log loss": log_loss, "squared error": (visits - means.mean(0)) ** 2}


data = randhie.load_pandas().data.sample(2100, random_state=0)
visits = data.pop("mdvis").to_numpy()
X = ((data - data.mean()) / data.std()).to_numpy()

bayes = gb.fit(regression, X[:100], visits[:100], eta=1)
safe = gb.fit(regression, X[:100], visits[:100], eta=gb.SafeBayes())

before, after = (losses(fit, X[100:], visits[100:]) for fit in (bayes, safe))
print(f"Held out, per row: eta = 1 against Safe-Bayes's {safe.eta:.3g}")
for name in before:
    change = after[name] - before[name]
    print(
        f"{name:>13}: {before[name].mean():6.2f} against {after[name].mean():6.2f}, a change of "
        f"{change.mean():+.2f} ± {change.std() / np.sqrt(len(change)):.2f}"
    )
gb.plots.selection(safe).savefig("safe_bayes.png")
