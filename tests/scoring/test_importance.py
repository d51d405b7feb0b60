import numpy as np
import pytest
from scipy.special import softmax

from genbayes._scoring.importance import pareto_smooth


def test_pareto_k_is_the_shape_of_the_weights_tail():
    _, k = pareto_smooth(np.random.default_rng(0).exponential(0.6, 100_000))
    # The estimate's error is (1 + k) / √m, for the m = 3 √n largest weights.
    assert k == pytest.approx(0.6, abs=4 * 1.6 / 30)


@pytest.mark.parametrize(("step", "k"), [(0.0, 0), (1e-3, 0), (1.0, np.inf)])
def test_weights_that_are_nearly_all_tied_are_left_as_they_are(step, k):
    log_weights = np.concatenate([np.zeros(3990), step * np.arange(10)])
    smoothed, found = pareto_smooth(log_weights)
    np.testing.assert_allclose(np.exp(smoothed), softmax(log_weights))
    assert found == k
