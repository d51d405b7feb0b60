"""The advice on files and figures, followed on the same input."""

from functools import cache, partial
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pytest
import xarray as xr

import genbayes as gb
from genbayes import plots
from tests.advice.following import assert_cured, brief, cases
from tests.models import prequential, toy

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=40)
# It has no checksum, so it shows the refusals that come after that one.
UNSEALED = Path(__file__).parents[1] / "reporting" / "format-1.nc"


@cache
def fitted(**options):
    return brief(toy, Y, eta=1, **options)


def test_a_path_is_mended_as_advised(tmp_path):
    folder = tmp_path / "fits"
    with pytest.raises(FileNotFoundError, match="Create it first"):
        fitted().save(folder / "fit.nc")
    folder.mkdir()
    with pytest.raises(IsADirectoryError, match="name of a file in it"):
        fitted().save(folder)
    fitted().save(folder / "fit.nc")
    assert gb.load(folder / "fit.nc").eta == 1


def test_a_truncated_file_is_written_anew(tmp_path):
    fitted().save(path := tmp_path / "fit.nc")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="write it anew"):
        gb.load(path)
    fitted().save(path)
    assert gb.load(path).eta == 1


EDITS = {
    "an edit": (True, lambda file: file.attrs.create("note", 1), "If you edited it"),
    "another writer": (False, lambda file: file.attrs.pop("genbayes_format"), "did not write it"),
    "a newer format": (False, lambda file: file.attrs.modify("genbayes_format", 2), "Upgrade"),
    "a missing part": (False, lambda file: file.pop("width"), "a part is missing"),
}


@cases(EDITS)
def test_a_refused_file_opens_with_the_readers_that_are_named(case, tmp_path):
    (is_sealed, edit, words), path = case, tmp_path / "fit.nc"
    if is_sealed:
        fitted().save(path)
    else:
        path.write_bytes(UNSEALED.read_bytes())
    with h5py.File(path, "a") as file:
        edit(file)
    with pytest.raises(ValueError, match=words) as refusal:
        gb.load(path)
    readers = {"arviz.from_netcdf": az.from_netcdf, "xarray.open_datatree": xr.open_datatree}
    named = [read for name, read in readers.items() if name in str(refusal.value)]
    assert named
    for read in named:
        tree = read(path)
        assert all(np.isfinite(draws).all() for draws in tree["posterior"].data_vars.values())
        tree.close()


def figure(plot, **options):
    return plot(fitted(**options))


@cache
def stepped(eta, start):
    return prequential(toy, Y[:10], eta=eta, start=start)


REFUSALS = {
    "few draws": (
        partial(figure, plots.energy, num_samples=4),
        "Raise num_samples",
        partial(figure, plots.energy),
    ),
    "one chain": (partial(figure, plots.ranks), "Raise num_chains to 2", {"num_chains": 2}),
    "a fixed rate": (
        partial(figure, plot=plots.selection),
        "gb.plots.sensitivity",
        {"plot": plots.sensitivity},
    ),
    "one result": (
        lambda: plots.prequential(stepped(1, 2)),
        "a dict of at least two",
        lambda: plots.prequential({"a": stepped(1, 2), "b": stepped(0.5, 2)}),
    ),
    "other steps": (
        lambda start=3: plots.prequential({"a": stepped(1, 2), "b": stepped(0.5, start)}),
        "same start=",
        {"start": 2},
    ),
    "other counts": (
        lambda counts=(2,) * 40: gb.compare({"a": fitted(), "b": fitted(counts=counts)}),
        "counts or dependence differ.*same rows, or score the output of fit.predict",
        {"counts": None},
        lambda: [
            gb.losses.Squared()(one.predict(None)["y"].mean(), -Y)
            for one in (fitted(), fitted(counts=(2,) * 40))
        ],
    ),
    "fits in a list": (
        lambda: gb.compare([fitted(), fitted(num_chains=2)]),
        "a dict of at least two",
        lambda: gb.compare({"a": fitted(), "b": fitted(num_chains=2)}),
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)


def test_data_that_are_arguments_cannot_change_under_a_predictive_check():
    world = {"y": Y.copy()}
    before = brief(lambda: toy(world["y"]), eta=1)
    again = brief(toy, world["y"], eta=1)
    world["y"] += 1
    assert_cured(
        partial(plots.predictive, before),
        "pass the data as arguments",
        partial(plots.predictive, again),
    )
