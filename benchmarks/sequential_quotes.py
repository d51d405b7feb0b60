"""Parry's question: how fast do plug-in and sequential quotes approach the truth, under each rule?

Prints n · E KL(truth, quote) beside the F/(2G) of theory. Where the sequential quote has no finite
total there is no KL divergence, so a second table gives the Hyvärinen divergence for one such case.

Thousands of data sets are needed, so the estimates come from each rule's estimating equation. For
one data set of each case, `gb.sequential_quote` must agree with them, and it alone decides whether
the total is finite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import optimize, special, stats

import genbayes as gb

SIZES = (20, 100, 1000)
DATA_SETS = 4000
AT_ONCE = 50


@dataclass
class Model:
    name: str
    truth: Any
    # The family twice: for genbayes, and as a log density in NumPy.
    family: Callable
    log_density: Callable
    # Σ weights · f(nodes) is the sum or integral of f.
    nodes: np.ndarray
    weights: Any = 1.0


@dataclass
class Case:
    model: Model
    rule: Any
    # The estimate from the outcomes on the last axis.
    estimate: Callable
    theory: float

    def plug_in(self, past, y):
        return self.model.log_density(y, self.estimate(past)[:, None])

    def sequential(self, past, y):
        outcomes = np.empty((len(past), len(y), past.shape[1] + 1))
        outcomes[..., :-1], outcomes[..., -1] = past[:, None], y
        return self.model.log_density(y, self.estimate(outcomes))


def mean(x):
    return x.mean(-1)


def logistic_location(influence, slope):
    """The root of Σ influence(s) with s = tanh((x − location)/2), sought from the mean."""

    def estimate(x):
        def newton_step(location):
            s = np.tanh((x - location[..., None]) / 2)
            pull, curvature = mean(influence(s)), np.maximum(mean(slope(s)), 0)
            # Adding the pull bounds the step where a small sample's score is not convex.
            return pull / (curvature + 3 * np.abs(pull))

        return optimize.newton(newton_step, mean(x), lambda at: -np.ones_like(at), tol=1e-6)

    return estimate


LAGUERRE_NODES, LAGUERRE_WEIGHTS = special.roots_laguerre(30)
NORMAL = Model("normal mean", stats.norm(), dist.Normal, stats.norm.logpdf, np.arange(-8, 8.1, 0.5))
LOGISTIC = Model(
    "logistic location",
    stats.logistic(),
    dist.Logistic,
    stats.logistic.logpdf,
    np.arange(-16.0, 17),
)
POISSON = Model(
    "Poisson mean 3",
    stats.poisson(3),
    lambda a: dist.Poisson(jnp.exp(a)),
    stats.poisson.logpmf,
    np.arange(25.0),
)
EXPONENTIAL = Model(
    "exponential rate",
    stats.expon(),
    lambda a: dist.Exponential(jnp.exp(a)),
    lambda y, rate: np.log(rate) - rate * y,
    LAGUERRE_NODES,
    LAGUERRE_WEIGHTS * np.exp(LAGUERRE_NODES),
)
CASES = [
    Case(NORMAL, gb.rules.Log(), mean, 1 / 2),
    Case(NORMAL, gb.rules.Hyvarinen(), mean, 1 / 2),
    Case(
        LOGISTIC,
        gb.rules.Log(),
        logistic_location(lambda s: s, lambda s: (1 - s * s) / 2),
        1 / 2,
    ),
    # F = 1/3. The influence has mean slope 2/15 and variance 8/105, since s is uniform: G = 7/30.
    Case(
        LOGISTIC,
        gb.rules.Hyvarinen(),
        logistic_location(lambda s: s * (1 - s * s), lambda s: (1 - 3 * s * s) * (1 - s * s) / 2),
        5 / 7,
    ),
    Case(POISSON, gb.rules.Log(), mean, 1 / 2),
    # F/G = (λ² + 4λ + 1)/(λ + 1)².
    Case(POISSON, gb.rules.DiscreteFisher(), lambda x: mean(x**2) / mean(x + 1), 11 / 16),
    Case(EXPONENTIAL, gb.rules.Log(), lambda x: 1 / mean(x), 1 / 2),
    # F = 1 and G = 1/2.
    Case(EXPONENTIAL, gb.rules.Hyvarinen(), lambda x: 2 * mean(x) / mean(x**2), 1),
]


def kullback_leibler(case, quote, past):
    model = case.model
    log_truth = getattr(model.truth, "logpdf", None) or model.truth.logpmf
    masses = (
        special.softmax(log_density + np.log(model.weights), axis=-1)
        for log_density in (log_truth(model.nodes), quote(past, model.nodes))
    )
    return special.rel_entr(*masses).sum(-1)


def hyvarinen_divergence(case, quote, past):
    """½ E y²(∂ log quote − ∂ log truth)², for the exponential truth."""
    y, step = LAGUERRE_NODES, 1e-5
    slope = (quote(past, y + step) - quote(past, y - step)) / (2 * step)
    return (y * (slope + 1)) ** 2 @ LAGUERRE_WEIGHTS / 2


def has_finite_total(case):
    """What genbayes finds, once its quote has been checked against this script's."""
    past = case.model.truth.rvs((1, SIZES[0]), random_state=0).astype(float)
    quote = gb.sequential_quote(case.model.family, past[0], start=0.0, rule=case.rule)
    finite, y = isinstance(quote, dist.Distribution), np.arange(1.0, 6)
    found = quote.log_prob(y) if finite else quote.log_density(y)
    np.testing.assert_allclose(np.diff(found), np.diff(case.sequential(past, y)[0]), atol=1e-4)
    return finite


def row(case, divergence, n, theory, with_sequential):
    # One seed for all rules, so that they meet the same data.
    data = case.model.truth.rvs((DATA_SETS, n), random_state=np.random.default_rng(n))
    batches = np.split(data.astype(float), DATA_SETS // AT_ONCE)

    def scaled(quote):
        return n * np.concatenate([divergence(case, quote, past) for past in batches])

    def cell(values):
        return f"{values.mean():.3f} ± {stats.sem(values):.3f}"

    plug_in = scaled(case.plug_in)
    cells = [case.model.name, f"`{case.rule!r}`", str(n), f"{theory:.3f}", cell(plug_in)]
    if with_sequential:
        sequential = scaled(case.sequential)
        gaps = sequential - plug_in
        cells += [cell(sequential), f"{gaps.mean():+.4f} ± {stats.sem(gaps):.4f}"]
    else:
        cells += ["no finite total", ""]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    header = (
        "| model | rule | n | theory | plug-in | sequential | difference |\n" + "|---" * 7 + "|"
    )
    print(f"n · E KL, with standard errors over {DATA_SETS} data sets\n\n{header}")
    for case in CASES:
        finite = has_finite_total(case)
        for n in SIZES:
            row(case, kullback_leibler, n, case.theory, finite)
    print(f"\nn · E Hyvärinen divergence, which tends to 1/G here\n\n{header}")
    for case in (case for case in CASES if case.model is EXPONENTIAL):
        for n in SIZES:
            row(case, hyvarinen_divergence, n, 2 * case.theory, with_sequential=True)


if __name__ == "__main__":
    main()
