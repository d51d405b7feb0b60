"""A fit as ArviZ's groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from genbayes._checks.record import Posterior, Record
from genbayes._model.target import MAX_STORED_VALUES, Target
from genbayes._reporting.labels import as_labels
from genbayes._reporting.names import SAMPLE_DIMS, distinct, exported_names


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


def axis_labels(names: Mapping[str, list[str]], coords: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The user's labels for those axes that some site has."""
    used = {axis for axes in names.values() for axis in axes}
    return {axis: as_labels(labels) for axis, labels in coords.items() if axis in used}


class Export:
    """A fit's arrays under the names that they have in ArviZ and in a saved file."""

    def __init__(self, record: Record, observed: dict[str, np.ndarray]) -> None:
        self.record, self.observed = record, observed
        self.shapes = {name: x.shape[2:] for name, x in record.samples.items()}
        self.shapes |= {name: x.shape for name, x in observed.items()}
        self.variables, self.axes = exported_names(record, self.shapes)
        self.sample_coords = dict(zip(SAMPLE_DIMS, map(np.arange, record.shape), strict=True))

    def _coords(self, site: str) -> dict[str, np.ndarray]:
        axes = zip(self.axes[site], self.record.dims[site], self.shapes[site], strict=True)
        return {name: self.record.coords.get(axis, np.arange(size)) for name, axis, size in axes}

    def _dataset(self, arrays: dict[str, np.ndarray], leading: dict[str, np.ndarray]) -> xr.Dataset:
        variables = {self.variables[n]: ([*leading, *self.axes[n]], x) for n, x in arrays.items()}
        coords = {axis: labels for n in arrays for axis, labels in self._coords(n).items()}
        return xr.Dataset(variables, leading | coords)

    def groups(self) -> dict[str, xr.Dataset]:
        record, leading = self.record, self.sample_coords
        posterior = self._dataset(record.samples, leading)
        statistics = {name: (SAMPLE_DIMS, x) for name, x in record.statistics.items()}
        return {
            "posterior": posterior.assign_attrs(inference_library="genbayes", eta=record.eta),
            "sample_stats": xr.Dataset(statistics, leading),
            **({"observed_data": self._dataset(self.observed, {})} if self.observed else {}),
        }

    def _row_axis(self, sites: list[str], size: int) -> dict[str, np.ndarray]:
        """The axis of the observed data that these rows lie along, if there can be no doubt."""
        coords = self._coords(sites[0]) if sites[0] in self.observed else {}
        matching = {axis: labels for axis, labels in coords.items() if len(labels) == size}
        return matching if len(matching) == 1 else {}

    def pointwise(self, posterior: Posterior) -> dict[str, xr.Dataset]:
        """Each row's value at each draw, in a group whose name says whether `az.loo` is right."""
        target, design, z = posterior.problem.target, posterior.problem.design, posterior.draws.flat
        if len(z) * target.num_rows > MAX_STORED_VALUES:
            raise ValueError(
                f"{len(z):,} draws of {target.num_rows:,} rows are past the limit of "
                f"{MAX_STORED_VALUES:,} pointwise values. Use gb.loo(fit), which streams them."
            )
        losses = np.concatenate(list(target.terms(z))).reshape(*posterior.draws.z.shape[:2], -1)
        is_bayes = self.record.eta == 1 and posterior.weighting.adjustment is None
        is_right = is_bayes and target.is_likelihood and design.is_plain and not target.is_scaled
        group, sign = ("log_likelihood", -1) if is_right else ("loss", 1)

        blocks, variables = posterior.row_blocks(), {}
        joined = {rows: "+".join(self.variables.get(n, n) for n in s) for rows, s in blocks.items()}
        for rows, name in distinct(joined).items():
            axis = self._row_axis(blocks[rows], len(rows)) or {f"{name}_row": np.arange(len(rows))}
            coords = self.sample_coords | axis
            array = xr.DataArray(sign * losses[..., rows.start : rows.stop], coords, list(coords))
            kept = design.counts[rows.start : rows.stop] > 0
            variables[name] = array if kept.all() else array[..., kept]
        return {group: xr.Dataset(variables)}
