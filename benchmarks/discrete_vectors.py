"""What discrete vectors cost: a generic density against its conditionals, and replicated fields."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import genbayes as gb
from benchmarks import fields
from benchmarks.processes import fresh, timed
from tests.models import fit

ROWS, ITEMS, CATEGORIES = 500, 15, 5
# Scores that are not centred would tie the couplings to the thresholds, and slow the sampler.
MIDDLE = 2
# The coupling of an Ising field is critical at 0.44.
FIELDS = [(32, 0.2), (32, 0.35), (32, 0.5), (64, 0.2)]


def ordinal_parameters():
    """Each item's thresholds, and a symmetric matrix of couplings with a diagonal of 0."""
    thresholds = numpyro.sample("thresholds", dist.Normal(0, 3).expand((ITEMS, CATEGORIES - 1)))
    pairs = np.triu_indices(ITEMS, 1)
    couplings = numpyro.sample("couplings", dist.Normal().expand((len(pairs[0]),)))
    upper = jnp.zeros((ITEMS, ITEMS)).at[pairs].set(couplings)
    return jnp.pad(thresholds, ((0, 0), (1, 0))), upper + upper.T


def generic(x):
    thresholds, couplings = ordinal_parameters()

    def log_q(x):
        return thresholds[np.arange(ITEMS), x].sum() + (x - MIDDLE) @ couplings @ (x - MIDDLE) / 2

    q = gb.Unnormalized(
        log_q,
        support=constraints.independent(constraints.integer_interval(0, CATEGORIES - 1), 1),
    )
    gb.score_factor("x", gb.rules.Pseudolikelihood(), q, obs=x)


def by_hand(x):
    thresholds, couplings = ordinal_parameters()
    logits = thresholds + ((x - MIDDLE) @ couplings)[..., None] * np.arange(CATEGORIES)
    numpyro.sample("x", dist.Categorical(logits=logits).to_event(1), obs=x)


def answers():
    rng = np.random.default_rng(0)
    scores = rng.normal(MIDDLE, 1.2, (ROWS, ITEMS)) + rng.normal(0, 0.5, (ROWS, 1))
    return np.clip(scores.round(), 0, CATEGORIES - 1).astype(int)


def ordinal_fit(model):
    return f"{timed(fit, model, answers(), eta=1)[0]:.1f}"


def fit_and_predict(side, coupling):
    q = gb.families.Ising(coupling, 0.0, gb.families.lattice(side, side))
    spins = np.asarray(jax.jit(q.sample)(jax.random.key(0)))
    seconds, result = timed(fit, partial(fields.ising, side=side), spins, eta=gb.Sandwich())
    return f"{seconds:.1f} | {timed(result.predict, spins)[0]:.1f}"


if __name__ == "__main__":
    print(f"| {ROWS:,} rows of {ITEMS} ordinal items | seconds |\n|---|---|")
    for model in (generic, by_hand):
        print(f"| {model.__name__} | {fresh(ordinal_fit, model)} |", flush=True)
    print("\n| Ising field | coupling | fit | predict |\n|---|---|---|---|")
    for side, coupling in FIELDS:
        times = fresh(fit_and_predict, side, coupling)
        print(f"| {side} × {side} | {coupling} | {times} |", flush=True)
