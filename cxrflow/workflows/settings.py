"""How a job runs, which never changes what a stored row means."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from cxrflow.errors import CxrflowError

EngineKind = Literal["auto", "inline", "ray"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True)
class Execution:
    engine: EngineKind = "auto"
    device: Device = "auto"
    precision: Precision = "auto"
    pixels: bool = True
    """Keep each image at 224 px, so that later jobs need not decode it."""

    def __post_init__(self) -> None:
        for name, kind in (("engine", EngineKind), ("device", Device), ("precision", Precision)):
            if getattr(self, name) not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise CxrflowError(f"{name} is one of {choices}, not {getattr(self, name)!r}.")

    def here(self) -> "Execution":
        """For work in the driver, which may have no GPU of its own beside a cluster's."""
        return replace(self, device="auto") if self.device == "cuda" else self

    def on(self, gpu: bool) -> tuple[str, str]:
        """The device and precision for a worker that was, or was not, given a GPU."""
        from cxrflow.nets.devices import resolve

        return resolve(self.device if gpu else "cpu", self.precision)
