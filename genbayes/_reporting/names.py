"""Names for sites and axes that ArviZ, xarray and netCDF all accept."""

import re
from collections.abc import Iterable

from genbayes._checks.record import Record

SAMPLE_DIMS = ["chain", "draw"]
_LONGEST = 60


def _legal(name: str) -> str:
    # A DataTree reads "/", which `scope` puts in names, as a path. The other rules are netCDF's.
    text = "".join(c if c.isprintable() else "_" for c in str(name).replace("/", "."))
    # Readers drop netCDF's own prefix from any name that holds it.
    text = text.replace("_nc4_non_coord_", "_nc4-non-coord_")
    return re.sub(r"^(?!\w)| $", "_", text[:_LONGEST])


def distinct[Key](names: dict[Key, str], taken: Iterable[str] = ()) -> dict[Key, str]:
    """A legal form of each name, with underscores added until no two are the same."""
    # "sample" is what ArviZ calls the chains and draws once it has stacked them.
    used, found = {*SAMPLE_DIMS, "sample", *taken}, {}
    # Names that are legal as they stand have the first claim.
    for key, name in sorted(names.items(), key=lambda item: _legal(item[1]) != item[1]):
        found[key] = _legal(name)
        while found[key] in used:
            found[key] += "_"
        used.add(found[key])
    return {key: found[key] for key in names}


def exported_names(
    record: Record, shapes: dict[str, tuple[int, ...]]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The name of each site's variable, and of each of its axes.

    Axes share a name only if they have one length, and never within a site.
    """
    variables = distinct({site: site for site in shapes})
    keys = {}
    for site, shape in shapes.items():
        dims = record.dims[site]
        keys[site] = [(dim, shape[i], dims[:i].count(dim)) for i, dim in enumerate(dims)]
    axes = distinct({key: key[0] for site in shapes for key in keys[site]}, variables.values())
    return variables, {site: [axes[key] for key in keys[site]] for site in shapes}
