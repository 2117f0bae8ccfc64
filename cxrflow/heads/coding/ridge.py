"""Ridge codes over a dictionary, with or without one of its atoms.

With atoms as the rows of A and M = (A'A + ridge I)^-1, the code of a signal y is A M y.
"""

import numpy as np
from scipy.linalg import cholesky, qr, solve_triangular

from cxrflow.heads.reading import spans


def fit_whitener(atoms: np.ndarray, ridge: float) -> np.ndarray:
    """B, float64 (min(m, d), d), such that B'B acts as M on the span of the atoms (m, d).

    What lies outside that span has no part in any code, so a small dictionary gets a small B.
    """
    m, d = atoms.shape
    if m < d:
        basis, coordinates = qr(atoms.T.astype(np.float64), mode="economic")
        scatter = coordinates @ coordinates.T
    else:
        basis, scatter = np.eye(d), np.zeros((d, d))
        for span in spans(m):
            chunk = atoms[span].astype(np.float64)
            scatter += chunk.T @ chunk
    scatter[np.diag_indices_from(scatter)] += ridge
    return np.ascontiguousarray(
        solve_triangular(cholesky(scatter, lower=True), basis.T, lower=True)
    )


def fit_class_matrix(atoms: np.ndarray, votes: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    """W, float64 (classes, d), such that W y sums the atoms' `votes` (m, classes) by y's code."""
    sums = sum(votes[span].T @ atoms[span] for span in spans(len(atoms)))
    return sums @ whitener.T @ whitener


def leave_out(
    atoms: np.ndarray, whitener: np.ndarray, signals: np.ndarray, own_atom: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shifted signals (n, d) whose codes are those of `signals` without `own_atom` (n,).

    By Sherman-Morrison, dropping atom a gives the other atoms the coefficients that they have in
    the code of y + t a, where t = a'My / (1 - a'Ma). In that code a has the coefficient t, which
    is returned (n,) for the caller to discard. It is 0 where `own_atom` is -1.
    """
    shifted, surplus = signals.astype(np.float64), np.zeros(len(signals))
    rows = np.flatnonzero(own_atom >= 0)
    own = atoms[own_atom[rows]].astype(np.float64)
    white_own, white_signals = own @ whitener.T, shifted[rows] @ whitener.T
    surplus[rows] = np.vecdot(white_own, white_signals) / (1 - np.vecdot(white_own, white_own))
    shifted[rows] += surplus[rows, None] * own
    return shifted, surplus


def surplus_gradient(atom: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    """The gradient (d,), with respect to the signal, of `leave_out`'s t for an atom (d,)."""
    white = whitener @ atom
    return white @ whitener / (1 - white @ white)


def ridge_code(atoms: np.ndarray, whitener: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """The codes of signals (n, d), float32 (n, m)."""
    solved = signals @ whitener.T @ whitener
    code = np.empty((len(signals), len(atoms)), np.float32)
    for span in spans(len(atoms)):
        code[:, span] = solved @ atoms[span].T
    return code
