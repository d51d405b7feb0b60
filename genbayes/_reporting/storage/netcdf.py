"""A fit as a netCDF file: ArviZ's groups, the checks, and a JSON manifest of everything else."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from genbayes._checks.findings import CHECKS, Findings
from genbayes._checks.record import Record, Saved
from genbayes._rates.selector import Selector
from genbayes._reporting.conversion import Export
from genbayes._reporting.storage import integrity
from genbayes._reporting.storage.encoding import decoded, encoded
from genbayes._sampling.engine import Engine

FORMAT_VERSION = 1
_PLAIN_FIELDS = ("model", "kind", "rows", "rate", "eta", "seed", "parameters", "notices", "dims")
# Every file of format 1 has these groups. It may lack a check that was added since.
_FIRST_CHECKS = ("width", "influence", "power_scaling", "replicates")
_BACKEND: Any = "h5netcdf"
# Seconds reach any date. xarray takes a finer unit for dates that need one.
_DATES = xr.coders.CFDatetimeCoder(time_unit="s")
# What the libraries raise on meeting damage in a file that has no checksum.
_DAMAGE = (OSError, ValueError, LookupError, RuntimeError, TypeError, AttributeError, OverflowError)


def write(path: Path, findings: Findings) -> None:
    record, source = findings.record, findings.source
    checks = {name: findings.check(name) for name in CHECKS}
    export = Export(record, source.observed)
    manifest = {
        **{field: getattr(record, field) for field in _PLAIN_FIELDS},
        # JSON turns the names of sites into text where they are keys, so these must be text too.
        "parameters": list(map(str, record.parameters)),
        "dims": {site: list(map(str, axes)) for site, axes in record.dims.items()},
        "posterior": {site: export.variables[site] for site in record.samples},
        "observed_data": {site: export.variables[site] for site in source.observed},
        "notices": findings.notices,
        "engine": record.engine.__name__,
        "versions": source.versions,
    }
    root = xr.Dataset(attrs={"genbayes_format": FORMAT_VERSION, "manifest": json.dumps(manifest)})
    root.attrs[integrity.MARKER] = integrity.MARKER_TEXT
    groups = {"/": root, **export.groups(), "selection": record.selection, **checks}
    tree = xr.DataTree.from_dict({name: encoded(group) for name, group in groups.items()})
    # Draws hardly compress, but the quantiles of few or discrete observations repeat.
    encoding = {"/replicates": {name: {"zlib": True} for name in checks["replicates"]}}
    # HDF5 crashes the interpreter after a failed write, so it never meets the disk.
    image = io.BytesIO()
    tree.to_netcdf(image, engine=_BACKEND, encoding=encoding)
    with path.open("wb") as file:
        file.writelines([image.getbuffer(), integrity.seal_of(image.getbuffer())])


def _kind_named(base: type, name: str) -> Any:
    """The subclass that a file names. If none is known here, the base says what little it can."""
    for kind in (kinds := [base]):
        kinds += kind.__subclasses__()
    return next((kind for kind in kinds if kind.__name__.lower() == name.lower()), base)


def _unpack(groups: dict[str, xr.Dataset]) -> Findings:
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
        selector=_kind_named(Selector, manifest["rate"].partition("(")[0]),
        # Files from before there was a choice of engines name none.
        engine=_kind_named(Engine, manifest.get("engine", "Nuts")),
        statistics={str(name): x.values for name, x in groups["sample_stats"].items()},
        selection=groups["selection"],
        coords=coords,
    )
    values = {site: array.values for site, array in observed.items()}
    checks = {name: groups[name] for name in CHECKS if name in groups or name in _FIRST_CHECKS}
    return Findings(record, Saved(values, checks, manifest["versions"]))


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


def _parse(path: Path) -> xr.DataTree:
    refusal = ValueError(
        f"{path} is not whole as fit.save wrote it: it is truncated, damaged, edited or of another "
        "kind. Copy it again, or write it anew with fit.save. If you edited it, open it with "
        "arviz.from_netcdf or xarray.open_datatree."
    )
    content = path.read_bytes()
    if not integrity.is_whole(content):
        raise refusal
    try:
        return xr.load_datatree(io.BytesIO(content), engine=_BACKEND, decode_times=_DATES)
    except _DAMAGE as error:
        raise refusal from error


def read(path: Path) -> Findings:
    tree = _parse(path)
    _check_version(path, tree.attrs.get("genbayes_format"))
    try:
        return _unpack({node.name or "": decoded(node.to_dataset()) for node in tree.subtree})
    except _DAMAGE as error:
        raise ValueError(
            f"{path} was written by fit.save, but a part is missing or altered ({error}). Write "
            "it anew, or open what is left with xarray.open_datatree."
        ) from error
