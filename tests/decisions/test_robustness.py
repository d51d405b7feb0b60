import re

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

from genbayes import worst_case
from tests.assertions import assert_within_mcse

DRAWS = np.random.default_rng(0).normal(size=1000)


def test_normal_losses_follow_the_closed_form():
    radius = np.array([0.01, 0.1, 0.5])
    # Each column is an independent replicate, which gives the Monte Carlo error.
    result = worst_case(np.random.default_rng(1).normal(3, 2, size=(10_000, 20)), radius)
    for values, exact in [
        (result.expected_loss, 3 + 2 * np.sqrt(2 * radius)),
        (result.multiplier, np.sqrt(2 * radius) / 2),
        (result.ess, 10_000 * np.exp(-2 * radius)),
    ]:
        assert_within_mcse(values.mean(axis=1), exact, stats.sem(values, axis=1))


def test_skewed_losses_match_the_dual_problem():
    losses = np.exp(DRAWS)
    dual = optimize.minimize_scalar(
        lambda t: t * (0.1 + special.logsumexp(losses / t, b=1 / len(losses))), bounds=(0.1, 100)
    )
    result = worst_case(losses, 0.1)
    assert result.expected_loss == pytest.approx(dual.fun)
    assert result.multiplier == pytest.approx(1 / dual.x, rel=1e-4)
    assert stats.entropy(result.weights, np.ones(1000)) == pytest.approx(0.1)


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1e3), (0, 1e-200), (0, 1e200)])
def test_units_do_not_matter(shift, scale):
    moved, plain = worst_case(shift + scale * DRAWS, 0.5), worst_case(DRAWS, 0.5)
    assert (moved.expected_loss - shift) / scale == pytest.approx(plain.expected_loss)
    assert moved.multiplier * scale == pytest.approx(plain.multiplier)


def test_radius_zero_is_the_mean():
    result = worst_case(DRAWS, 0)
    assert (result.expected_loss, result.ess) == pytest.approx((DRAWS.mean(), 1000))
    assert result.multiplier == 0


def test_a_bounded_loss_saturates_at_its_bound():
    result = worst_case(DRAWS > 0, 5)
    assert (result.expected_loss, result.ess) == pytest.approx((1, (DRAWS > 0).sum()))
    assert result.multiplier == np.inf


def test_the_best_act_changes_with_the_radius():
    result = worst_case({"gamble": DRAWS, "safe": 1}, [0.1, 1])
    assert result.weights.shape == (1000, 2, 2)
    assert list(result.best_act) == ["gamble", "safe"]
    assert [line.split()[-2] for line in repr(result).splitlines()[2:]] == ["gamble", "safe"]
    assert result.to_frame().loc[1, "gamble"] == pytest.approx(worst_case(DRAWS, 1).expected_loss)


def test_tables_of_any_kind_agree():
    counts = np.random.default_rng(2).poisson(3, size=(500, 2))
    expected = worst_case(counts.astype(float), 0.1).expected_loss
    frame = pd.DataFrame(counts, columns=["a", "b"], dtype="Int64")
    for losses in [counts.tolist(), counts.astype(np.uint8), frame, dict(frame.items())]:
        np.testing.assert_allclose(worst_case(losses, 0.1).expected_loss, expected)
    assert worst_case(frame, 0.1).acts == ("a", "b")


def test_the_refusal_gives_the_largest_radius_that_works():
    with pytest.raises(ValueError, match="act 'gamble'") as refusal:
        worst_case({"safe": 1, "gamble": DRAWS}, [0.1, 6])
    largest = float(re.search(r"support is (\S+)\. ", str(refusal.value))[1])
    assert 20 <= worst_case(DRAWS, largest).ess < 21
    with pytest.raises(ValueError, match="largest radius"):
        worst_case(DRAWS, largest + 0.01)
    assert worst_case(DRAWS, 10, min_ess=1).expected_loss == DRAWS.max()


@pytest.mark.parametrize(
    ("losses", "radius", "message"),
    [
        ([], 0.1, "at least two draws"),
        (np.zeros((4, 10, 2)), 0.1, "axis of chains"),
        ([1, np.nan, 2], 0.1, "first in draw 1"),
        (pd.Series([1, 2, None], dtype="Int64"), 0.1, "first in draw 2"),
        ({"a": [1, 2], "b": [1, 2, 3]}, 0.1, "the same draws"),
        ({}, 0.1, "the same draws"),
        (DRAWS, -1, "at least 0"),
        (DRAWS, np.nan, "finite"),
        (DRAWS, [], "flat sequence"),
    ],
)
def test_bad_input_is_named(losses, radius, message):
    with pytest.raises(ValueError, match=message):
        worst_case(losses, radius)
