"""The report says how eta was chosen in the selector's own words, for a loaded fit too."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import xarray as xr

import genbayes as gb
from genbayes._rates.selector import Choice, Selector
from tests.models import TOY_DATA, fit, toy


@dataclass(frozen=True)
class Halving(Selector):
    def _choose(self, problem, rng):
        return Choice(0.5, xr.Dataset({"n": problem.design.num_units}))

    @classmethod
    def _explanation(cls, evidence):
        return f"Each of the {evidence['n'].item()} rows counts for <half>."


class Inherited(Halving):
    pass


def page_of(result, folder):
    result.report(folder / "fit.html")
    return (folder / "fit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("selector", [Halving(), Inherited()], ids=repr)
def test_a_new_selector_explains_itself(tmp_path, selector):
    result = fit(toy, TOY_DATA, eta=selector, num_samples=20)
    result.save(tmp_path / "fit.nc")
    for either in (result, gb.load(tmp_path / "fit.nc")):
        page = page_of(either, tmp_path)
        assert "Each of the 3 rows counts for &lt;half&gt;." in page
        assert "was fixed" not in page


def test_a_fixed_rate_is_still_called_fixed_once_loaded(tmp_path):
    fit(toy, TOY_DATA, eta=0.5, num_samples=20).save(tmp_path / "fit.nc")
    assert "eta = 0.5, fixed" in str(gb.load(tmp_path / "fit.nc"))


def test_a_file_of_the_first_release_still_explains_its_rate_and_its_sampler(tmp_path):
    page = page_of(gb.load(Path(__file__).with_name("format-1.nc")), tmp_path)
    assert "trusts the model to the resolution of α = 3" in page
    assert "acceptance rate" in page
