"""The advice on slips in a model, its frames and its account of the rows, on the same input."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import ProjectedNormalReparam

import genbayes as gb
from tests.advice.following import assert_cured, brief, cases
from tests.models import target_of, terms_at, toy

pytestmark = pytest.mark.slow

X, Y = np.random.default_rng(0).normal(size=(2, 40))
GROUPS = np.arange(40) // 2
ROWS = np.arange(40)
SQUARED = gb.losses.Squared()
FRAME = pd.DataFrame({"x": X, "size": Y, "day": pd.date_range("2020", periods=40)}, ROWS[::-1])


def normal(name="theta", loc=0.0):
    return numpyro.sample(name, dist.Normal(loc, 10))


def row_losses(model):
    """The losses at the origin, which show that the model can be traced and run."""
    with jax.enable_x64():
        size = target_of(model).size
    return terms_at(model, np.zeros(size))


def column(read, data=FRAME):
    def model(data):
        gb.loss_factor("y", SQUARED, normal() * read(data), obs=Y)

    return terms_at(model, 1, data)


def filled_in_place(frame):
    frame.x.fillna(0, inplace=True)
    return frame.x


def nested(is_plate=False, is_flat=False):
    def step(_, y):
        return 0.0, numpyro.sample("y", dist.Normal(normal("effect")), obs=y)

    def outer(_, row):
        if not is_plate:
            return scan(step, 0.0, row)
        with numpyro.plate("inner", 4):
            return step(0.0, row)

    return row_losses(lambda: scan(step, 0.0, Y) if is_flat else scan(outer, 0.0, Y.reshape(-1, 4)))


def direction(config=()):
    def model():
        unit = numpyro.sample("unit", dist.ProjectedNormal(np.zeros(2)))
        numpyro.sample("y", dist.Normal(unit[0]), obs=Y)

    return terms_at(handlers.reparam(model, dict(config)), [1, 1])


def line(mean=lambda: normal() * X, weight=lambda: 1.0, verb=gb.estimate, **options):
    return verb(lambda: gb.loss_factor("y", SQUARED, mean(), obs=Y, weight=weight()), **options)


def learned():
    return numpyro.sample("weight", dist.Exponential())


def extended(weight):
    def model():
        q = gb.ExtendedLikelihood(dist.Normal(normal() * X), SQUARED, weight())
        numpyro.sample("y", q, obs=Y)

    return row_losses(model)


def root(guard):
    theta = normal()
    return jnp.where(X > 0, theta * jnp.sqrt(guard(X)), 0)


REFUSALS = {
    "a key that is a label and a position": (
        partial(column, read=lambda df: df.x[0]),
        r"\.loc.* or \.iloc",
        {"read": lambda df: df.x.loc[0]},
        {"read": lambda df: df.x.iloc[0]},
    ),
    "series in two orders": (
        partial(column, read=lambda df: df.x - df.x.sort_index()),
        r"\.loc or \.reindex, or call \.to_numpy",
        {"read": lambda df: df.x - df.x.sort_index().loc[df.index]},
        {"read": lambda df: df.x - df.x.sort_index().reindex(df.index)},
        {"read": lambda df: df.x - df.x.sort_index().to_numpy()},
    ),
    "a change in place": (
        partial(column, read=filled_in_place),
        "assign the result",
        {"read": lambda df: df.x.fillna(0)},
    ),
    "NumPy's method on a frame": (
        partial(column, read=lambda df: df[["x"]].ravel()),
        "call .to_numpy",
        {"read": lambda df: df[["x"]].to_numpy().ravel()},
    ),
    "pandas's method on an array": (
        partial(column, read=lambda x: x.map(abs), data=X),
        "Pass a series, or use NumPy",
        {"data": pd.Series(X)},
        {"read": np.abs},
    ),
    "a column named as an attribute": (
        partial(column, read=lambda df: df.size),
        r"Write \['size'\].*rename",
        {"read": lambda df: df["size"]},
        {"data": FRAME.rename(columns={"size": "width"})},
    ),
    "dates": (
        partial(column, lambda days: days, data=FRAME.day.to_numpy()),
        "array of numbers first",
        {"data": FRAME.day.dt.day.to_numpy()},
    ),
    "a point as a distribution": (
        partial(row_losses, lambda: gb.score_factor("y", gb.rules.Log(), normal() * X, obs=Y)),
        "use gb.loss_factor",
        line,
    ),
    "no parameters": (partial(line, mean=lambda: X), "Give each a prior", line),
    "nested scans": (nested, "one scan, or use a plate", {"is_flat": True}, {"is_plate": True}),
    "a latent on a sphere": (direction, "reparam", {"config": {"unit": ProjectedNormalReparam()}}),
    "a learned weight": (
        partial(line, weight=learned),
        "Fix it, let a selector choose eta.*ExtendedLikelihood",
        line,
        partial(line, verb=brief, eta=gb.InformationMatching()),
        partial(extended, learned),
    ),
    "a negative extended weight": (
        partial(extended, weight=lambda: -1.0),
        "dist.Exponential",
        {"weight": learned},
    ),
    "a NaN prior": (
        lambda median=-1.0: line(lambda: normal(loc=jnp.log(median)) * X),
        "Check its arguments for NaN",
        {"median": 1.0},
    ),
    "no data": (
        partial(gb.estimate, toy, None),
        "observations reach",
        partial(gb.estimate, toy, Y),
    ),
    "a NaN branch": (
        lambda guard=lambda x: x: line(partial(root, guard)),
        "unused branch is NaN",
        {"guard": abs},
    ),
}


# The account of the rows.


def two_sites(**options):
    def model():
        theta = normal()
        gb.loss_factor("y", SQUARED, theta, obs=Y)
        gb.loss_factor("x", SQUARED, theta, obs=X[:30])

    return gb.estimate(model, **options)


def coupled(losses, **options):
    def model():
        terms = losses(normal())
        gb.loss_factor("y", lambda act, obs: act + 0 * obs, terms, obs=np.zeros(len(terms)))

    return gb.estimate(model, **options)


def within_groups(slope):
    residuals = Y - slope * X
    return (residuals - residuals.reshape(-1, 2).mean(1)[GROUPS]) ** 2


def smoothed(slope):
    return jax.lax.scan(lambda past, new: (past / 2 + new,) * 2, 0.0, Y - slope * X)[1] ** 2


def gaps(slope):
    residuals = Y - slope * X
    return (residuals[:, None] - residuals) ** 2


def field(obs, verb=gb.estimate, **options):
    def model():
        q = gb.families.Ising(normal(), 0.0, gb.families.lattice(4, 4), rounds=5)
        gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=obs)

    return verb(model, **options)


def left_out(model):
    return gb.loo(brief(model, eta=1))


SPINS = np.random.default_rng(0).choice([-1, 1], (20, 16))
PAIRS = np.triu_indices(40, 1)
CLUSTERS = gb.Clusters(GROUPS)
BY_SITE = gb.Clusters({"y": GROUPS, "x": GROUPS[:30]})
REFUSALS |= {
    "labels as dependence": (
        partial(line, dependence=GROUPS),
        "gb.Clusters",
        {"dependence": CLUSTERS},
    ),
    "a missing label": (
        partial(line, dependence=gb.Clusters(np.r_[np.nan, GROUPS[1:]])),
        "Give every row a label",
        {"dependence": CLUSTERS},
    ),
    "labels for one site of two": (
        partial(two_sites, dependence=CLUSTERS),
        "a dict of arrays by site",
        {"dependence": BY_SITE},
    ),
    "a site with no labels": (
        partial(two_sites, dependence=gb.Clusters({"y": GROUPS})),
        "one for every site",
        {"dependence": BY_SITE},
    ),
    "fractional counts": (
        partial(line, counts=abs(X)),
        "weight= or numpyro.handlers.scale",
        partial(line, weight=lambda: abs(X)),
        lambda: gb.estimate(handlers.scale(toy, abs(X)), Y),
    ),
    "counts of a series": (
        partial(gb.estimate, toy, Y[:20], counts=[2] * 20, dependence=gb.Serial()),
        "one by one, without counts=",
        partial(gb.estimate, toy, np.repeat(Y[:20], 2), dependence=gb.Serial()),
    ),
    "rows that read their group": (
        partial(coupled, within_groups),
        "own group, pass dependence=gb.Clusters",
        {"dependence": CLUSTERS},
    ),
    "rows that read their past": (
        partial(coupled, smoothed),
        "time series, gb.Serial",
        {"dependence": gb.Serial()},
    ),
    "a sum over pairs": (
        partial(coupled, losses=lambda slope: gaps(slope).sum(1)),
        "a row for each pair",
        {"losses": lambda slope: gaps(slope)[PAIRS], "dependence": gb.Pairs(*PAIRS)},
    ),
    "dependence for a field": (
        partial(field, SPINS[0], dependence=gb.Serial()),
        "Leave out dependence=",
        {"dependence": None},
    ),
    "leaving out part of a field": (
        partial(field, obs=SPINS[0], verb=left_out),
        "several independent replicates",
        {"obs": SPINS},
    ),
}


# Predictions.


def by_group(groups, size=None, y=None):
    effects = numpyro.sample("effects", dist.Normal(np.zeros(size or groups.max() + 1)))
    gb.loss_factor("y", SQUARED, effects[groups], obs=y)


def on_columns(frame, y=None):
    gb.loss_factor("y", SQUARED, frame @ numpyro.sample("beta", dist.Normal(np.zeros(3))), obs=y)


def with_newcomers(groups, num_new=0, y=None):
    effects = numpyro.sample("effects", dist.Normal(np.zeros(2)))
    if num_new:
        effects = jnp.append(effects, numpyro.sample("new", dist.Normal(np.zeros(num_new))))
    gb.loss_factor("y", SQUARED, effects[groups], obs=y)


@cache
def two_groups(model=by_group, size=None):
    return brief(model, ROWS % 2, size, Y, eta=1)


def network(xp):
    def model():
        q = gb.families.ERGM(8, edges=normal(), triangles=0.1, sweeps=2)
        ties = xp.triu(SPINS[:8, :8] > 0, 1)
        gb.score_factor("ties", gb.rules.Pseudolikelihood(), q, obs=1 * (ties | ties.T))

    return gb.estimate(model)


REPEATED = pd.DataFrame(np.c_[X, X**2, X**3], columns=["a", "a", "b"])
REFUSALS |= {
    "a new group": (
        lambda size=None: two_groups(size=size).predict(np.array([2]), size),
        "an effect for it that no row uses.*a site that the fit does not visit",
        {"size": 3},
        lambda: two_groups(with_newcomers).predict(np.array([2]), 1),
    ),
    "another number of groups": (
        lambda size=3: two_groups(size=None).predict(np.array([0]), size),
        "Keep its size as it was in the fit",
        {"size": 2},
    ),
    "groups counted from 1": (
        lambda first=1: two_groups(with_newcomers).predict(first + np.arange(2), 0),
        "Use the fit's numbers for the groups",
        {"first": 0},
    ),
    "a network that JAX computes": (
        partial(network, xp=jnp),
        "measured by simulation.*observed as a NumPy array",
        {"xp": np},
    ),
    "repeated names in another order": (
        lambda order=(2, 0, 1): brief(on_columns, REPEATED, Y, eta=1).predict(
            REPEATED.iloc[:3, list(order)]
        ),
        "same columns in the same order",
        {"order": (0, 1, 2)},
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)
