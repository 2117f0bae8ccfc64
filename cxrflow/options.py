"""The keyword options of the Python API, which mirror the CLI's flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, TypedDict, get_args

from cxrflow.errors import CxrflowError
from cxrflow.locations import Location, absolute

LABEL_FILES = ("table", "train_list", "test_list")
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


DEFAULT_TEST_SIZE = 0.2
MAX_FITS = 100
MAX_SEED = 2**31 - 1  # faiss takes a C int


@dataclass(frozen=True)
class SplitConfig:
    """The options that decide which images each fit trains and tests on; see docs/splits.md."""

    test_size: float | None = None
    folds: int | None = None
    repeats: int | None = None
    split_by: Literal["patient", "image"] = "patient"
    seed: int = 0
    resplit: bool = False
    classes: tuple[str, ...] | None = None
    max_per_class: int | None = None
    max_test_per_class: int | None = None

    def __post_init__(self) -> None:
        size = self.test_size
        if size is not None and not (isinstance(size, float) and 0 < size < 1):
            raise CxrflowError(
                f"--test-size must be a fraction between 0 and 1, such as 0.2, not {size!r}."
            )
        _check_whole("--seed", self.seed, 0, MAX_SEED)
        for flag, value, low, high in (
            ("--folds", self.folds, 2, MAX_FITS),
            ("--repeats", self.repeats, 1, MAX_FITS),
            ("--max-per-class", self.max_per_class, 1, None),
            ("--max-test-per-class", self.max_test_per_class, 1, None),
        ):
            if value is not None:
                _check_whole(flag, value, low, high)
        if self.folds is not None and self.repeats is not None:
            raise CxrflowError(
                "--folds and --repeats cannot be combined. "
                "Use --folds for cross-validation or --repeats for several hold-outs."
            )
        if self.split_by not in ("patient", "image"):
            raise CxrflowError(f"--split-by must be patient or image, not {self.split_by!r}.")
        if self.classes is not None and (isinstance(self.classes, str) or len(self.classes) < 2):
            raise CxrflowError(f"--classes must list two classes or more, not {self.classes!r}.")

    @property
    def test_share(self) -> float | None:
        """The share to draw as a fixed test part; None when the folds take turns at it."""
        if self.test_size is None and self.folds is None:
            return DEFAULT_TEST_SIZE
        return self.test_size

    def key(self) -> str:
        """The name of the saved split: protocols with one key put an image on the same side."""
        settings = {
            "by": self.split_by,
            "test": self.test_share,
            "folds": self.folds,
            "seed": self.seed,
            "resplit": "yes" if self.resplit else None,
        }
        return ",".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def _check_whole(flag: str, value: int, low: int, high: int | None) -> None:
    whole = isinstance(value, Integral)
    if not whole or value < low or (high is not None and value > high):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise CxrflowError(f"{flag} must be a whole number {span}, not {value!r}.")


@dataclass(frozen=True)
class Reporting:
    audit: bool = True
    by: tuple[str, ...] = ()
    identify: bool = False
    """Show paths and patient ids in the report."""
    map: Mapping[str, str] = field(default_factory=dict)
    same_patients: bool = False


class JobOptions(TypedDict, total=False):
    engine: EngineKind
    device: Device
    precision: Precision
    pixels: bool


class _Labelling(TypedDict, total=False):
    labels: Location | None
    path_column: str | None
    label_column: str | None
    patient_column: str | None
    split_column: str | None
    patient_pattern: str | None
    train_list: Location | None
    test_list: Location | None


class _Splitting(TypedDict, total=False):
    test_size: float | None
    folds: int | None
    repeats: int | None
    split_by: Literal["patient", "image"]
    seed: int
    resplit: bool
    classes: Sequence[str] | None
    max_per_class: int | None
    max_test_per_class: int | None


class IngestOptions(JobOptions, _Labelling, total=False):
    reset_labels: bool


class EvaluateOptions(JobOptions, total=False):
    audit: bool
    by: Sequence[str] | None
    identify: bool
    map: Mapping[str, str] | None
    same_patients: bool


class TrainOptions(JobOptions, _Splitting, total=False):
    audit: bool
    set: Mapping[str, Any] | None


class RunOptions(IngestOptions, TrainOptions, total=False):
    pass


def check_keywords(options: Mapping[str, Any], allowed: type) -> None:
    """A misspelt option must not be ignored."""
    if unknown := options.keys() - allowed.__annotations__.keys():
        choices = ", ".join(allowed.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {choices}")


def execution_of(options: Mapping[str, Any]) -> Execution:
    return Execution(**_among(options, JobOptions))


def label_options_of(options: Mapping[str, Any]) -> dict[str, str]:
    given = {"table" if k == "labels" else k: v for k, v in _among(options, _Labelling).items()}
    return {k: absolute(v) if k in LABEL_FILES else v for k, v in given.items()}


def protocol_of(options: Mapping[str, Any]) -> SplitConfig:
    given = _among(options, _Splitting)
    if not isinstance(given.get("classes", ""), str):
        given["classes"] = tuple(given["classes"])
    return SplitConfig(**given)


def reporting_of(options: Mapping[str, Any]) -> Reporting:
    given = _among(options, Reporting)
    return Reporting(by=tuple(listed(given.pop("by", ()))), **given)


def listed(values: str | Sequence[str]) -> list[str]:
    """One name counts as a list of one, not of its letters."""
    return [values] if isinstance(values, str) else list(values)


def _among(options: Mapping[str, Any], group: type) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k in group.__annotations__ and v is not None}
