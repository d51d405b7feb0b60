import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy.signal import lfilter

import genbayes as gb
from genbayes._dependence.choices import design_of
from tests.assertions import assert_within_mcse
from tests.models import target_of, toy

pytestmark = pytest.mark.usefixtures("float64")


def design(rows, dependence=None, counts=None, model=toy):
    return design_of(target_of(model, np.zeros(rows)), dependence, counts, np.zeros(1))


def test_pairs_sum_over_the_rows_that_share_an_item():
    rng = np.random.default_rng(0)
    first, second = rng.integers(6, size=(2, 30))
    u = rng.normal(size=(30, 2))
    items = [{a, b} for a, b in zip(first, second, strict=True)]
    share = np.array([[bool(a & b) for a in items] for b in items])
    np.testing.assert_allclose(
        design(30, gb.Pairs(first, second)).variability(u, None), u.T @ share @ u
    )


def test_labels_by_site_may_be_missing_only_where_rows_are_masked():
    labels = np.array([0, 0, np.nan, 1])

    def masked(y):
        theta = numpyro.sample("theta", dist.Normal())
        with numpyro.handlers.mask(mask=np.isfinite(labels)):
            numpyro.sample("y", dist.Normal(theta), obs=y)
            numpyro.sample("w", dist.Normal(theta), obs=y)

    assert design(4, gb.Clusters({"y": labels, "w": labels}), model=masked).num_units == 2
    with pytest.raises(ValueError, match="shares its rows with another"):
        design(4, gb.Clusters({"y": np.nan_to_num(labels), "w": labels}), model=masked)
    with pytest.raises(ValueError, match="label is missing in row 2"):
        design(4, gb.Clusters({"y": labels}))


def test_the_mean_of_a_persistent_series_gets_nominal_coverage():
    noise = np.random.default_rng(0).normal(size=(1000, 600))
    serial = design(500, gb.Serial())
    covers = [
        y.sum() ** 2 < 1.96**2 * serial.variability((y - y.mean())[:, None], None)[0, 0]
        for y in lfilter([1], [1, -0.7], noise)[:, 100:]
    ]
    assert_within_mcse(np.mean(covers), 0.95, np.sqrt(0.95 * 0.05 / 1000))


INDEX = np.arange(60)
KINDS = [
    (None, None),
    (None, INDEX % 3),
    (gb.Clusters(INDEX % 20), INDEX % 3),
    (gb.Serial(), None),
    (gb.Pairs(INDEX % 6, 6 + INDEX // 6), None),
]


@pytest.mark.parametrize(("dependence", "counts"), KINDS)
def test_a_pass_and_the_folds_each_cover_every_row_once(dependence, counts):
    rows, rng = design(60, dependence, counts), np.random.default_rng(0)
    np.testing.assert_array_equal(rows.steps(rng).sum(0), rows.counts)
    folds = rows.folds(lambda: rng.normal(size=(60, 1)))
    np.testing.assert_array_equal(folds.repeats @ folds.scored, rows.counts)


@pytest.mark.parametrize(("dependence", "counts"), KINDS[:4])  # Pairs have the next test.
def test_the_bootstrap_has_the_variance_that_j_claims(dependence, counts):
    rows, rng = (
        design(60, gb.Serial(3) if dependence == gb.Serial() else dependence, counts),
        np.random.default_rng(0),
    )
    u = np.sin(INDEX * np.pi / 10)[:, None] * np.sin(INDEX * np.pi / 59)[:, None] ** 2
    u -= rows.counts @ u / rows.num_rows
    totals = rows.resample(rng, 4000, u) @ u[:, 0]
    assert_within_mcse(totals.var(), rows.variability(u, None)[0, 0], np.std(totals**2) / 4000**0.5)


def test_the_bootstrap_of_pairs_counts_a_pairs_own_noise_three_times():
    rows, rng = design(60, KINDS[4][0]), np.random.default_rng(0)
    u = rng.normal(size=(60, 1)) + (INDEX % 6)[:, None]
    u -= u.mean()
    totals = rows.resample(rng, 40_000, u) @ u[:, 0]
    # The factorial moments of 16 draws from 16 items give the variance exactly.
    two, three = np.cumprod(1 - np.arange(1, 3) / 16)
    own, shared = np.sum(u**2), rows.variability(u, None)[0, 0] - np.sum(u**2)
    exact = (two + 2 * three) * own + three * shared
    assert_within_mcse(totals.var(), exact, np.std(totals**2) / 40_000**0.5)


def series(y):
    theta = numpyro.sample("theta", dist.Normal())
    scan(lambda c, obs: (c, numpyro.sample("y", dist.Normal(theta), obs=obs)), 0, y)


def test_scan_rows_are_serial_and_never_shuffled():
    rows = design(9, model=series)
    assert "time series" in str(rows)
    np.testing.assert_array_equal(rows.steps(np.random.default_rng(0)).toarray(), np.eye(9))


def test_labels_by_site_join_rows_across_sites():
    def model(y):
        toy(y)
        numpyro.sample("other", dist.Normal(), obs=np.zeros(2))

    rows = design(3, gb.Clusters({"y": ["a", "b", "b"], "other": ["c", "a"]}), model=model)
    np.testing.assert_array_equal(rows.contributions(10.0 ** np.arange(5))[0], [10001, 110, 1000])
    with pytest.raises(ValueError, match=r"no entry for the sites \['other'\]"):
        design(3, gb.Clusters({"y": [1, 2, 3]}), model=model)


@pytest.mark.parametrize(
    ("dependence", "counts", "message"),
    [
        (gb.Clusters([1, 2]), None, "each of the 3 rows"),
        (gb.Clusters({"why": [1, 2, 3]}), None, r"data sites are \['y'\]"),
        (gb.Clusters(["a", None, "b"]), None, "missing in row 1"),
        (gb.Serial(3), None, "less than the 3 rows"),
        (gb.Serial(), [1, 2, 1], "no meaning for Serial"),
        (gb.Pairs([0, 0, 1], [1, 2, 2]), [1, 2, 1], "no meaning for Pairs"),
        (None, [1, 0.5, 1], r"whole numbers.*row 1"),
        (None, [1, 1, -1], r"whole numbers.*row 2"),
        (None, [0, 0, 0], "no data"),
    ],
)
def test_an_account_of_the_rows_that_has_no_meaning_is_refused(dependence, counts, message):
    with pytest.raises(ValueError, match=message):
        design(3, dependence, counts)
