"""Safe-Bayes on correct regressions with a log link and vague priors, where eta = 1 is right."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import genbayes as gb
from tests.models import coefficients, fit

RUNS, ROWS, PRIOR_SD = 30, 500, 10.0
TRUTH = np.array([0.5, 0.4, -0.3, 0.2])
SHAPE = 3.0


def poisson(X, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(X @ coefficients(X, PRIOR_SD))), obs=y)


def mean_and_shape(X):
    log_shape = numpyro.sample("log_shape", dist.Normal(0, PRIOR_SD))
    return jnp.exp(X @ coefficients(X, PRIOR_SD)), jnp.exp(log_shape)


def gamma(X, y):
    mean, shape = mean_and_shape(X)
    numpyro.sample("y", dist.Gamma(shape, shape / mean), obs=y)


class TabledNegativeBinomial(dist.NegativeBinomial2):
    """NumPyro's distribution, many times quicker, with a table in place of a beta function."""

    def log_prob(self, value):
        shape, rate = jnp.ravel(self.concentration)[0], self.rate
        counts = np.arange(np.max(value))
        table = jnp.cumsum(jnp.append(0.0, jnp.log((shape + counts) / (1 + counts))))
        return table[value] - shape * jnp.log1p(1 / rate) - value * jnp.log1p(rate)


def negative_binomial(X, y):
    numpyro.sample("y", TabledNegativeBinomial(*mean_and_shape(X)), obs=y)


RESPONSES = {
    poisson: lambda rng, mean: rng.poisson(mean),
    gamma: lambda rng, mean: rng.gamma(SHAPE, mean / SHAPE),
    negative_binomial: lambda rng, mean: rng.negative_binomial(SHAPE, SHAPE / (SHAPE + mean)),
}


def simulate(model, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, len(TRUTH) - 1))])
    return X, RESPONSES[model](rng, np.exp(X @ TRUTH))


def run(model, seed):
    """The chosen rate, its total and error, where scoring began, and the rows skipped later."""
    options = {"rng_key": seed, "num_chains": 1, "num_warmup": 20, "num_samples": 1}
    result = fit(model, *simulate(model, seed), eta=gb.SafeBayes(), **options)
    chosen = result.selection.sel(eta=result.eta)
    return result.eta, chosen.loss.item(), chosen.mcse.item(), chosen.start, chosen.skipped


if __name__ == "__main__":
    print("| model | η ≥ ½ | η = 1 | chosen total | largest error | start | most rows skipped |")
    print("|---|---|---|---|---|---|---|")
    for model in RESPONSES:
        eta, total, error, start, skipped = np.transpose([run(model, s) for s in range(RUNS)])
        print(
            f"| {model.__name__.replace('_', ' ')} | {np.sum(eta >= 0.5)} of {RUNS} "
            f"| {np.sum(eta == 1)} | {total.min():.0f} to {total.max():.0f} | {error.max():.1f} "
            f"| {start.min():.0f} to {start.max():.0f} | {skipped.max():.0f} |",
            flush=True,
        )
