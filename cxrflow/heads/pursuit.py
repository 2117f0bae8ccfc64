"""Batched orthogonal matching pursuit in torch, for CPUs and GPUs."""

import threading
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from cxrflow.heads.checks import (
    InputError,
    check_atom_numbers,
    check_count,
    check_device,
    input_errors,
)
from cxrflow.heads.lengths import unit_length
from cxrflow.heads.reading import spans

GRAM_BYTES = 1 << 30
_WORKING_BYTES = 640 << 20
_CACHE_BYTES = 12 << 20
# A code ends at an atom whose squared distance from the span of those before it is this small,
_DEPENDENT = float(np.finfo(np.float32).eps)
# or whose correlation with the residual, as a share of the signal's length, is rounding noise.
_EXPLAINED = 2e-7

_gram_lock = threading.Lock()


def omp(
    atoms: Any, signals: Any, k: int, *, exclude: Any = None, device: str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Code each of `signals` (n, d) with at most `k` of `atoms` (m, d), which are unit rows.

    Returns indices, int64 (n, k), in the order chosen, and their float32 coefficients (n, k).
    A code ends early when the signal is explained or the next atom depends on those chosen; its
    unused slots hold index -1 and coefficient 0. `exclude` (n,) names an atom that each signal may
    not use, or -1 for none.
    """
    k = check_count("k", k)
    with input_errors():
        atoms = check_array(atoms, dtype=np.float32, input_name="atoms")
        signals = check_array(signals, dtype=np.float32, ensure_min_samples=0, input_name="signals")
    if atoms.shape[1] != signals.shape[1]:
        raise InputError(
            f"Atoms have {atoms.shape[1]} columns and signals have {signals.shape[1]}. "
            "Give both as rows of the same length."
        )
    lengths = np.sqrt(np.einsum("md,md->m", atoms, atoms))
    worst = np.abs(lengths - 1).argmax()
    if abs(lengths[worst] - 1) > 1e-3:
        raise InputError(
            f"Atom {worst} has length {lengths[worst]:.4g}. Divide each atom by its length."
        )
    exclude = check_atom_numbers("exclude", exclude, len(signals), len(atoms))
    return Pursuit(atoms, device).code(signals, k, exclude)


class Pursuit:
    """A dictionary on a device, with its Gram matrix once that has become worth computing."""

    def __init__(self, atoms: np.ndarray, device: str) -> None:
        self.atoms = torch.from_numpy(np.require(atoms, np.float32, ["C", "W"])).to(_device(device))
        self.gram: torch.Tensor | None = None
        self._rows_wanted = 0

    def code(
        self, signals: np.ndarray, k: int, exclude: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `omp`, for input that has been checked."""
        indices = np.full((len(signals), k), -1, np.int64)
        coefficients = np.zeros((len(signals), k), np.float32)
        (m, d), device = self.atoms.shape, self.atoms.device
        steps = min(k, m, d)
        self._expect(len(signals) * steps)
        batch = self._batch_size(steps * max(m, 3 * d) * 4)
        # The first correlations are one large product; the steps after it work in small batches.
        block = batch * max(1, min(1024, _WORKING_BYTES // (16 * m)) // batch)
        basis = self.atoms.new_empty((min(batch, len(signals)), steps, m))
        for span in spans(len(signals), block):
            exact = signals[span].astype(np.float64)
            directions = torch.from_numpy(unit_length(exact)).to(device)
            correlations = _products(directions, self.atoms)
            wanted = torch.from_numpy(exact).to(device)
            barred = torch.tensor(exclude[span], device=device)[:, None]
            parts = list(spans(len(exact), batch))
            chosen = torch.cat([self._choose(correlations[p], barred[p], basis) for p in parts])
            for p in parts:
                kept, weights = _least_squares(self.atoms, chosen[p], wanted[p], barred[p])
                indices[span][p, :steps] = kept.cpu().numpy()
                coefficients[span][p, :steps] = weights.cpu().numpy()
        return indices, coefficients

    def _expect(self, rows: int) -> None:
        """Compute the Gram matrix once its rows, made one by one, would have cost as much."""
        m = len(self.atoms)
        with _gram_lock:
            self._rows_wanted += rows
            if self.gram is None and 2 * self._rows_wanted >= m and 4 * m * m <= self._room():
                self.gram = _products(self.atoms, self.atoms)

    def _room(self) -> int:
        """The bytes that one large array may take."""
        if self.atoms.is_cuda:
            return torch.cuda.mem_get_info(self.atoms.device)[0] // 8
        return GRAM_BYTES

    def _batch_size(self, bytes_per_signal: int) -> int:
        if self.atoms.is_cuda:
            return max(1, min(4096, self._room() // bytes_per_signal))
        most = max(1, _WORKING_BYTES // bytes_per_signal)
        if self.gram is None:  # every step reads all the atoms, so share that among many signals
            return min(most, 256)
        return min(most, max(8, _CACHE_BYTES // bytes_per_signal))

    def _choose(
        self, correlations: torch.Tensor, barred: torch.Tensor, basis: torch.Tensor
    ) -> torch.Tensor:
        """The greedy choices (b, steps), from correlations (b, m), which are overwritten.

        No residual is formed. Row t of `basis` holds every atom's product with the t-th chosen
        direction, made orthogonal to those before it, and that is enough to update correlations.
        Choices made after a signal is explained are noise, which `_least_squares` cuts off.
        """
        basis = basis[: len(correlations)]
        any_barred = bool((barred >= 0).any())
        columns, factors = barred.clamp_min(0), (barred < 0).float()
        chosen = []
        for step in range(basis.shape[1]):
            if any_barred:
                correlations.scatter_(1, columns, correlations.gather(1, columns) * factors)
            best = _argmax(correlations.abs())
            chosen.append(best)
            if self.gram is None:
                row = _products(self.atoms[best], self.atoms)
            else:
                row = self.gram.index_select(0, best)
            at, earlier = best[:, None], basis[:, :step]
            overlaps = earlier.gather(2, at[:, None].expand(-1, step, 1))
            row -= torch.bmm(overlaps.mT, earlier)[:, 0]
            scale = row.gather(1, at).clamp_min_(_DEPENDENT).rsqrt_()
            direction = torch.mul(row, scale, out=basis[:, step])
            correlations.addcmul_(direction, correlations.gather(1, at).mul_(scale), value=-1)
        return torch.stack(chosen, dim=1)


def _least_squares(
    atoms: torch.Tensor, chosen: torch.Tensor, signals: torch.Tensor, barred: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cut each row of `chosen` (b, k) at its first useless atom, and fit the signal to the rest.

    This is in float64 because a float32 Gram matrix cannot tell a nearly dependent atom from a
    dependent one, and the coefficients of such atoms would be mostly rounding error.
    """
    picked = atoms.index_select(0, chosen.flatten()).view(*chosen.shape, -1).double()
    factor, failed_at = torch.linalg.cholesky_ex(picked @ picked.mT)
    products = (signals[:, None] @ picked.mT).mT
    gains = torch.linalg.solve_triangular(factor, products, upper=False)[..., 0]
    pivots = factor.diagonal(dim1=1, dim2=2)
    place = torch.arange(1, chosen.shape[1] + 1, device=atoms.device)
    useful = (
        ((failed_at[:, None] == 0) | (place < failed_at[:, None]))
        & (pivots.square() > _DEPENDENT)
        & ((gains * pivots).abs() > _EXPLAINED * signals.norm(dim=1, keepdim=True))
        & (chosen != barred)
    )
    kept = useful.cumprod(dim=1).bool()
    identity = torch.eye(len(place), dtype=factor.dtype, device=atoms.device)
    factor = torch.where(kept[:, :, None], factor, identity)
    weights = torch.linalg.solve_triangular(factor.mT, gains.where(kept, 0)[..., None], upper=True)
    return chosen.where(kept, -1), weights[..., 0]


def _products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. NumPy's BLAS halves the work of a Gram matrix, and is faster on AMD."""
    if left.is_cpu:
        return torch.from_numpy(left.numpy() @ right.numpy().T)
    return left @ right.T


def _argmax(values: torch.Tensor) -> torch.Tensor:
    """Along each row. NumPy's is vectorised, and torch's on a CPU is not."""
    if values.is_cpu:
        return torch.from_numpy(values.numpy().argmax(axis=1))
    return values.argmax(dim=1)


def _device(name: str) -> torch.device:
    if check_device(name) == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device here. Use device='cpu'.")
    return torch.device(name)
