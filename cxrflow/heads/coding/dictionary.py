"""Classification by sparse and ridge codes over a dictionary of the training rows."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cxrflow.heads.checks import (
    check_count,
    check_device,
    check_excluded,
    check_indices,
    check_positive,
)
from cxrflow.heads.classifier import Classifier
from cxrflow.heads.coding.pursuit import Pursuit
from cxrflow.heads.coding.ridge import (
    fit_class_matrix,
    fit_whitener,
    leave_out,
    ridge_code,
    surplus_gradient,
)
from cxrflow.heads.findings import UNKNOWN, lift_targets, offsets
from cxrflow.heads.folds import HeldOut, inner_folds
from cxrflow.heads.lengths import unit_length
from cxrflow.heads.reading import chunks, sample_rows, spans

# Coding a row costs time in proportion to the atoms, so a larger dictionary holds out fewer rows.
_HELD_OUT_ROWS_TIMES_ATOMS = 16_000_000
_FEWEST_HELD_OUT_ROWS = 200


@dataclass(frozen=True)
class Codes:
    """Sparse codes as `omp` gives them, and the class sums of sparse and ridge codes together."""

    indices: np.ndarray  # int64 (n, sparsity), -1 in unused slots
    coefficients: np.ndarray  # float32 (n, sparsity)
    class_sums: np.ndarray  # float32 (n, classes), of unit length; or findings' scores


class DictionaryClassifier(Classifier):
    """Codes a row over the training rows, and picks the class whose coefficients sum highest.

    Atom i is training row i at unit length. A row gets two codes, which are added: a sparse one
    of at most `sparsity` atoms, and a dense one with the penalty `ridge`.

    Given findings, (n, findings) of 1, 0 or -1 for unknown, they all share the codes. An atom votes
    for a finding or against it, and abstains where it is unknown. `balanced` applies to findings
    only, and calls each above its prevalence.
    """

    def __init__(
        self, sparsity: int = 50, ridge: float = 0.01, device: str = "cpu", balanced: bool = False
    ) -> None:
        self.sparsity = sparsity
        self.ridge = ridge
        self.device = device
        self.balanced = balanced

    def fit(self, X: Any, y: Any, folds: Any = None) -> Self:
        """Fit to rows (n, d), in memory or lazy. Given `folds` (n,), also fill `held_out_`."""
        check_count("sparsity", self.sparsity)
        check_positive("ridge", self.ridge)
        check_device(self.device)
        X, labels = self._training_set(X, y)
        folds = inner_folds(folds, labels, search=False)
        atoms = np.empty(X.shape, np.float32)
        for span, chunk in chunks(X):
            atoms[span] = unit_length(chunk.astype(np.float64))
        if self.multilabel_:
            # No code picks a zero atom, and the others keep the numbers of their rows.
            atoms[(labels == UNKNOWN).all(axis=1)] = 0
            self.offsets_ = offsets(labels, self.balanced)
        self._fit_atoms(atoms, labels)
        if folds.any():
            self.held_out_ = self._hold_out(folds)
        return self

    def encode(self, X: Any, own_atom: Any = None) -> Codes:
        """Code rows (n, d). `own_atom` (n,) is an atom to leave out of both codes, or -1."""
        return self._encode(*self._queries_and_atoms(X, own_atom))

    def class_scores(self, X: Any) -> np.ndarray:
        """The class sums of `encode`, float32 (n, classes)."""
        return self.encode(X).class_sums

    def dense_code(self, X: Any, own_atom: Any = None) -> np.ndarray:
        """The ridge code of rows (n, d), float32 (n, atoms); 0 at each row's `own_atom`."""
        X, own_atom = self._queries_and_atoms(X, own_atom)
        shifted, _ = leave_out(self.atoms_, self.whitener_, X, own_atom)
        code = ridge_code(self.atoms_, self.whitener_, shifted)
        rows = np.flatnonzero(own_atom >= 0)
        code[rows, own_atom[rows]] = 0
        return code

    def lead_gradients(self, X: Any, targets: Any, own_atom: Any = None) -> np.ndarray:
        """The gradient (n, d) of the lead of the class at position `targets` (n,) for each row.

        The lead is that class's sum less the mean of the others', before the sums are scaled to
        unit length: after it, a clear winner is at its maximum, where a gradient says nothing.
        A finding's lead is its sum of votes, before that is divided by the row's length.
        """
        X, own_atom = self._queries_and_atoms(X, own_atom)
        factors = self._leads()[check_indices("targets", targets, len(X), len(self.classes_))]
        gradients = factors @ self.class_matrix_
        indices, _ = self._pursuit.code(X, self.sparsity, own_atom)
        for gradient, lead, chosen, own in zip(gradients, factors, indices, own_atom, strict=True):
            if own >= 0:
                atom = self.atoms_[own]
                excess = gradient @ atom - self._votes[own] @ lead
                gradient += excess * surplus_gradient(atom, self.whitener_)
            # Near a row the pursuit picks the same atoms, so its code is a linear fit to them.
            used = chosen[chosen >= 0]
            picked = self.atoms_[used].astype(np.float64)
            gradient += np.linalg.solve(picked @ picked.T, self._votes[used] @ lead) @ picked
        return gradients

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **self._shared_arrays(),
            "atoms": self.atoms_,
            "atom_classes": self.atom_classes_,
            "whitener": self.whitener_,
            "class_matrix": self.class_matrix_,
            **({"offsets": self.offsets_} if self.multilabel_ else {}),
        }

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        self._restore_shared(arrays)
        self._hold_atoms(np.require(arrays["atoms"], None, ["C", "W"]), arrays["atom_classes"])
        self.whitener_, self.class_matrix_ = arrays["whitener"], arrays["class_matrix"]
        if self.multilabel_:
            self.offsets_ = arrays["offsets"]
        return self

    def _hold_atoms(self, atoms: np.ndarray, labels: np.ndarray) -> None:
        self._pursuit = Pursuit(atoms, self.device)
        self.atoms_, self.atom_classes_ = atoms, labels
        # Each of the two codes estimates the whole lift, so their mean is taken.
        self._votes = (
            lift_targets(labels) / 2 if self.multilabel_ else np.eye(len(self.classes_))[labels]
        )

    def _fit_atoms(self, atoms: np.ndarray, labels: np.ndarray) -> Self:
        self._hold_atoms(atoms, labels)
        self.whitener_ = fit_whitener(atoms, self.ridge)
        self.class_matrix_ = fit_class_matrix(atoms, self._votes, self.whitener_)
        return self

    def _queries_and_atoms(self, X: Any, own_atom: Any) -> tuple[np.ndarray, np.ndarray]:
        X = self._queries(X)
        return X, check_excluded("own_atom", own_atom, len(X), len(self.atoms_))

    def _encode(self, X: np.ndarray, own_atom: np.ndarray) -> Codes:
        indices, coefficients = self._pursuit.code(X, self.sparsity, own_atom)
        sums = np.empty((len(X), len(self.class_matrix_)))
        for span in spans(len(X)):
            shifted, surplus = leave_out(self.atoms_, self.whitener_, X[span], own_atom[span])
            sums[span] = shifted @ self.class_matrix_.T
            sums[span] -= surplus[:, None] * self._votes[own_atom[span]]
        # An index of -1 picks the last atom's votes, and multiplies them by 0.
        for atom, coefficient in zip(indices.T, coefficients.T, strict=True):
            sums += coefficient[:, None] * self._votes[atom]
        if not self.multilabel_:
            return Codes(indices, coefficients, unit_length(sums))
        lengths = np.sqrt(np.einsum("nd,nd->n", X, X, dtype=np.float64))[:, None]
        scores = sums / np.where(lengths > 0, lengths, 1) + self.offsets_
        return Codes(indices, coefficients, scores.astype(np.float32))

    def _hold_out(self, folds: np.ndarray) -> HeldOut:
        """Class sums do not depend on a row's length, so the atoms stand in for their rows."""
        limit = max(_FEWEST_HELD_OUT_ROWS, _HELD_OUT_ROWS_TIMES_ATOMS // len(folds))
        rows = sample_rows(len(folds), limit)
        scores = np.empty((len(rows), len(self.classes_)), np.float32)
        for fold in np.unique(folds[rows]):
            kept, held = folds != fold, folds[rows] == fold
            scores[held] = (
                copy.copy(self)
                ._fit_atoms(self.atoms_[kept], self.atom_classes_[kept])
                ._encode(self.atoms_[rows[held]], np.full(held.sum(), -1))
                .class_sums
            )
        return HeldOut(rows, scores)
