"""Where a network runs, and in which number format."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from cxrflow.errors import CxrflowError
from cxrflow.nets.torch_private import cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def resolve(device: str, precision: str) -> tuple[str, str]:
    """Replace `auto` with the best device and precision here; refuse what the host lacks."""
    if device not in ("auto", "cpu", "cuda"):
        raise CxrflowError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
    if precision not in ("auto", *DTYPES):
        raise CxrflowError(f"Unknown precision {precision!r}. Use auto, fp32 or bf16.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise CxrflowError("PyTorch finds no CUDA GPU on this machine. Use --device cpu or auto.")
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    elif precision == "bf16" and not _has_bf16(device):
        raise CxrflowError(
            f"This machine's {device} device has no bf16 arithmetic. Use --precision fp32 or auto."
        )
    return device, precision


def _has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()


@contextmanager
def torch_threads(n: int) -> Iterator[None]:
    """Let each torch operation use `n` threads inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(n)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def forbid_tf32() -> None:
    """Make fp32 mean fp32 on CUDA, whose convolutions otherwise round to ten bits."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def autocast(device: str, precision: str) -> torch.autocast:
    """A block in which convolutions and matrix products run at `precision`."""
    return torch.autocast(device, torch.bfloat16, enabled=precision == "bf16")


def to_device(array: np.ndarray, device: str) -> torch.Tensor:
    """A copy of `array` on `device`; on CUDA it goes through pinned memory and does not wait."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor
