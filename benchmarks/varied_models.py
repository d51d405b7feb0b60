"""Varied models against a longer run of plain NumPyro, and each selector on each model."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS

import genbayes as gb
from tests.models import fit

rng = np.random.default_rng(0)
N = 60
x, noise = rng.normal(size=(2, N))
X, group = rng.normal(size=(N, 6)), np.arange(N) % 6
y = 1 + x + noise
grouped = y + rng.normal(size=6)[group]


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal(0, 2).expand(shape))


def positive(name):
    return numpyro.sample(name, dist.LogNormal(0, 0.7))


def centred():
    effects = numpyro.sample("effects", dist.Normal(normal("mean"), positive("spread")).expand([6]))
    numpyro.sample(
        "y", dist.Normal(effects[group] + normal("slope") * x, positive("sd")), obs=grouped
    )


def non_centred():
    effects = normal("mean") + positive("spread") * normal("raw", 6)
    numpyro.sample(
        "y", dist.Normal(effects[group] + normal("slope") * x, positive("sd")), obs=grouped
    )


def mixture():
    ordered = dist.TransformedDistribution(
        dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform()
    )
    weights = dist.Categorical(numpyro.sample("weights", dist.Dirichlet(np.full(2, 5.0))))
    parts = dist.Normal(numpyro.sample("means", ordered), positive("sd"))
    numpyro.sample("y", dist.MixtureSameFamily(weights, parts), obs=noise + 6 * (x > 0))


def horseshoe():
    local = numpyro.sample("local", dist.HalfCauchy().expand([6]))
    beta = numpyro.sample("overall", dist.HalfCauchy(0.1)) * local * normal("raw", 6)
    numpyro.sample("y", dist.Normal(X @ beta, positive("sd")), obs=X[:, 0] + noise)


def gaussian_process():
    times = np.linspace(-3, 3, 20)
    kernel = positive("variance") * jnp.exp(-(((times[:, None] - times) / positive("length")) ** 2))
    process = dist.MultivariateNormal(0, kernel + positive("nugget") * np.eye(20))
    numpyro.sample("y", process, obs=np.sin(times) + noise[:20] / 3)


def autoregression():
    rho, sd = numpyro.sample("rho", dist.Uniform(-1, 1)), positive("sd")

    def step(last, obs):
        return numpyro.sample("y", dist.Normal(rho * last, sd), obs=obs), None

    scan(step, 0.0, np.convolve(noise, 0.6 ** np.arange(20))[:N])


def state_space():
    sd = positive("sd")

    def step(level, obs):
        level = numpyro.sample("level", dist.Normal(level, sd))
        return level, numpyro.sample("y", dist.Normal(level, 0.5), obs=obs)

    scan(step, 0.0, np.cumsum(x[:15]) + noise[:15] / 2)


def ordinal():
    ordered = dist.TransformedDistribution(
        dist.Normal().expand([2]), dist.transforms.OrderedTransform()
    )
    outcome = dist.OrderedLogistic(normal("slope") * x, numpyro.sample("cuts", ordered))
    numpyro.sample("y", outcome, obs=np.digitize(y, [0.5, 1.5]))


def zero_inflated():
    outcome = dist.ZeroInflatedPoisson(numpyro.sample("gate", dist.Beta(2, 2)), positive("rate"))
    numpyro.sample("y", outcome, obs=np.round(3 + 1.5 * noise).clip(0) * (x > -0.5))


def censored():
    outcome = dist.RightCensoredDistribution(
        dist.Weibull(positive("scale"), positive("shape")), y > 1.5
    )
    numpyro.sample("y", outcome, obs=np.exp(np.minimum(y, 1.5) / 2))


def missing_covariate():
    filled = jnp.asarray(x).at[:5].set(numpyro.sample("missing", dist.Normal().expand([5])))
    numpyro.sample(
        "y", dist.Normal(normal("mean") + normal("slope") * filled, positive("sd")), obs=y
    )


def correlated_outcomes():
    factor = positive("sd") * numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("rows", N):
        outcome = dist.MultivariateNormal(np.array([0.0, 1.0]), scale_tril=factor)
        numpyro.sample("y", outcome, obs=np.column_stack([x, y]))


MODELS = [
    *(centred, non_centred, mixture, horseshoe, gaussian_process, autoregression, state_space),
    *(ordinal, zero_inflated, censored, missing_covariate, correlated_outcomes),
]
SELECTORS = [gb.SafeBayes([1, 0.5]), gb.Sandwich(), gb.InformationMatching(), gb.Coverage()]


@jax.enable_x64()
def reference(model):
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=12_000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return jax.device_get(mcmc.get_samples(True)), mcmc.get_extra_fields()[
        "diverging"
    ].mean().item()


def largest_gap(ours, theirs):
    """Between the means of any parameter, in Monte Carlo errors."""
    pairs = [
        [draws[name].reshape(*draws[name].shape[:2], -1) for draws in (ours, theirs)]
        for name in theirs
    ]
    first, second = (np.dstack(side) for side in zip(*pairs, strict=True))
    first, second = (side[..., first.std((0, 1)) > 0] for side in (first, second))
    error = np.hypot(array_stats.mcse(first, 0, 1), array_stats.mcse(second, 0, 1))
    return np.max(abs(first.mean((0, 1)) - second.mean((0, 1))) / error)


def outcome(model, selector):
    try:
        return f"{fit(model, eta=selector, num_samples=200).eta:.2f}"
    except ValueError as refusal:
        print(f"{model.__name__}, {type(selector).__name__}: {refusal}", file=sys.stderr)
        return "refused"


if __name__ == "__main__":
    names = " | ".join(type(selector).__name__ for selector in SELECTORS)
    print(f"| model | largest gap | divergent, ours | NumPyro's | {names} |\n|{'---|' * 8}")
    gaps = []
    for model in (m for m in MODELS if m.__name__ in sys.argv[1:] or not sys.argv[1:]):
        result, (draws, diverging) = fit(model, eta=1), reference(model)
        ours = result.to_arviz().sample_stats["diverging"].mean().item()
        gaps.append(largest_gap(result.get_samples(True), draws))
        cells = [f"{gaps[-1]:.1f}", f"{ours:.2%}", f"{diverging:.2%}"]
        rates = [outcome(model, selector) for selector in SELECTORS]
        print("|", " | ".join([model.__name__, *cells, *rates]), "|", flush=True)
    sys.exit(int(max(gaps) > 4))
