import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics

from genbayes import losses

PREDICTION = np.array([0.5, -1.5, 3.0, 1.0])
LABELS = np.array([1, 0, 0, 1])
ALL = [
    losses.Squared(),
    losses.Absolute(),
    losses.Pinball(0.3),
    losses.Expectile(0.3),
    losses.Huber(1.2),
    losses.Logistic(),
    losses.Hinge(),
]
REFERENCES = [
    metrics.mean_squared_error,
    metrics.mean_absolute_error,
    lambda y, m: metrics.mean_pinball_loss(y, m, alpha=0.3),
    lambda y, m: np.mean(np.where(y < m, 0.7, 0.3) * (y - m) ** 2),
    lambda y, m: special.huber(1.2, y - m).mean(),
    lambda y, m: metrics.log_loss(y, special.expit(m)),
    metrics.hinge_loss,
]


@pytest.mark.parametrize(("loss", "reference"), list(zip(ALL, REFERENCES, strict=True)))
def test_value_for_every_kind_of_obs(loss, reference):
    kinds = [
        *(LABELS.astype(dtype) for dtype in (float, int, bool, np.uint8)),
        LABELS.tolist(),
        pd.Series(LABELS, index=[3, 1, 0, 2], dtype="Int64"),
    ]
    results = [loss(PREDICTION, obs) for obs in kinds] + [jax.jit(loss)(PREDICTION, kinds[3])]
    np.testing.assert_allclose(np.mean(results, axis=1), reference(LABELS, PREDICTION))


@pytest.mark.parametrize("loss", [losses.Logistic(), losses.Hinge()])
def test_labels(loss):
    np.testing.assert_array_equal(loss(PREDICTION, LABELS), loss(PREDICTION, 2 * LABELS - 1))
    for bad in ([1, 2, 2, 1], [-1, 0, 1, 1]):
        with pytest.raises(ValueError, match="labels 0/1 or ±1"):
            loss(PREDICTION, bad)
    traced = jax.jit(loss)(PREDICTION, LABELS + 1)
    np.testing.assert_array_equal(np.isnan(traced), LABELS == 1)


def test_slope_at_a_kink_is_midway():
    assert jax.grad(losses.Absolute())(1.0, 1.0) == 0
    assert jax.grad(losses.Pinball(0.75))(1.0, 1.0) == -0.25


def test_several_quantiles_at_once():
    result = losses.Pinball(np.array([0.25, 0.75]))(np.zeros(2), [[4], [-4]])
    np.testing.assert_array_equal(result, [[1, 3], [3, 1]])


@pytest.mark.parametrize(
    ("loss", "setting"), [(losses.Pinball, 50), (losses.Expectile, 0), (losses.Huber, np.nan)]
)
def test_bad_setting(loss, setting):
    with pytest.raises(ValueError, match="strictly"):
        loss(setting)
