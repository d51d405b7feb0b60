"""The terms of one observed field or network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from genbayes._dependence.design import Design
from genbayes._model.target import DataSite

# With a diagonal near 1, an eigenvalue that is negative by less than this is rounding error.
_ROUNDING = 1e-12
# This keeps a column of zeros from dividing by 0, and its square does not underflow.
_LEAST_SPREAD = np.finfo(float).tiny ** 0.25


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
        others = np.delete(u, np.r_[tuple(site.rows for site in self.sites)], axis=0)
        return others.T @ others + np.atleast_2d(np.cov(simulate().T))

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
