"""Settings and records of networks, importable without torch."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from safetensors import SafetensorError, safe_open

from cxrflow.errors import CxrflowError

# safetensors writes metadata keys in no fixed order, so a second key would vary the bytes.
METADATA_KEY = "cxrflow"

SIZES = "a whole number from 32 to 2048"

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SHORT_NAMES = ("densenet121", "densenet201", "inception_v3", "resnet50", "vgg16", "vgg19")


def canonical_name(backbone: str) -> str:
    """The timm name of a backbone: those of the published methods mean torchvision's weights."""
    return f"{backbone}.tv_in1k" if backbone in _SHORT_NAMES else backbone


class _Spec:
    __pydantic_config__: ClassVar = {"extra": "forbid"}  # For recipes, which pydantic reads.

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{field} must be {expected}, not {getattr(self, field)!r}")


@dataclass(frozen=True)
class Tap(_Spec):
    """Where features are read from a network.

    `pooled` is the input of the output layer. `statistics` is the mean and then the standard
    deviation over space of each of the last `stages` stages. `map` is the feature map whose side
    is the backbone's input divided by `stride`. The stages of a plain transformer are its blocks,
    and its one map is the last block's patches, whatever the `stride`.
    """

    kind: Literal["pooled", "statistics", "map"] = "pooled"
    stages: int = 3
    stride: int = 16

    def __post_init__(self) -> None:
        kinds = ("pooled", "statistics", "map")
        self._require("kind", self.kind in kinds, "pooled, statistics or map")
        self._require("stages", self.stages >= 1, "at least 1")
        self._require("stride", self.stride >= 1, "at least 1")


@dataclass(frozen=True)
class Augmentation(_Spec):
    """Random changes to a training image, made in the order crop, zoom, rotate, flip.

    `crop` is the share of the side that a centre crop keeps. Every image is magnified by a factor
    within 1 +- `zoom`. `rotation` is the largest angle in degrees. Flips are left to right. With
    `keep_originals` an epoch shows each image twice, as it is and changed; otherwise once, changed.
    """

    keep_originals: bool = False
    crop: float = 0.83
    crop_probability: float = 0.0
    zoom: float = 0.1
    rotation: float = 10.0
    rotation_probability: float = 1.0
    flip_probability: float = 0.5

    def __post_init__(self) -> None:
        self._require("crop", 0 < self.crop <= 1, "above 0 and at most 1")
        self._require("zoom", 0 <= self.zoom < 1, "at least 0 and below 1")
        self._require("rotation", 0 <= self.rotation <= 180, "from 0 to 180")
        for field in ("crop_probability", "rotation_probability", "flip_probability"):
            self._require(field, 0 <= getattr(self, field) <= 1, "from 0 to 1")


@dataclass(frozen=True)
class Phase(_Spec):
    """A run of epochs with a fresh optimiser that starts at `rate`.

    `head` trains the stem and the output layer; `all` trains the backbone too.
    """

    epochs: int = 10
    rate: float = 1e-3
    trains: Literal["head", "all"] = "all"
    augment: bool = True

    def __post_init__(self) -> None:
        self._require("epochs", self.epochs >= 1, "at least 1")
        self._require("rate", 0 < self.rate < math.inf, "a positive number")
        self._require("trains", self.trains in ("head", "all"), "head or all")


@dataclass(frozen=True)
class Schedule(_Spec):
    """How a network is fine-tuned.

    `momentum` is SGD's. After a phase's epoch e, the rate is divided by 1 + `decay` * e.
    `class_weights` gives each class the same total weight in the loss. `freeze_batch_norm` keeps
    the backbone's statistics in `all` phases, as `head` phases always do. `keep_best` keeps the
    epoch with the lowest validation loss, and a phase ends once `patience` of its epochs in a row
    have not lowered that loss; without validation images, every epoch runs and the last is kept.
    """

    phases: tuple[Phase, ...] = (Phase(),)
    optimizer: Literal["adam", "sgd"] = "sgd"
    batch_size: int = 32
    momentum: float = 0.9
    weight_decay: float = 0.0
    decay: float = 0.0
    class_weights: bool = False
    freeze_batch_norm: bool = False
    augmentation: Augmentation = Augmentation()
    keep_best: bool = False
    patience: int | None = None

    def __post_init__(self) -> None:
        self._require("phases", len(self.phases) >= 1, "one or more phases")
        self._require("optimizer", self.optimizer in ("adam", "sgd"), "adam or sgd")
        self._require("batch_size", self.batch_size >= 2, "at least 2")
        self._require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        self._require("weight_decay", 0 <= self.weight_decay < math.inf, "at least 0")
        self._require("decay", 0 <= self.decay < math.inf, "at least 0")
        self._require("patience", self.patience is None or self.patience >= 1, "at least 1")


@dataclass(frozen=True)
class Epoch:
    """One point of a training curve. `epoch` counts from 1 over all phases, and `phase` from 1."""

    epoch: int
    phase: int
    rate: float
    loss: float
    accuracy: float
    validation_loss: float | None
    validation_accuracy: float | None
    seconds: float


@dataclass(frozen=True)
class InputSettings(_Spec):
    """The keywords of `cxrflow.Backbone`, or what a model says of itself. None leaves one open."""

    size: int | None = None
    channels: int | None = None
    mean: Any = None
    std: Any = None
    range: Any = None
    layers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._require("size", self.size is None or is_size(self.size), SIZES)
        self._require("channels", self.channels in (None, 1, 3), "1 or 3")
        self._require("layers", not isinstance(self.layers, str), "a list of layers' names")
        self._require("std", (self.mean is None) == (self.std is None), "given with mean")
        if self.range is not None:
            self._require("range", self.mean is None, "left out if mean and std are given")
            ends = _numbers(self.range)
            rising = len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf
            self._require("range", rising, "the values of black and of white, such as (-1, 1)")
        elif self.mean is not None:
            self._require("mean", all(map(math.isfinite, _numbers(self.mean))), "finite")
            self._require("std", all(0 < x < math.inf for x in _numbers(self.std)), "positive")

    def over(self, defaults: "InputSettings") -> "InputSettings":
        """With what is open taken from `defaults`. The scaling comes whole from one of them."""
        own = {key: value for key, value in vars(self).items() if value is not None}
        unscaled = dict.fromkeys(("mean", "std", "range")) if own.keys() & {"mean", "range"} else {}
        return replace(defaults, **unscaled | own)

    def scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and std: by default ImageNet's for three, and 0 to 1 for one."""
        channels = self.channels or 3
        if self.mean is not None:
            mean, std = _numbers(self.mean), _numbers(self.std)
        elif self.range is None and channels == 3:
            mean, std = _IMAGENET
        else:
            black, white = _numbers((0, 1) if self.range is None else self.range)
            mean, std = (0 - black / (white - black),), (1 / (white - black),)
        for field, numbers in (("mean", mean), ("std", std)):
            self._require(field, len(numbers) in (1, channels), f"for {channels} channel(s)")
        return mean * (channels // len(mean)), std * (channels // len(std))


def is_size(size: object) -> bool:
    return type(size) is int and 32 <= size <= 2048


def _numbers(given: Any) -> tuple[float, ...]:
    return tuple(map(float, given)) if isinstance(given, Iterable) else (float(given),)


@dataclass(frozen=True)
class NetworkConfig(_Spec):
    """What a weights file says about itself.

    `size` is the side of the images that the network was trained on. `mean` and `std` have a
    number for each of the backbone's channels, and normalise its input unless there is a stem.
    `classes` is None until it is fine-tuned.
    """

    backbone: str
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stem_kernel: int | None = None
    classes: int | None = None

    @property
    def side(self) -> int:
        """Of the backbone's own input: a stem halves it."""
        return self.size if self.stem_kernel is None else (self.size + 1) // 2

    def __post_init__(self) -> None:
        kernel = self.stem_kernel
        self._require("size", self.size >= 1, "at least 1")
        self._require("mean", len(self.mean) >= 1, "a number for each channel")
        fits = len(self.std) == len(self.mean) and min(self.std) > 0
        self._require("std", fits, "a positive number for each mean")
        self._require("stem_kernel", kernel is None or kernel >= 1, "at least 1")
        self._require("classes", self.classes is None or self.classes >= 1, "at least 1")


@dataclass(frozen=True, kw_only=True)
class DescribedConfig(NetworkConfig):
    """Of a network that a name in timm's registry does not describe."""

    architecture: dict[str, Any]
    """JSON whose `kind` says which module of `cxrflow.nets.architectures` reads the rest."""


def read_config(weights: Path) -> NetworkConfig:
    """The description in the header of a weights file."""
    try:
        with safe_open(weights, "numpy") as file:
            fields = json.loads(file.metadata()[METADATA_KEY])
        kind = DescribedConfig if "architecture" in fields else NetworkConfig
        return kind(**fields | {key: tuple(fields[key]) for key in ("mean", "std")})
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CxrflowError(
            f"{weights} is not a cxrflow weights file ({error}). Fetch or train the network again."
        ) from error
