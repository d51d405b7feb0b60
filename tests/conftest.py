import jax
import pytest
from hypothesis import settings

# This imports genbayes before any test module imports ArviZ and then NumPyro.
from tests.models import VERBS

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=15, database=None)
settings.load_profile("quick")


@pytest.fixture
def float64():
    """Double precision, for tests that call JAX code outside a verb."""
    with jax.enable_x64():
        yield


@pytest.fixture(params=VERBS)
def verb(request):
    return VERBS[request.param]
