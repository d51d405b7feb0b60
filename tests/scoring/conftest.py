import jax
import pytest


@pytest.fixture(autouse=True)
def strict_double_precision(float64):
    with jax.numpy_rank_promotion("raise"):
        yield
