"""A fit as ArviZ's groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from genbayes._model.dependence import Design
from genbayes._model.target import Target
from genbayes._results.record import Handle, Record

_STATISTIC_NAMES = {"accept_prob": "acceptance_rate", "num_steps": "n_steps"}


def axis_names(
    target: Target, dims: Mapping[str, Iterable[str]], coords: Mapping[str, Any]
) -> dict[str, list[str]]:
    """A name for each axis of each site: the user's, else its plate's, else ArviZ's default."""
    if unknown := set(dims) - set(target.axes):
        raise ValueError(f"dims names {sorted(unknown)}, but the sites are {list(target.axes)}.")
    names = {}
    for site, (shape, plates) in target.axes.items():
        default = [plates.get(i - len(shape), f"{site}_dim_{i}") for i in range(len(shape))]
        names[site] = list(dims.get(site, default))
        if len(names[site]) != len(shape):
            raise ValueError(f"Site '{site}' has shape {shape}, but dims gives {names[site]}.")
        for axis, size in zip(names[site], shape, strict=True):
            if axis in coords and len(coords[axis]) != size:
                raise ValueError(
                    f"coords['{axis}'] has {len(coords[axis])} labels, but that axis of site "
                    f"'{site}' has {size} entries."
                )
    return names


def _dataset(record: Record, arrays: dict[str, np.ndarray], leading: list[str]) -> xr.Dataset:
    from arviz_base import dict_to_dataset

    # A DataTree reads "/", which `scope` puts in names, as a path.
    arrays = {name.replace("/", "."): x for name, x in arrays.items()}
    dims = {n.replace("/", "."): [d.replace("/", ".") for d in v] for n, v in record.dims.items()}
    return dict_to_dataset(arrays, sample_dims=leading, dims=dims, coords=record.coords)


def _pointwise(record: Record, handle: Handle) -> dict[str, xr.Dataset]:
    target, design = handle.problem.target, handle.problem.design
    losses = np.concatenate(list(target.losses(handle.draws.flat)))
    losses = losses.reshape(*handle.draws.z.shape[:2], -1)
    is_bayes = target.is_likelihood and record.eta == 1 and handle.tempering.warp is None
    is_plain = type(design) is Design and not handle.has_counts
    is_unscaled = not any(site.is_scaled for site in target.sites)
    group, sign = ("log_likelihood", -1) if is_bayes and is_plain and is_unscaled else ("loss", 1)
    variables = {}
    for start in dict.fromkeys(site.rows.start for site in target.sites):
        sharing = [site for site in target.sites if site.rows.start == start]
        name = "+".join(site.name for site in sharing).replace("/", ".")
        kept = np.flatnonzero(design.counts[sharing[0].rows])
        variables[name] = xr.DataArray(
            sign * losses[..., start + kept],
            dims=["chain", "draw", f"{name}_row"],
            coords=[*map(np.arange, losses.shape[:2]), kept],
        )
    return {group: xr.Dataset(variables)}


def to_arviz(record: Record, handle: Handle, pointwise: bool) -> Any:
    import arviz

    target = handle.problem.target
    statistics = {_STATISTIC_NAMES.get(name, name): x for name, x in record.statistics.items()}
    statistics["lp"] = -statistics.pop("potential_energy")
    observed = zip(target.sites, target.once("observed", handle.draws.flat[0]), strict=True)
    groups = {
        "posterior": _dataset(record, record.samples, ["chain", "draw"]),
        "sample_stats": _dataset(record, statistics, ["chain", "draw"]),
        "observed_data": _dataset(record, {s.name: x for s, (x, _, _) in observed if x.size}, []),
        **(_pointwise(record, handle) if pointwise else {}),
    }
    groups["posterior"].attrs["eta"] = record.eta
    tree = xr.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
