"""The terms of one observed field or network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from genbayes._dependence.design import Design, random_halves
from genbayes._model.target import DataSite

# With a diagonal near 1, an eigenvalue that is negative by less than this is rounding error.
_ROUNDING = 1e-12
# This keeps a column of zeros from dividing by 0, and its square does not underflow.
_LEAST_SPREAD = np.finfo(float).tiny ** 0.25
# The width check cuts a field into patches of about this many nodes, and into at least so many.
_PATCH_NODES, _FEWEST_PATCHES = 64, 16


@dataclass(frozen=True, eq=False)
class FieldDesign(Design):
    """Adjacent terms are dependent. In a network all may be, and only simulation can tell."""

    sites: list[DataSite]

    unit = "terms"
    is_simulated = True

    def __str__(self) -> str:
        return f"{self.num_rows:,} dependent terms of one field or network"

    def variability(self, u: np.ndarray, simulate: Callable[[], np.ndarray]) -> np.ndarray:
        u = u * self.counts[:, None]
        adjacent = [
            (u[site.rows], site.field.edges)
            for site in self.sites
            if site.field and site.field.edges is not None
        ]
        if len(adjacent) == len(self.sites):
            total = u.T @ u
            for terms, edges in adjacent:
                cross = terms[edges[:, 0]].T @ terms[edges[:, 1]]
                total += cross + cross.T
            # Near a phase transition the sum over neighbours can fail to be a covariance.
            spread = np.sqrt(np.sum(u**2, axis=0)) + _LEAST_SPREAD
            if np.linalg.eigvalsh(total / np.outer(spread, spread))[0] > -_ROUNDING:
                return total
        others = np.delete(u, np.hstack([np.arange(len(u))[s.rows] for s in self.sites]), axis=0)
        return others.T @ others + np.atleast_2d(np.cov(simulate().T))

    @property
    def has_halves(self) -> bool:  # type: ignore[override]
        return all(site.field and site.field.edges is not None for site in self.sites)

    @property
    def num_parts(self) -> int:
        patches = max(self.num_rows // _PATCH_NODES, _FEWEST_PATCHES)
        return min(patches, self.num_rows) if self.has_halves else self.num_rows

    def halves(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Halves of some compact patches, each made of the nodes nearest to a random one."""
        size = len(self.counts)
        fields = [(site.field.edges, site.rows.start) for site in self.sites if site.field]
        pairs = np.vstack([edges + start for edges, start in fields if edges is not None])
        graph = sparse.csr_matrix((np.ones(len(pairs)), tuple(pairs.T)), (size, size))
        seeds = rng.choice(size, self.num_parts, replace=False)
        nearest = dijkstra(graph, False, seeds, return_predecessors=True, min_only=True)[2]
        patches = np.unique(
            np.where(nearest < 0, rng.choice(seeds, size), nearest), return_inverse=True
        )[1]
        return self.counts * random_halves(rng, count, len(seeds))[:, patches]

    def allows(self, coupled: np.ndarray) -> bool:
        return True

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"{what} has no meaning for the one field or network at site '{self.sites[0].name}': "
            "each term conditions on its neighbours, so none can be held out. Calibrate it with "
            "eta=gb.Sandwich(), or pass several independent replicates."
        )

    def steps(self, rng: np.random.Generator | None) -> NoReturn:
        self._refuse("Predicting rows in turn, as SafeBayes and prequential do,")

    def folds(self, gradients: Callable[[], np.ndarray]) -> NoReturn:
        self._refuse("Leave-one-out")
