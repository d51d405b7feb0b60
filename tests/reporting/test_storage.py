import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import numpyro
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import genbayes as gb
from tests.assertions import assert_moments
from tests.models import TOY_DATA, fit, toy

pytestmark = pytest.mark.slow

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


@contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("write", "room"), [("save", 0), ("save", 20_000), ("report", 20_000)])
def test_a_full_disk_leaves_the_old_file_whole_and_the_fit_usable(copy, write, room):
    fit = gb.load(FORMAT_1)
    with pytest.raises(OSError, match=r"copy\.nc is left as it was"), room_for(room):
        getattr(fit, write)(copy)
    assert copy.read_bytes() == FORMAT_1.read_bytes()
    assert list(copy.parent.iterdir()) == [copy]
    fit.save(copy)
    assert repr(gb.load(copy)) == repr(fit)


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    gb.load(FORMAT_1).save(path := tmp_path_factory.mktemp("fits") / "fit.nc")
    return path.read_bytes()


def zeroed(content, start, length=512):
    length = min(length, len(content) - start)
    return content[:start] + bytes(length) + content[start + length :]


def assert_refused_unparsed(contents, path, monkeypatch):
    monkeypatch.setattr(xr, "load_datatree", lambda *_, **__: pytest.fail("HDF5 read the file."))
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            gb.load(path)


def test_any_zeroed_block_is_refused_before_it_is_parsed(sealed, copy, monkeypatch):
    starts = [*range(0, len(sealed), 512), *range(1, len(sealed), 97)]
    damaged = (zeroed(sealed, start) for start in starts)
    assert_refused_unparsed((c for c in damaged if c != sealed), copy, monkeypatch)


def test_a_file_that_loses_its_checksum_does_not_pass_for_an_old_one(sealed, copy, monkeypatch):
    end = sealed.rindex(b"\ngenbayes sha256")
    unmarked = sealed.replace(b"genbayes_checksum", bytes(17))
    cut = (sealed[:length] for length in range(end - 2, len(sealed)))
    contents = [zeroed(sealed, end), unmarked, zeroed(unmarked, end), sealed + b"\0", *cut]
    assert_refused_unparsed(contents, copy, monkeypatch)


def test_an_old_file_is_refused_for_damage_on_which_hdf5_would_hang(copy, monkeypatch):
    whole = FORMAT_1.read_bytes()
    contents = [zeroed(whole, heap.start() + 16) for heap in re.finditer(b"GCOL", whole)]
    assert contents
    assert_refused_unparsed(contents, copy, monkeypatch)


def test_an_old_file_with_dates_in_1500_loads(copy):
    tree = xr.load_datatree(FORMAT_1)
    days = np.array(["1500-01-01", "1500-01-02", "NaT"], "M8[s]")
    tree["observed_data"] = tree["observed_data"].to_dataset().assign_coords({"toy.unit": days})
    tree.to_netcdf(copy, engine="h5netcdf")
    np.testing.assert_array_equal(gb.load(copy).to_arviz().observed_data["toy.unit"], days)


def same(values, dtype=None):
    return (np.array(values, dtype),) * 2


def as_text(labels):
    return labels, [str(label) for label in labels]


LABELS = {
    "1500": same(["1500-01-01", "1500-01-02", "NaT"], "M8[D]"),
    "years": same(["-4000", "2000", "12000"], "M8[Y]"),
    "all of nanoseconds": same([1 - 2**63, 0, 2**63 - 1], "M8[ns]"),
    "all of microseconds": same([1 - 2**63, 0, 2**63 - 1], "M8[us]"),
    "steps of time": same([1, 2, 3], "M8[10s]"),
    "a missing date": same(["NaT", "2020-01-01", "2021-01-01"], "M8[ms]"),
    "no dates": same(["NaT"] * 3, "M8[ns]"),
    "durations": same([1, 10**7, "NaT"], "m8[D]"),
    "picoseconds": as_text(np.array([1, 2, 3], "M8[ps]")),
    "months": as_text(np.array([1, 2, 3], "m8[M]")),
    "zones": as_text(pd.date_range("2020", periods=3, tz="UTC")),
    "periods": as_text(pd.period_range("1500", periods=3, freq="Q")),
    "categories": (pd.Categorical([3, 1, 2]), [3, 1, 2]),
    "booleans": same([True, False, True]),
    "bytes": as_text([b"a", b"\xff", b"\0"]),
    "unsigned": same([2**64 - 1, 2**63, 0], "u8"),
    "huge": as_text([2**70, 1, 2]),
    "rounded by NumPy": as_text([2**63 + 1, 2**63 + 2, -1]),
    "half floats": same([0.5, np.inf, np.nan], "f2"),
    "none": as_text([None, 1, "a"]),
    "ragged": as_text([(1,), (1, 2), 3]),
    "odd text": same(["", "a\0b\\x", "\ud83d\ude00 😀"]),
}


def test_labels_of_every_kind_come_back_and_leave_the_file_open_to_xarray(tmp_path):
    def model(y):
        toy(y)
        numpyro.deterministic("_nc4_non_coord_y", y.astype("float16"))
        for name in LABELS:
            numpyro.deterministic(f"{name}\0", y)

    dims = {f"{name}\0": [name] for name in LABELS} | {"y": [(np.int64(1), 2)]}
    coords = {name: given for name, (given, _) in LABELS.items()}
    result = fit(model, TOY_DATA, eta=1, num_samples=10, num_chains=1, dims=dims, coords=coords)
    result.save(path := tmp_path / "fit.nc")
    gb.load(path).save(path)
    before, after = result.to_arviz().posterior, gb.load(path).to_arviz().posterior
    for name, (_, expected) in LABELS.items():
        np.testing.assert_array_equal(before[name].values, expected, name)
        np.testing.assert_array_equal(after[name].values, before[name].values, name, strict=True)
    assert gb.load(path).get_samples()["_nc4_non_coord_y"].dtype == np.float16
    plain = xr.load_datatree(path)["posterior"]
    assert plain["_nc4-non-coord_y"].dtype == np.float32
    assert plain["1500"][0] == "1500-01-01T00:00:00"
    assert plain["a missing date"][1] == np.datetime64("2020-01-01")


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
