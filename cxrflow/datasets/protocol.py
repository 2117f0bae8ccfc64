"""How a dataset is divided for training and testing."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from cxrflow.errors import CxrflowError

DEFAULT_TEST_SIZE = 0.2
MAX_FITS = 100
MAX_SEED = 2**31 - 1  # faiss takes a C int


@dataclass(frozen=True)
class Protocol:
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
