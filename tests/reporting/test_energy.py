import numpy as np
from scipy.signal import lfilter

from genbayes._sampling.nuts.health import bfmi
from tests.assertions import assert_within_mcse


def test_the_notice_fires_in_a_funnel(funnel_fit):
    (notice,) = [text for text in funnel_fit.notices if "BFMI" in text]
    assert "non-centred" in notice


def test_the_notice_is_quiet_for_a_normal_posterior(conjugate):
    assert not any("BFMI" in text for text in conjugate.fit(1).notices)


def test_bfmi_of_an_autoregression_is_twice_one_less_its_correlation():
    energy = lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=(40, 5000)))
    found = bfmi(energy)
    assert_within_mcse(found.mean(), 0.8, found.std() / np.sqrt(len(found)))
