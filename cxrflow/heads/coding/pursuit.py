"""Batched orthogonal matching pursuit in torch, for CPUs and GPUs."""

import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from cxrflow.heads.checks import InputError, check_count, check_device, check_excluded, input_errors
from cxrflow.heads.reading import run_in_parallel, spans

GRAM_BYTES = 1 << 30
_WORKING_BYTES = 640 << 20
_CACHE_BYTES = 12 << 20
_BLOCK_SIGNALS = 256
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
    exclude = check_excluded("exclude", exclude, len(signals), len(atoms))
    dictionary = Pursuit(atoms, device)
    lengths = dictionary.atoms.norm(dim=1).cpu().numpy()
    worst = np.abs(lengths - 1).argmax()
    if abs(lengths[worst] - 1) > 1e-3:
        raise InputError(
            f"Atom {worst} has length {lengths[worst]:.4g}. Divide each atom by its length."
        )
    return dictionary.code(signals, k, exclude)


class Pursuit:
    """A dictionary on a device, with its Gram matrix once that has become worth computing."""

    def __init__(self, atoms: np.ndarray, device: str) -> None:
        self.atoms = _tensor(atoms.astype(np.float32, copy=False)).to(_device(device))
        self.gram: torch.Tensor | None = None
        self._rows_wanted = 0

    def code(
        self, signals: np.ndarray, k: int, exclude: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `omp`, for input that has been checked."""
        indices = np.full((len(signals), k), -1, np.int64)
        coefficients = np.zeros((len(signals), k), np.float32)
        m, d = self.atoms.shape
        steps = min(k, m, d)
        self._expect(len(signals) * steps)
        batch = self._batch_size(steps * max(m, 3 * d) * 4)
        # The first correlations are one large product; the steps after it work in small batches.
        blocks = list(spans(len(signals), batch * max(1, _BLOCK_SIGNALS // batch)))

        def code_block(span: slice) -> None:
            coded = self._code_block(signals[span], exclude[span], steps, batch)
            indices[span, :steps], coefficients[span, :steps] = coded

        if self.atoms.is_cpu and self.gram is not None:
            before = torch.get_num_threads()
            try:
                run_in_parallel(
                    code_block, blocks, on_each_thread=partial(torch.set_num_threads, 1)
                )
            finally:  # One thread's setting also becomes the default of every later thread.
                torch.set_num_threads(before)
        else:  # Nearly all the work is then in large products, which the library shares out.
            for block in blocks:
                code_block(block)
        return indices, coefficients

    def _code_block(
        self, signals: np.ndarray, exclude: np.ndarray, steps: int, batch: int
    ) -> tuple[np.ndarray, np.ndarray]:
        wanted = _tensor(signals).to(self.atoms.device).double()
        lengths = wanted.norm(dim=1, keepdim=True)
        correlations = _products((wanted / lengths.where(lengths > 0, 1)).float(), self.atoms)
        excluded = torch.tensor(exclude, device=self.atoms.device)[:, None]
        basis = self.atoms.new_empty((steps, min(batch, len(signals)), len(self.atoms)))
        parts = list(spans(len(signals), batch))
        chosen = torch.cat([self._choose(correlations[p], excluded[p], basis) for p in parts])
        fits = [_least_squares(self.atoms, chosen[p], wanted[p], excluded[p]) for p in parts]
        kept, weights = (torch.cat(column).cpu().numpy() for column in zip(*fits, strict=True))
        return kept, weights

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
        self, correlations: torch.Tensor, excluded: torch.Tensor, basis: torch.Tensor
    ) -> torch.Tensor:
        """The greedy choices (b, steps), from correlations (b, m), which are overwritten.

        No residual is formed. `basis[t]` (b, m) holds every atom's product with the t-th chosen
        atom, made orthogonal to those before it, and that is enough to update correlations.
        Choices made after a signal is explained are noise, which `_least_squares` cuts off.
        """
        count, steps = len(correlations), len(basis)
        chosen, best = excluded.new_empty((count, steps)), excluded.new_empty(count)
        gains = basis.new_empty((count, 1))
        # NumPy's small operations are much the quicker, so a CPU does those on views of its own.
        view: Any = torch.Tensor.numpy if basis.is_cpu else torch.as_tensor
        left, rows, picks, at, gain = map(
            view, (correlations, basis[:, :count], chosen, best, gains)
        )
        signals = view(torch.arange(count, device=basis.device))
        squares = view(basis.new_empty((count, steps)))
        excluding = signals[view(excluded[:, 0] >= 0)]
        excluded_at = excluding, view(excluded)[excluding, 0]
        with np.errstate(all="ignore"):  # The noise can overflow.
            for step, row in enumerate(basis[:, :count]):
                left[excluded_at] *= 0
                at[:] = picks[:, step] = abs(left).argmax(1)
                if step == steps - 1:
                    break
                if self.gram is None:
                    row.copy_(_products(self.atoms[best], self.atoms))
                else:
                    torch.index_select(self.gram, 0, best, out=row)
                overlaps, newest = rows[:step, signals, at].T / squares[:, :step], rows[step]
                newest -= (overlaps[:, None] @ rows[:step].swapaxes(0, 1))[:, 0]
                squares[:, step] = newest[signals, at].clip(min=_DEPENDENT)
                gain[:, 0] = left[signals, at] / squares[:, step]
                correlations.addcmul_(row, gains, value=-1)
        return chosen


def _least_squares(
    atoms: torch.Tensor, chosen: torch.Tensor, signals: torch.Tensor, excluded: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cut each row of `chosen` (b, k) at its first useless atom, and fit the signal to the rest.

    This is in float64 because a float32 Gram matrix cannot tell a nearly dependent atom from a
    dependent one, and the coefficients of such atoms would be mostly rounding error.
    """
    picked = atoms.index_select(0, chosen.flatten()).view(*chosen.shape, -1).double()
    factor, failed_at = torch.linalg.cholesky_ex(_products(picked, picked))
    products = _products(picked, signals[:, None])
    gains = torch.linalg.solve_triangular(factor, products, upper=False)[..., 0]
    pivots = factor.diagonal(dim1=1, dim2=2)
    place = torch.arange(1, chosen.shape[1] + 1, device=atoms.device)
    useful = (
        ((failed_at[:, None] == 0) | (place < failed_at[:, None]))
        & (pivots.square() > _DEPENDENT)
        & ((gains * pivots).abs() > _EXPLAINED * signals.norm(dim=1, keepdim=True))
        & (chosen != excluded)
    )
    kept = useful.cumprod(dim=1).bool()
    identity = torch.eye(len(place), dtype=factor.dtype, device=atoms.device)
    factor = torch.where(kept[:, :, None], factor, identity)
    weights = torch.linalg.solve_triangular(factor.mT, gains.where(kept, 0)[..., None], upper=True)
    return chosen.where(kept, -1), weights[..., 0]


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, None, ["C", "W"]))


def _products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.mT`. NumPy's BLAS halves the work of a Gram matrix, and is faster on AMD."""
    if left.is_cpu:
        return torch.from_numpy(left.numpy() @ right.numpy().mT)
    return left @ right.mT


def _device(name: str) -> torch.device:
    if check_device(name) == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device here. Use device='cpu'.")
    return torch.device(name)
