"""Following advice. A case is a call, the words that it must bring about, and their cures."""

import re
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import genbayes as gb
from tests.models import fit

brief = partial(fit, num_chains=1, num_warmup=100, num_samples=100)


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def says(result, words):
    return any(re.search(words, notice) for notice in result.notices)


def numbers_in(result):
    if isinstance(result, gb.Fit):
        return result.get_samples()
    if isinstance(result, Figure):
        return [axes.dataLim.size for axes in result.axes if axes.has_data()]
    if isinstance(result, pd.DataFrame):
        return dict(result)
    for name in ("pointwise", "params", "expected_loss"):
        if hasattr(result, name):
            return getattr(result, name)
    return result


def assert_cured(call, words, *cures):
    """The call is refused, and each cure gives finite numbers.

    A cure is a dict of changes to the call's arguments, or another call to make in its place.
    """
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        call()
    assert cures
    for cure in cures:
        arrays = jax.tree.leaves(numbers_in(cure() if callable(cure) else call(**cure)))
        assert arrays
        assert all(np.size(array) and np.isfinite(array).all() for array in arrays)
