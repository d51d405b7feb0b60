from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import genbayes as gb
from genbayes._model.building import build_target
from genbayes._model.sites import Call
from tests.models import fit, prequential, terms_at

X = np.array([0.0, 1, 1, 0, 1, 0])
Y = np.array([1.0, 0, 1, 1, 0, 1])
SHUFFLED = [4, 2, 0, 5, 1, 3]


def line(x, y):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * (2 * x - 1)), obs=y)


def results(*args, **options):
    """Something from every verb."""
    fitted = fit(line, *args, eta=gb.Sandwich(), num_samples=50, num_warmup=20, **options)
    return [
        *fitted.get_samples()["slope"],
        *fitted.predict(*args)["y"][0],
        *gb.loo(fitted).pointwise,
        *prequential(line, *args, eta=1, num_samples=64, **options).pointwise,
        gb.estimate(line, *args, **options).std_errors["slope"],
    ]


@pytest.mark.parametrize(
    "held",
    [
        lambda v: v.tolist(),
        lambda v: tuple(v.tolist()),
        lambda v: v.astype(np.float32),
        lambda v: v.astype(np.uint8),
        lambda v: v.astype(bool),
        lambda v: v.astype(object),
        np.ma.masked_invalid,
        lambda v: pd.Series(v, index=SHUFFLED),
        lambda v: pd.Series(v).astype("Int64"),
        lambda v: pd.Series(v).astype("Float32"),
        lambda v: pd.Series(v).astype("boolean"),
        lambda v: pd.Series(v).astype("category"),
        pl.Series,
        xr.DataArray,
    ],
)
def test_data_as_people_hold_it_gives_the_results_of_float_arrays(held):
    found = results(held(X), held(Y), counts=held(np.ones(6)))
    np.testing.assert_allclose(found, results(X, Y), rtol=1e-6)


TEXT = [list, np.array, pd.Series, pd.Categorical, pl.Series, partial(pd.Series, dtype="string")]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("held", TEXT)
def test_text_labels_serve_in_a_model_and_as_clusters(held):
    def model(y, *, label):
        labels, codes = np.unique(label, return_inverse=True)
        effect = numpyro.sample("effect", dist.Normal().expand([len(labels)]))
        shift = 10 * (label == "b") + 100 * (label != "b")
        gb.loss_factor("y", gb.losses.Absolute(), effect[codes] + shift, obs=y)

    label, codes = held(list("bacbca")), [1, 0, 2, 1, 2, 0]
    target = build_target(Call.of(model, (Y,), {"label": label}, None))
    exact = np.array([101, 12, 103])[codes] - Y
    np.testing.assert_allclose(next(target.terms(np.array([[1.0, 2, 3]])))[0], exact)
    by_text, by_code = (results(X, Y, dependence=gb.Clusters(each)) for each in (label, codes))
    np.testing.assert_array_equal(by_text, by_code)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "predict",
    [
        lambda df, b: b[0] * df["x"] + b[1] * df.z,
        lambda df, b: df[["x", "z"]] @ b,
        lambda df, b: df[df.x >= 0][["x", "z"]] @ b,
        lambda df, b: jnp.dot(df[["x", "z"]].to_numpy(), b),
        lambda df, b: (df[["x", "z"]] * b).sum(1),
    ],
)
def test_a_data_frame_offers_columns_and_a_matrix(frame, predict):
    def model(df):
        b = numpyro.sample("b", dist.Normal().expand([2]))
        gb.loss_factor("y", gb.losses.Squared(), predict(df, b), obs=df.y)

    df = frame({"x": X.astype(int), "z": 1 - X, "y": Y, "name": list("abcdef")})
    np.testing.assert_allclose(terms_at(model, [2, 3], df), (Y - 2 * X - 3 * (1 - X)) ** 2)


def test_models_may_call_numpy_on_their_data_and_change_it():
    def model(data):
        data["x"] -= np.median(data["x"]) + 1
        theta = numpyro.sample("theta", dist.Normal())
        gb.loss_factor("y", lambda act, obs: np.exp(obs) * act, theta * data["x"], obs=data["y"])

    x = X.copy()
    np.testing.assert_allclose(terms_at(model, 1, {"x": x, "y": list(Y)}), np.exp(Y) * (X - 1.5))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize(
    "y", [pd.Series([1, 0, None, 1, 0, 1], dtype="Int64"), np.ma.masked_array(Y, np.arange(6) == 2)]
)
def test_a_missing_value_is_named(y, verb):
    with pytest.raises(ValueError, match=r"'y'.*NaN.*row 2"):
        verb(line, X, y)


def test_indexes_that_disagree_are_ambiguous(verb):
    with pytest.raises(ValueError, match="different indexes"):
        verb(line, pd.Series(X), pd.Series(Y, index=SHUFFLED))
    with pytest.raises(ValueError, match="different indexes"):
        verb(line, X, pd.Series(Y), dependence=gb.Clusters(pd.Series(X, index=SHUFFLED)))
