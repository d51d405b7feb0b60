"""The Hessians of many rows or units, each held as the few terms λ v vᵀ that make it up."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from genbayes._model.target import is_identity

# Beside a total of 1, a smaller eigenvalue is only the error of a finite difference.
_NEGLIGIBLE = 1e-10
# A total that is this close to the identity is left as it is.
_SAME = 1e-7
# A total with less than this share of its greatest curvature in some direction has none there.
_FLAT = 1e-9


class Hessians(NamedTuple):
    """Unit g's Hessian is the sum of value · vector vectorᵀ over the terms that it owns.

    The terms are sorted by owner, and one owner's vectors are orthonormal. Unit g occurs
    `repeats[g]` times.
    """

    owners: np.ndarray
    values: np.ndarray
    vectors: np.ndarray
    repeats: np.ndarray

    def by_owner(self, weights: np.ndarray) -> sparse.csr_array:
        """The matrix, units by terms, that takes the weighted sum of each unit's terms."""
        starts = np.r_[0, np.cumsum(np.bincount(self.owners, minlength=len(self.repeats)))]
        shape = len(self.repeats), len(weights)
        return sparse.csr_array((weights, np.arange(len(weights)), starts), shape)

    def times(self, values: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Each unit's row of `u` times its Hessian, with these `values` in place of its own."""
        return self.by_owner(values * np.vecdot(self.vectors, u[self.owners])) @ self.vectors

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        values = self.values if values is None else values
        return (self.vectors.T * (values * self.repeats[self.owners])) @ self.vectors

    def absolute(self) -> Hessians:
        return self._replace(values=abs(self.values))

    def grouped(self, members: sparse.csr_array, repeats: np.ndarray) -> Hessians:
        """The Hessians of the weighted sums of units that the rows of `members` give."""
        if is_identity(members):
            return self._replace(repeats=repeats)
        return self._summed(sparse.csr_array(members @ self.by_owner(self.values)), repeats)

    def _summed(self, terms: sparse.csr_array, repeats: np.ndarray) -> Hessians:
        """The Hessians whose values for each of these vectors are in the rows of `terms`."""
        sizes, parts = np.diff(terms.indptr), [(self.owners[:0], self.values[:0], self.vectors[:0])]
        for size in np.unique(sizes[sizes > 0]):
            groups = np.flatnonzero(sizes == size)
            places = terms.indptr[groups, None] + np.arange(size)
            values, vectors = _diagonalised(terms.data[places], self.vectors[terms.indices[places]])
            kept = abs(values) > _NEGLIGIBLE
            parts.append((np.repeat(groups, kept.sum(1)), values[kept], vectors[kept]))
        owners, values, vectors = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        return Hessians(owners[order], values[order], vectors[order], repeats)

    def along(self, basis: np.ndarray) -> Hessians:
        """The same Hessians, in the coordinates of the columns of `basis`."""
        if np.all(self.owners[1:] > self.owners[:-1]):
            # No unit has two terms, whose vectors would have to be made orthogonal again.
            values, vectors = _diagonalised(self.values[:, None], (self.vectors @ basis)[:, None])
            kept = abs(values[:, 0]) > _NEGLIGIBLE
            return Hessians(self.owners[kept], values[kept, 0], vectors[kept, 0], self.repeats)
        turned = self._replace(vectors=self.vectors @ basis)
        return turned._summed(self.by_owner(self.values), self.repeats)

    def whitened(self) -> tuple[Hessians, np.ndarray]:
        """The Hessians in a basis where their total is the identity, and that basis.

        It leaves out any direction in which the total does not curve upwards.
        """
        total = self.total()
        if np.allclose(total, identity := np.eye(len(total)), rtol=0, atol=_SAME):
            return self, identity
        values, vectors = np.linalg.eigh(total)
        is_curved = values > _FLAT * abs(values).max()
        basis = vectors[:, is_curved] / np.sqrt(values[is_curved])
        basis = basis @ vectors.T if is_curved.all() else basis
        return self.along(basis), basis


def _diagonalised(values: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of Σₖ valueₖ vectorₖ vectorₖᵀ, for each of a batch."""
    if values.shape[1] == 1:
        lengths = np.sqrt(np.vecdot(vectors, vectors))
        return values * lengths**2, vectors / np.where(lengths > 0, lengths, 1)[..., None]
    axes, triangle = np.linalg.qr(vectors.mT)
    values, rotation = np.linalg.eigh((triangle * values[:, None]) @ triangle.mT)
    return values, (axes @ rotation).mT
