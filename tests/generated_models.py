"""Small models put together at random from NumPyro's parts, and their comparison with NumPyro."""

from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import strategies as st
from jax import lax
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from numpyro.infer.util import potential_energy

import genbayes as gb
from genbayes._compiling import blocks, quadratic, subsets, totals
from genbayes._compiling.indexing import check_ranges
from genbayes._model.call import Call
from genbayes._model.predicting.prediction import predict
from genbayes._model.weighting.objective import Weighting
from tests.models import target_of

ROWS, NEW_ROWS, GROUPS = 37, 5, 3
LAST_CODE = {"right": GROUPS - 1, "from one": GROUPS, "missing": -1}


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal(0, 1).expand(shape))


def group_effects(look_up, centred=1.0):
    def term(df):
        sd = numpyro.sample("sd", dist.HalfNormal(1))
        with (
            numpyro.plate("groups", GROUPS),
            handlers.reparam(config={"u": LocScaleReparam(centred)}),
        ):
            effects = numpyro.sample("u", dist.Normal(0, sd))
        return look_up(effects, df.group.to_numpy())

    return term


def standardised(df):
    X = df[["x", "w"]]
    return ((X - X.mean()) / X.std()).to_numpy() @ normal("b", 2)


def shares(df):
    upper = numpyro.sample("upper", dist.LogNormal())
    weights = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
    return numpyro.sample("total", dist.Uniform(0, upper)) * (df[["x", "w"]].values @ weights)


def phase(df):
    with handlers.reparam(config={"angle": CircularReparam()}):
        return jnp.cos(df.x.values - numpyro.sample("angle", dist.VonMises(0, 2)))


def recursion(df):
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    return lax.scan(lambda c, x: (rho * c + x,) * 2, 0.0, df.x.values)[1]


def switch(_):
    branches = (lambda _, sd=sd: numpyro.sample("jump", dist.Laplace(0, sd)) for sd in (1.0, 2.0))
    return cond(normal("test") > 0, *branches, None)


def walk(reverse, switches):
    def term(df):
        def step(level, wide):
            def move(sd):
                return numpyro.sample(f"level {reverse} {switches}", dist.Normal(level, sd))

            new = (
                cond(wide, lambda _: move(2.0), lambda _: move(0.5), None) if switches else move(1)
            )
            return new, new

        return scan(step, 0.0, jnp.array([True, False, True]), reverse=reverse)[1][df.group.values]

    return term


TERMS = {
    "intercept": lambda df: normal("a"),
    "matrix": lambda df: df[["w", "x"]].to_numpy() @ normal("b", 2),
    "column": lambda df: normal("b") * (df.x.clip(lower=0) * df.w + (df.label == "b")).values,
    "standardised": standardised,
    "shares": shares,
    "phase": phase,
    "index": group_effects(lambda u, g: u[g]),
    "take": group_effects(jnp.take, 0.0),
    "vmap": group_effects(lambda u, g: jax.vmap(lambda i: u[i])(g), 0.5),
    "checkpoint": group_effects(lambda u, g: jax.checkpoint(lambda u: u[g])(u), 0.0),
    "loop": group_effects(lambda u, g: lax.map(lambda i: u[i], g)),
    "cumulative": lambda df: jnp.cumsum(normal("b") * df.x.values) / 5,
    "recursion": recursion,
    "cond": switch,
    "scan": walk(False, False),
    "reverse scan": walk(True, False),
    "cond in scan": walk(False, True),
    "param": lambda df: numpyro.param("p", 0.5),
}
FLOWS = {"cond", "scan", "reverse scan", "cond in scan"}
INDEXED = {"index", "take", "vmap", "checkpoint", "loop", *FLOWS} - {"cond"}

# These derivatives are wrong on purpose, so that one which is ignored shows.
forward = jax.custom_jvp(lambda x: jnp.tanh(x))
forward.defjvps(lambda tangent, _, x: 0.7 * tangent * jnp.cos(x))
backward = jax.custom_vjp(lambda x: jnp.tanh(x))
backward.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (0.7 * g * jnp.cos(x),))
LINKS = {
    "identity": lambda x: x,
    "softplus": jax.nn.softplus,
    "custom_jvp": forward,
    "custom_vjp": backward,
    "jit": jax.jit(lambda x: x / 2),
}
SITES = {
    "normal": lambda m, y: numpyro.sample("y", dist.Normal(m, 2), obs=y),
    "student": lambda m, y: numpyro.sample("y", dist.StudentT(4, m), obs=y),
    "poisson": lambda m, y: numpyro.sample("y", dist.Poisson(jnp.exp(m / 4)), obs=y),
    "binomial": lambda m, y: numpyro.sample("y", dist.Binomial(3, logits=m), obs=y),
    "squared": lambda m, y: gb.loss_factor("y", gb.losses.Squared(), m, obs=y),
    "pinball": lambda m, y: gb.loss_factor("y", gb.losses.Pinball(0.3), m, obs=y),
    "hyvarinen": lambda m, y: gb.score_factor("y", gb.rules.Hyvarinen(), dist.Normal(m), obs=y),
}


@dataclass(frozen=True)
class Recipe:
    terms: tuple
    link: str
    site: str
    rows: str
    is_masked: bool
    is_scaled: bool
    repeats: bool
    codes: str
    seed: int

    def __call__(self, df, weights=None):
        """The model. NumPyro is given the row weights that genbayes applies from outside."""
        # NumPyro cannot substitute values into a `scan` or a `cond` that is under a `scope`.
        parts = [(TERMS[t] if t in FLOWS else handlers.scope(TERMS[t], t))(df) for t in self.terms]
        mean = numpyro.deterministic("mean", LINKS[self.link](sum(parts) + np.zeros(len(df))))
        y = df.y.to_numpy() if "y" in df else None
        with ExitStack() as stack:
            if self.rows == "plate":
                stack.enter_context(numpyro.plate("rows", len(df)))
            if self.is_masked:
                stack.enter_context(handlers.mask(mask=df.x.to_numpy() < 0.9))
            if self.is_scaled:
                stack.enter_context(handlers.scale(scale=1 + df.w.to_numpy() ** 2))
            if weights is not None:
                stack.enter_context(handlers.scale(scale=weights))
            if self.rows == "scan":
                scan(lambda _, row: (None, SITES[self.site](*row)), None, (mean, y))
            else:
                SITES[self.site](mean, y)

    def data(self, rows, rng):
        x, w = rng.normal(size=(2, rows))
        group = rng.permutation(rows) % GROUPS
        df = pd.DataFrame({"x": x, "w": w, "group": group, "y": rng.integers(4, size=rows)})
        df["label"] = np.array(list("ab"))[group % 2]
        return df.iloc[rng.permutation(rows) % 5] if self.repeats else df

    @property
    def refusal(self):
        if "param" in self.terms:
            return "numpyro.param"
        return "out of bounds" if self.codes != "right" and INDEXED & set(self.terms) else None


def rarely(usual, *others):
    return st.sampled_from([usual] * 8 * len(others) + list(others))


USUAL_TERMS = st.sampled_from([name for name in TERMS if name != "param"] * 4 + ["param"])
recipes = st.builds(
    Recipe,
    terms=st.lists(USUAL_TERMS, min_size=1, max_size=3, unique=True).map(tuple),
    link=st.sampled_from(["identity", *LINKS]),
    site=st.sampled_from(list(SITES)),
    rows=st.sampled_from(["plate", "bare", "plate", "bare", "scan"]),
    is_masked=st.booleans(),
    is_scaled=st.booleans(),
    repeats=st.booleans(),
    codes=rarely("right", "from one", "missing"),
    seed=st.integers(0, 2**32),
)

# The settings that make each short cut apply to so few rows.
SHORT_CUTS = {
    "quadratic form": (
        quadratic,
        {"MIN_ENTRIES": 0, "_ENTRIES_PER_PRODUCT": 0, "_MAX_FEATURES": 30},
    ),
    "fewer rows": (subsets, {"_FEWEST_ROWS": 5}),
    "blocks": (blocks, {"_ROWS": 8, "MANY_ROWS": 16}),
}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)


def compare_totals(recipe, df, target, z, rng):
    """Compare the log density and its gradient, and return the short cuts that were taken."""
    # Most rows get no weight, unless they repeat, so that a quarter of them can stand for all.
    weights = rng.uniform(0.5, 2, ROWS) * (recipe.repeats | (rng.permutation(ROWS) < 8))
    free = {site.name: z[site.span].reshape(site.shape) for site in target.latents}
    reference = jax.value_and_grad(
        lambda p: potential_energy(recipe, (df, 1e-300 + weights), {}, p)
    )
    value, slopes = reference(free)
    exact = np.hstack([value, *(slopes[name].ravel() for name in free)])
    assert_close(np.hstack(target.objective(Weighting(weights))(z)), exact)
    prior = np.hstack(target.objective(Weighting(0 * weights))(z))

    taken = []
    for name, (module, settings) in SHORT_CUTS.items():
        with patch.multiple(module, **settings):
            clear_analyses()
            traced, bound = target.with_fields({}).fastest_total(weights, np.stack([z / 2, z]))
            if not (isinstance(bound, jax.Array) and len(bound) == ROWS):
                assert_close(np.hstack(totals.evaluated(traced, bound, z, z)[:2]) + prior, exact)
                taken.append(name)
        clear_analyses()
    return taken


def clear_analyses():
    quadratic.split.cache_clear()
    blocks.total_in_blocks.cache_clear()


def compare_predictions(recipe, target, z, rng):
    new = recipe.data(NEW_ROWS, rng).drop(columns="y")
    draws = target.constrain(np.stack([z, -z]), deterministic=False)
    call = Call.of(recipe, (new[new.columns[::-1]],), None, None)
    if "standardised" in recipe.terms:
        with pytest.raises(ValueError, match="depends on which other rows"):
            predict(target, call, draws, rng)
        return "prediction refused"
    ours = predict(target, call, draws, rng)
    # Random draws cannot be compared, so NumPyro is spared them.
    is_loss = recipe.site in ("squared", "pinball")
    theirs = Predictive(recipe, draws, parallel=True)
    theirs = theirs(jax.random.key(0), new if is_loss else new.assign(y=0))
    assert_close(ours["mean"], theirs["mean"])
    assert ours["y"].shape == (2, NEW_ROWS)
    if is_loss:
        assert_close(ours["y"], theirs["y"])
    return "prediction"


def compare_with_numpyro(recipe):
    """Check one model, and say what was compared or refused."""
    rng = np.random.default_rng(recipe.seed)
    df = recipe.data(ROWS, rng)
    df = df.assign(group=np.where(df.group == df.group.max(), LAST_CODE[recipe.codes], df.group))

    def checked():
        target = target_of(recipe, df)
        check_ranges(target.traced, z := rng.uniform(-1, 1, target.size))
        return target, z

    with jax.enable_x64():
        if recipe.refusal:
            with pytest.raises(ValueError, match=recipe.refusal):
                checked()
            return ["model refused"]
        target, z = checked()
        taken = compare_totals(recipe, df, target, z, rng)
        return ["plain sum", *taken, compare_predictions(recipe, target, z, rng)]
