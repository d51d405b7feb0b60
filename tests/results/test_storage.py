import shutil
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA, fit, toy

# Written by `fit.save` when format 1 was fixed. It is never written again.
FORMAT_1 = Path(__file__).with_name("format-1.nc")


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(FORMAT_1, tmp_path / "copy.nc")


@pytest.mark.parametrize("name", ["engel_fit", "awkward_fit"])
def test_a_loaded_fit_gives_the_same_results(name, request, tmp_path):
    fit = request.getfixturevalue(name)
    fit.save(tmp_path / "first.nc")
    gb.load(tmp_path / "first.nc").save(tmp_path / "second.nc")
    loaded = gb.load(str(tmp_path / "second.nc"))

    draws, again = fit.get_samples(True), loaded.get_samples(True)
    assert list(again) == list(draws)
    for site in draws:
        np.testing.assert_array_equal(again[site], draws[site], strict=True)
    assert (loaded.eta, loaded.notices, repr(loaded)) == (fit.eta, fit.notices, repr(fit))
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    xr.testing.assert_identical(loaded.selection, fit.selection)
    before, after = fit.to_arviz(), loaded.to_arviz()
    for group in ("posterior", "sample_stats", "observed_data"):
        xr.testing.assert_equal(after[group], before[group])


@settings(max_examples=6)
@given(
    eta=st.floats(1e-6, 1e6),
    rng_key=st.integers(0, 2**70),
    num_chains=st.integers(1, 3),
    num_samples=st.integers(1, 150),
    label=st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1),
)
def test_saving_and_loading_is_the_identity(tmp_path_factory, label, **options):
    coords = {"unit": [label * i for i in (1, 2, 3)]}
    result = fit(toy, TOY_DATA, dims={"y": ["unit"]}, coords=coords, **options)
    result.save(path := tmp_path_factory.mktemp("fits") / "fit.nc")
    loaded = gb.load(path)
    assert (loaded.eta, repr(loaded)) == (result.eta, repr(result))
    assert loaded._record.seed == options["rng_key"]
    for group in ("posterior", "sample_stats", "observed_data"):
        xr.testing.assert_equal(loaded.to_arviz()[group], result.to_arviz()[group])


def test_a_loaded_fit_gives_the_same_report(conjugate, tmp_path):
    fit = conjugate.fit(gb.SafeBayes(grid=[1, 0.5, 0.25]))
    fit.save(tmp_path / "fit.nc")
    fit.report(tmp_path / "before.html")
    gb.load(tmp_path / "fit.nc").report(tmp_path / "after.html")
    assert (tmp_path / "after.html").read_bytes() == (tmp_path / "before.html").read_bytes()


def test_a_file_in_format_1_still_loads(tmp_path):
    """θ ~ N(0, 1) and y = (1, 2, 3) ~ N(θ, 1), in the scope "toy", at eta = 0.5."""
    fit = gb.load(FORMAT_1)
    assert fit.eta == 0.5
    assert_moments(fit.get_samples(True)["toy/theta"], 1.2, 0.63246)
    assert fit.to_arviz().observed_data["toy.y"].sel({"toy.unit": "c"}) == 3
    assert any("ESS" in notice for notice in fit.notices)
    fit.report(tmp_path / "fit.html")
    assert "Predictive check" in (tmp_path / "fit.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz_.*")
def test_plain_arviz_and_xarray_open_the_file(engel_fit, tmp_path):
    engel_fit.save(path := tmp_path / "fit.nc")
    tree = xr.load_datatree(path)
    assert tree.attrs["genbayes_format"] == 1
    np.testing.assert_array_equal(tree["posterior/b"], engel_fit.get_samples(True)["b"])
    assert list(az.summary(az.from_netcdf(path)).index) == ["a", "b"]


@pytest.mark.parametrize(
    "use",
    [
        lambda fit: fit.predict([1, 2, 3]),
        lambda fit: fit.to_arviz(pointwise=True),
        lambda fit: gb.loo(fit),
        lambda fit: gb.compare({"a": fit, "b": fit}),
    ],
    ids=["predict", "pointwise", "loo", "compare"],
)
def test_what_needs_the_model_says_so(use):
    with pytest.raises(ValueError, match="needs the model"):
        use(gb.load(FORMAT_1))


def test_a_failed_save_leaves_the_old_file_whole(copy, monkeypatch):
    def fill_the_disk(tree, path, **options):
        Path(path).write_bytes(b"half a file")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        gb.load(FORMAT_1).save(copy)
    assert copy.read_bytes() == FORMAT_1.read_bytes()
    assert list(copy.parent.iterdir()) == [copy]


def test_a_fit_can_be_saved_over_the_file_that_it_came_from(copy):
    gb.load(copy).save(copy)
    assert repr(gb.load(copy)) == repr(gb.load(FORMAT_1))


def test_a_path_that_cannot_be_used_is_named(tmp_path):
    fit = gb.load(FORMAT_1)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        fit.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        fit.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        gb.load(tmp_path / "absent.nc")


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(copy, share):
    whole = copy.read_bytes()
    copy.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match="truncated"):
        gb.load(copy)


def test_a_foreign_file_is_refused(tmp_path):
    (path := tmp_path / "other.nc").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="of another kind"):
        gb.load(path)
    xr.Dataset({"x": ("i", [1.0])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="did not write it"):
        gb.load(path)


def test_a_newer_format_is_refused(copy):
    with h5py.File(copy, "a") as file:
        file.attrs["genbayes_format"] = 2
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        gb.load(copy)


def test_a_missing_group_is_named(copy):
    with h5py.File(copy, "a") as file:
        del file["width"]
    with pytest.raises(ValueError, match=r"missing.*width"):
        gb.load(copy)
