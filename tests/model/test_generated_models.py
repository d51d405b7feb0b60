import pytest
from hypothesis import given

from tests.generated_models import SHORT_CUTS, Recipe, compare_with_numpyro, recipes

pytestmark = pytest.mark.slow


@given(recipes)
def test_a_generated_model_agrees_with_numpyro_or_is_refused_by_name(recipe):
    assert compare_with_numpyro(recipe)


def test_the_comparison_reaches_every_short_cut():
    recipe = Recipe(
        ("matrix", "index"), "identity", "squared", "plate", True, True, True, "right", 0
    )
    assert compare_with_numpyro(recipe) == ["plain sum", *SHORT_CUTS, "prediction"]
