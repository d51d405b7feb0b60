"""The selectors beside the loops that they replace, and a second fit beside a second `MCMC.run`.

The loops would take hours, so they are timed on a sample of their refits and scaled up.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc
from numpyro.infer.util import potential_energy

import genbayes as gb
from benchmarks import peers
from benchmarks.processes import fresh, timed
from benchmarks.workloads import binary_data
from tests.models import coefficients, fit, line_data, logistic, regression
from tests.oracles import PRIOR_RATE, PRIOR_SHAPE, conjugate_regression, regression_data

WARMUP, DRAWS = 200, 400


def weighted_regression(X, y, weights):
    sd = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(PRIOR_SHAPE, PRIOR_RATE)))
    beta = numpyro.sample("beta", dist.Normal(0, sd).expand([X.shape[1]]))
    numpyro.factor("y", weights @ dist.Normal(X @ beta, sd).log_prob(y))


def weighted_median(X, y, weights):
    numpyro.factor("y", -weights @ abs(y - X @ coefficients(X)) / 2)


@jax.jit
def jitted_refit(key, X, y, weights):
    init, step = hmc(partial(potential_energy, weighted_regression, (X, y, weights), {}))
    state = init({"variance": 0.0, "beta": jnp.zeros(X.shape[1])}, WARMUP, rng_key=key)
    draws = jax.lax.scan(lambda s, _: (step(s), s.z), state, length=WARMUP + DRAWS)[1]
    return jax.tree.map(lambda x: x[WARMUP:], draws)


def mcmc_refit(model):
    mcmc = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    return lambda key, *args: (mcmc.run(key, *args), mcmc.get_samples())


def seconds_per_refit(refit, X, y, weights):
    """The mean over the given weights, after a first call that is not counted."""
    times = [
        timed(lambda key=key, w=w: jax.block_until_ready(refit(jax.random.key(key), X, y, w)))[0]
        for key, w in enumerate([weights[0], *weights])
    ]
    return np.mean(times[1:])


def safe_bayes_data(rows, covariates):
    return regression_data(np.random.default_rng(1), rows, covariates, wrong=True)[:2]


def safe_bayes(rows, covariates):
    seconds, result = timed(
        fit, conjugate_regression, *safe_bayes_data(rows, covariates), eta=gb.SafeBayes()
    )
    return seconds, result.selection.start, result.selection.mcse.sel(eta=result.eta).item()


def safe_bayes_loop(rows, covariates, start, jitted):
    """The time for every rate and prefix, from 8 prefixes (or 1, through MCMC.run) at each rate."""
    numpyro.enable_x64()
    prefixes = np.random.default_rng(0).integers(start, rows, (8, 8 if jitted else 1))
    weights = [0.5**k * (np.arange(rows) < t) for k in range(8) for t in prefixes[k]]
    refit = jitted_refit if jitted else mcmc_refit(weighted_regression)
    return (
        seconds_per_refit(refit, *safe_bayes_data(rows, covariates), weights) * 8 * (rows - start)
    )


def bootstrap():
    seconds, result = timed(
        fit, regression, *line_data(0), gb.losses.Pinball(0.5), eta=gb.Coverage()
    )
    return seconds, result.selection.sizes["eta"]


def bootstrap_loop(rates):
    numpyro.enable_x64()
    weights = 1.0 * np.random.default_rng(0).multinomial(200, np.full(200, 1 / 200), 6)
    return seconds_per_refit(mcmc_refit(weighted_median), *line_data(0), weights) * 200 * rates


def second_fit(ours):
    data = [binary_data(300, 5, np.random.default_rng(seed)) for seed in range(4)]
    if ours:
        return np.median([timed(fit, logistic, *args, eta=1)[0] for args in data][1:])
    peers.configure()
    mcmc = peers.numpyro_mcmc(logistic)
    return np.median([timed(peers.run_mcmc, mcmc, args, 0)[0] for args in data][1:])


def cold_fit(eta):
    return timed(fit, logistic, *binary_data(300, 5, np.random.default_rng(0)), eta=eta)[0]


def report(work, ours, other, theirs):
    print(
        f"| {work} | {ours:.2f} s | {other}: {theirs:,.2f} s | {theirs / ours:,.2f}× |", flush=True
    )


if __name__ == "__main__":
    print("| work | genbayes | alternative | ratio |\n|---|---|---|---|")
    for rows, covariates in [(1000, 10), (100, 50)]:
        seconds, start, error = fresh(safe_bayes, rows, covariates)
        work = f"Safe-Bayes, n = {rows}, {covariates + 1} coefficients (error {error:.1f} nats)"
        for jitted in (True, False) if rows == 1000 else (True,):
            loop = fresh(safe_bayes_loop, rows, covariates, start, jitted)
            report(work, seconds, "hand-jitted refits" if jitted else "MCMC.run", loop)
    seconds, rates = fresh(bootstrap)
    report("Coverage, n = 200", seconds, "MCMC.run", fresh(bootstrap_loop, rates))
    report("the small fit again", fresh(second_fit, True), "MCMC.run", fresh(second_fit, False))
    sandwich, fixed = (
        np.median([fresh(cold_fit, e) for _ in range(3)]) for e in (gb.Sandwich(), 1)
    )
    report("Sandwich, small logistic", sandwich, "our fixed eta", fixed)
