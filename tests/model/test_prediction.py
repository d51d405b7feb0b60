from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import Predictive

import genbayes as gb
from tests.models import TOY_DATA, fit

pytestmark = pytest.mark.slow

X = np.linspace(-3, 12, 30)
LABELS = np.array(list("abc") * 10)
EFFECTS = np.array([1.0, 5, 9] * 10)


def quickly(model, *args, **options):
    return fit(model, *args, eta=1, num_samples=20, num_warmup=20, num_chains=1, **options)


def line(transform, site="loss"):
    def model(x, y=None):
        a, b = numpyro.sample("ab", dist.Normal(0, 100).expand([2]))
        mean = a + b * transform(x)
        if site == "loss":
            gb.loss_factor("y", gb.losses.Squared(), mean, obs=y)
        elif site == "score":
            gb.score_factor("y", gb.rules.Hyvarinen(), dist.Normal(mean), obs=y)
        else:
            with numpyro.plate("rows", len(x)):
                numpyro.sample("y", dist.Bernoulli(logits=mean), obs=None if y is None else y > 5)

    return model


def standardised(x):
    return (x - x.mean()) / x.std()


@pytest.mark.parametrize(
    ("transform", "site", "held"),
    [
        (standardised, "loss", np.array),
        (standardised, "score", pd.Series),
        (standardised, "sample", list),
        (lambda x: x - jnp.median(x), "loss", jnp.array),
        (lambda x: x / x.max(), "loss", np.array),
        (lambda x: x.rank(), "loss", pd.Series),
    ],
)
def test_a_summary_of_the_rows_is_refused_on_other_rows(transform, site, held):
    result = quickly(line(transform, site), held(X), 2 * X)
    assert result.predict(held(X))["y"].shape == (20, 30)
    for new in ([1.0, 2, 13], X + 5):
        with pytest.raises(ValueError, match="depends on which other rows"):
            result.predict(held(new))


def test_a_summary_that_the_new_rows_leave_alone_is_the_fitted_one():
    result = quickly(line(lambda x: x / x.max()), X, 2 * X)
    a, b = result.get_samples()["ab"].T[..., None]
    np.testing.assert_allclose(result.predict([1.0, 2])["y"], a + b * np.array([1, 2]) / 12)


@pytest.mark.parametrize(
    "transform", [np.cumsum, lambda x: np.roll(x, 1), np.gradient, lambda x: np.arange(len(x))]
)
def test_a_series_may_read_its_neighbours(transform):
    result, new = quickly(line(transform), X, 2 * X), np.array([4.0, 1, 7, 2])
    a, b = result.get_samples()["ab"].T[..., None]
    np.testing.assert_allclose(result.predict(new)["y"], a + b * transform(new))


@pytest.mark.parametrize("held", [list, np.array, pd.Series])
@pytest.mark.parametrize("size", [None, 3])
def test_labels_keep_the_numbers_that_they_had_in_the_fit(held, size):
    def model(labels, rows, y=None):
        names, codes = np.unique(labels, return_inverse=True)
        effect = numpyro.sample("effect", dist.Normal(0, 100).expand([size or len(names)]))
        with numpyro.plate("rows", rows):
            gb.loss_factor("y", gb.losses.Squared(), effect[codes], obs=y)

    result = quickly(model, held(LABELS.tolist()), 30, EFFECTS)
    effect = result.get_samples()["effect"]
    np.testing.assert_array_equal(result.predict(held(["c"]), 1)["y"], effect[:, [2]])
    new = {"labels": held(["c", "b"]), "rows": 2}
    np.testing.assert_array_equal(result.predict(model_kwargs=new)["y"], effect[:, [2, 1]])
    for unseen in (["a", "b", "z"], ["A"]):
        with pytest.raises(ValueError, match=r"has not seen|new group"):
            result.predict(held(unseen), len(unseen))


def test_columns_and_categories_are_matched_by_name():
    def model(X, group, y=None):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([2]))
        effect = numpyro.sample("effect", dist.Normal(0, 10).expand([3]))
        gb.loss_factor("y", gb.losses.Squared(), X @ b + effect[group.cat.codes], obs=y)

    group = pd.Series(pd.Categorical(LABELS, list("cab")))
    result = quickly(model, pd.DataFrame({"u": X, "v": X**2}), group, EFFECTS)
    b, effect = (result.get_samples()[name] for name in ("b", "effect"))
    new = pd.DataFrame({"v": [1.0], "u": [50.0]}), pd.Series(["b"], dtype="category")
    np.testing.assert_allclose(result.predict(*new)["y"][:, 0], b @ [50, 1] + effect[:, 2])
    with pytest.raises(ValueError, match=r"lack the columns \['u'\]"):
        result.predict(new[0].rename(columns={"u": "w"}), new[1])


def test_a_scan_keeps_its_draws_when_an_earlier_one_is_skipped():
    def walk(name, y):
        def step(level, obs):
            level = numpyro.sample(f"{name}_level", dist.Normal(level))
            return level, numpyro.sample(name, dist.Normal(level), obs=obs)

        return scan(step, 0.0, y, 3)[0]

    def model(first, second):
        if first is not None:
            walk("first", first)
        numpyro.deterministic("last", walk("second", second))

    result = quickly(model, TOY_DATA, 10 * TOY_DATA)
    latents = {"second_level": result.get_samples()["second_level"]}
    exact = Predictive(model, latents)(jnp.zeros(2, "uint32"), None, None)["last"]
    np.testing.assert_allclose(result.predict(None, None)["last"], exact, rtol=1e-6)


@pytest.mark.parametrize("obs", [None, TOY_DATA])
def test_a_density_that_cannot_be_simulated_says_so(obs):
    def model(x):
        mean = numpyro.sample("mean", dist.Normal())
        q = gb.Unnormalized(lambda x: -((x - mean) ** 2), support=constraints.real)
        gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=x)

    with pytest.raises(ValueError, match=r"\['x'\] cannot be simulated"):
        quickly(model, TOY_DATA).predict(obs)


@dataclass
class Table:
    x: np.ndarray


def centred(x):
    return x - np.mean(x)


@pytest.mark.parametrize(
    ("transform", "fitted", "new"),
    [
        (centred, X, 9.0),
        (lambda d: centred(d["x"]), pd.DataFrame({"x": X}), {"x": [9.0, 10]}),
        (lambda d: centred(d["x"]), {"x": X}, pd.DataFrame({"x": [9.0, 10]})),
        (lambda d: centred(d.x), Table(X), Table(np.array([9.0, 10]))),
        (lambda d: centred(d[0]), np.stack([X, X]), np.ones((2, 3))),
        (lambda x: centred(x[x < 50]), np.append(X, [60, 70]), [9.0, 10]),
    ],
)
def test_a_summary_is_seen_however_the_rows_are_held(transform, fitted, new):
    with pytest.raises(ValueError, match="depends on which other rows"):
        quickly(line(transform), fitted, 2 * X).predict(new)


@pytest.mark.parametrize("transform", [np.sort, lambda x: x[x < 50]])
def test_a_model_may_sort_or_filter_its_rows(transform):
    result, new = quickly(line(transform), X, 2 * X), np.array([4.0, 60, 1])
    a, b = result.get_samples()["ab"].T[..., None]
    np.testing.assert_allclose(result.predict(new)["y"], a + b * transform(new))


def test_one_row_is_matched_like_many():
    def model(label, X, y=None):
        effect = numpyro.sample("effect", dist.Normal(0, 100).expand([3]))
        mean = effect[np.unique(label, return_inverse=True)[1]] + X @ effect[:2]
        gb.loss_factor("y", gb.losses.Squared(), mean, obs=y)

    result = quickly(model, LABELS, pd.DataFrame({"u": X, "v": X**2}), EFFECTS)
    found = result.predict("c", pd.Series({"v": 1.0, "u": 0.0}))["y"]
    np.testing.assert_allclose(found.ravel(), result.get_samples()["effect"][:, 1:].sum(1))
