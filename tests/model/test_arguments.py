import copy
import pickle
from functools import partial

import jax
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
from genbayes._model.call import Call
from tests.models import fit, prequential, terms_at

pytestmark = pytest.mark.slow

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


def as_pandas_and_as_a_model_sees_it(function, data):
    """What `function` gives on the data themselves, and what it gives inside a model."""
    exact = np.asarray(function(copy.deepcopy(data)), float)

    def model(data):
        prediction = jnp.ravel(numpyro.sample("b", dist.Normal()) * function(data))
        gb.loss_factor("y", lambda act, obs: act + obs, prediction, obs=np.zeros(exact.size))

    return exact.ravel(), terms_at(model, 1, data)


FRAME = pd.DataFrame(
    {
        "age": [31.0, 45, 52, 28, 67, 39],
        "dose": [1, 4, 2, 8, 5, 7],
        "gap": [1.0, np.nan, 4, 2, 8, 3],
        "arm": pd.Categorical(list("bacbca"), list("cba")),
        "day": pd.date_range("2020-01-30", periods=6),
        "sick": [True, False, True, True, False, False],
    },
    index=SHUFFLED,
)


def standardised(X):
    return (X - X.mean()) / X.std()


def with_a_new_column(df):
    df["dose"] -= 1
    df["ratio"] = df.age / (1 + df.dose)
    df.loc[df.sick, "ratio"] = 0
    return df.ratio


@pytest.mark.parametrize(
    "function",
    [
        lambda df: standardised(df[["age", "dose"]]),
        lambda df: standardised(df.age),
        lambda df: standardised(np.log(df.dose)[1:]),
        lambda df: standardised(df.dose.astype(float).clip(2, 6)),
        lambda df: np.std(df.gap) + np.mean(df.gap) + df.gap.var() + df.gap.max() * df.age,
        lambda df: df.gap.cumsum().fillna(df.gap.median()),
        lambda df: df[["age", "gap"]].sum(axis=1) + df[["age", "gap"]].sum()["gap"],
        lambda df: df[["age", "dose"]] / df[["dose", "age"]].max(),
        lambda df: np.log(df[["age", "dose"]]).T,
        lambda df: df[["age", "dose"]] @ np.array([2.0, 3]),
        lambda df: df.age - df.groupby("arm", observed=True).age.transform("mean"),
        lambda df: df.groupby("dose").age.mean()[df.dose],
        lambda df: df.arm.cat.codes + df.day.dt.month + df.arm.astype(str).str.len(),
        lambda df: df.dose.astype("category").cat.codes,
        lambda df: df[df.age > 30].iloc[::-1].dose.shift(1, fill_value=0),
        lambda df: df.drop(columns=["gap", "arm", "day"]).to_numpy(),
        lambda df: np.where((df.arm == "a") | ~df.sick, df.age.rank(), df.dose.values),
        lambda df: np.column_stack([df.age, np.sort(df.dose)]).std(0),
        lambda df: pd.get_dummies(df.arm, drop_first=True).to_numpy(),
        lambda df: pd.Categorical(df.arm).codes + 10 * pd.factorize(df.arm, sort=True)[0],
        lambda df: df.arm.cat.as_ordered() > "b",
        lambda df: df.assign(z=pd.get_dummies(df.dose)[4]).z,
        lambda df: (df.day - df.day.min()) / np.timedelta64(2, "D"),
        lambda df: standardised(df.age.round(-1)) * df.age.dot(df.dose),
        with_a_new_column,
    ],
)
def test_a_frame_means_what_it_does_in_pandas(function):
    np.testing.assert_allclose(*as_pandas_and_as_a_model_sees_it(function, FRAME))


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_a_series_has_the_sd_that_its_library_gives(series):
    np.testing.assert_allclose(*as_pandas_and_as_a_model_sees_it(standardised, series(X)))


def test_a_series_is_still_an_array():
    def model(x):
        b = numpyro.sample("b", dist.Normal().expand([2]))
        prediction = (x[:, None] * b).sum(-1)[1:] + (x[1:] - x[:-1]) + x[-1] + x.mean(keepdims=True)
        gb.loss_factor("y", gb.losses.Squared(), prediction, obs=Y[1:])

    series = pd.Series(X, SHUFFLED)
    np.testing.assert_array_equal(terms_at(model, [2, 3], series), terms_at(model, [2, 3], X))
    sent = pickle.loads(pickle.dumps(Call.of(model, (series, FRAME), None, None).args))
    assert sent[0].loc[0] == series.loc[0]
    assert sent[1].arm.cat.codes.tolist() == FRAME.arm.cat.codes.tolist()


def test_a_frame_is_still_a_matrix():
    def model(X):
        b = numpyro.sample("b", dist.Normal().expand([2]))
        centred = X - X.mean(axis=0, keepdims=True)
        prediction = jax.vmap(lambda row: row @ b)(centred)[1:4] + X[np.arange(3)] @ b
        gb.loss_factor("y", gb.losses.Squared(), prediction, obs=Y[:3])

    frame = FRAME[["age", "dose"]]
    np.testing.assert_allclose(
        terms_at(model, [2, 3], frame), terms_at(model, [2, 3], frame.values)
    )


def test_columns_with_one_name_keep_their_places():
    def model(X):
        b = numpyro.sample("b", dist.Normal().expand([4]))
        gb.loss_factor("y", gb.losses.Absolute(), X @ b, obs=np.zeros(4))

    dummies = pd.concat([pd.get_dummies(list(text)) for text in ("aabb", "abab")], axis=1)
    np.testing.assert_array_equal(terms_at(model, [1, 2, 30, 40], dummies), [31, 41, 32, 42])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda df: df.age[0], "labels or positions"),
        (lambda df: df.age - df.age.sort_values(), "different orders"),
        (lambda df: df.rename(columns={"age": "size"}).size, "both a column"),
        (lambda df: df.gap.dropna(inplace=True), "assign the result"),
        (lambda df: df.reshape(-1), "no column 'reshape'.*to_numpy"),
        (lambda df: df[["age", "arm"]], r"\['arm'\] are not numbers"),
    ],
)
def test_what_a_frame_leaves_in_doubt_is_refused(function, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        terms_at(lambda df: numpyro.sample("b", dist.Normal()) * function(df), 0, FRAME)


@pytest.mark.parametrize(
    "labels", [["treated", "control", "other"], ["treated", "control", "control"]]
)
@pytest.mark.parametrize("last", [None, np.nan, pd.NA, "last"])
def test_a_list_of_text_compares_each_label_and_keeps_its_gaps(labels, last):
    def model(labels):
        effect = numpyro.sample("b", dist.Normal()) * (labels == "treated")
        gb.loss_factor("y", gb.losses.Absolute(), effect + pd.isna(labels), obs=np.zeros(4))

    exact = [5, 0, 0, not isinstance(last, str)]
    np.testing.assert_array_equal(terms_at(model, 5, [*labels, last]), exact)


def test_a_gap_in_a_list_of_cluster_labels_is_named():
    with pytest.raises(ValueError, match="missing in row 2"):
        gb.estimate(line, X, Y, dependence=gb.Clusters(["a", "b", np.nan, "a", "b", "c"]))
