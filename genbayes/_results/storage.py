"""A fit as a netCDF file: ArviZ's groups, the checks, and a JSON manifest of everything else."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from genbayes._results.conversion import Export, statistics_from
from genbayes._results.record import Record, Saved

FORMAT_VERSION = 1
CHECKS = ("width", "influence", "power_scaling", "replicates")
_PLAIN_FIELDS = ("model", "kind", "rows", "rate", "eta", "seed", "parameters", "notices", "dims")
_ENGINE: Any = "h5netcdf"


def write(path: Path, record: Record, saved: Saved) -> None:
    export = Export(record, saved.observed)
    manifest = {
        **{field: getattr(record, field) for field in _PLAIN_FIELDS},
        "posterior": {site: export.variables[site] for site in record.samples},
        "observed_data": {site: export.variables[site] for site in saved.observed},
        "versions": saved.versions,
    }
    root = xr.Dataset(attrs={"genbayes_format": FORMAT_VERSION, "manifest": json.dumps(manifest)})
    groups = {"/": root, **export.groups(), "selection": record.selection, **saved.checks}
    # How an earlier file stored an array need not suit this one.
    tree = xr.DataTree.from_dict({name: group.drop_encoding() for name, group in groups.items()})
    # Draws hardly compress, but the quantiles of few or discrete observations repeat.
    encoding = {"/replicates": {name: {"zlib": True} for name in saved.checks["replicates"]}}
    tree.to_netcdf(path, engine=_ENGINE, encoding=encoding)


def _unpack(groups: dict[str, xr.Dataset]) -> tuple[Record, Saved]:
    manifest = json.loads(groups[""].attrs["manifest"])
    samples, observed = (
        {site: groups[group][name] for site, name in manifest[group].items()}
        for group in ("posterior", "observed_data")
    )
    coords: dict[str, np.ndarray] = {}
    for site, array in (samples | observed).items():
        for axis, name in zip(manifest["dims"][site][::-1], array.dims[::-1], strict=False):
            labels = array[name].values
            if labels.dtype.kind != "i" or not np.array_equal(labels, np.arange(len(labels))):
                coords[axis] = labels
    record = Record(
        **{field: manifest[field] for field in _PLAIN_FIELDS},
        samples={site: array.values for site, array in samples.items()},
        statistics=statistics_from(groups["sample_stats"]),
        selection=groups["selection"],
        coords=coords,
    )
    values = {site: array.values for site, array in observed.items()}
    return record, Saved(values, {name: groups[name] for name in CHECKS}, manifest["versions"])


def _check_version(path: Path, version: Any) -> None:
    if not isinstance(version, np.integer):
        raise ValueError(
            f"{path} is a netCDF file, but fit.save did not write it. Open it with "
            "arviz.from_netcdf or xarray.open_datatree."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format version {version}, and this genbayes reads up to version "
            f"{FORMAT_VERSION}. Upgrade genbayes, or open the draws with arviz.from_netcdf."
        )


def read(path: Path) -> tuple[Record, Saved]:
    # Python opens the file, so a missing one gets the usual error, and none is left open.
    with path.open("rb") as file:
        try:
            tree = xr.load_datatree(file, engine=_ENGINE)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{path} is not a whole netCDF-4 file: it is truncated, damaged or of another "
                "kind. Copy it again, or write it anew with fit.save."
            ) from error
    _check_version(path, tree.attrs.get("genbayes_format"))
    try:
        return _unpack({node.name or "": node.to_dataset() for node in tree.subtree})
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"{path} was written by fit.save, but a part is missing or altered ({error}). Write "
            "it anew, or open what is left with xarray.open_datatree."
        ) from error
