"""The options that jobs share, each one field: ``name: Annotated[type, help] = default``.

The Python keywords, the CLI's flags and the reference are all derived from these fields.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

from cxrflow.errors import CxrflowError
from cxrflow.locations import Location, absolute

EngineKind = Literal["auto", "inline", "ray"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16"]
TaskName = Literal["multiclass", "multilabel"]
Uncertain = Literal["ignore", "positive", "negative"]
Blank = Literal["negative", "ignore"]
Unit = Literal["image", "study", "patient"]
_WHERE = "Only the images that meet this SQL condition on labels, headers or steps."
Item = TypeVar("Item")
Verb = TypeVar("Verb", bound=Callable[..., Any])


@dataclass(frozen=True)
class Execution:
    """Where and how a job computes."""

    engine: Annotated[EngineKind, "auto uses Ray for large work, or when RAY_ADDRESS is set."] = (
        "auto"
    )
    device: Annotated[Device, "auto takes a GPU when there is one."] = "auto"
    precision: Annotated[Precision, "Naming one recomputes rows made with the other."] = "auto"
    pixels: Annotated[bool, "Keep each image at 224 px."] = True
    code: Annotated[
        tuple[str, ...], "FILE.py:NAME of a step or backbone that a stored model needs."
    ] = ()

    def __post_init__(self) -> None:
        for name, kind in (("engine", EngineKind), ("device", Device), ("precision", Precision)):
            check_choice(name, getattr(self, name), kind)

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
    """Which images each fit trains and tests on."""

    test_size: Annotated[float | None, "The share held out for testing."] = None
    folds: Annotated[int | None, "Cross-validate with this many folds."] = None
    repeats: Annotated[int | None, "Repeat the hold-out this many times."] = None
    split_by: Annotated[Literal["patient", "image"], "What stays on one side."] = "patient"
    seed: Annotated[int, "Seeds the split and the training."] = 0
    resplit: Annotated[bool, "Ignore a split that came with the data."] = False
    classes: Annotated[tuple[str, ...] | None, "Train on these classes."] = None
    max_per_class: Annotated[int | None, "The most training images of one class."] = None
    max_test_per_class: Annotated[int | None, "The most test images of one class."] = None
    task: Annotated[TaskName | None, "By default, multilabel if the labels are."] = None
    findings: Annotated[tuple[str, ...] | None, "Learn each of these against the rest."] = None
    uncertain: Annotated[Uncertain, "What an uncertain finding counts as."] = "ignore"
    blank: Annotated[Blank, "What a finding's empty cell counts as."] = "negative"
    where: Annotated[str | None, _WHERE] = None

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
        check_choice("--task", self.task or "multiclass", TaskName)
        check_choice("--uncertain", self.uncertain, Uncertain)
        check_choice("--blank", self.blank, Blank)
        if self.findings is not None and not self.findings:
            raise CxrflowError("--findings must name a finding or more.")
        if len(self._tasks() - {None}) > 1:
            raise CxrflowError(
                "--classes and --task multiclass train one class an image, and --findings, "
                "--uncertain, --blank and --task multilabel train several. Give those of one kind."
            )

    def _tasks(self) -> set[TaskName | None]:
        several = self.findings or (self.uncertain, self.blank) != ("ignore", "negative")
        return {
            self.task,
            "multiclass" if self.classes else None,
            "multilabel" if several else None,
        }

    @property
    def asked_task(self) -> TaskName | None:
        """The task that these options call for, if any does."""
        return next(filter(None, self._tasks()), None)

    @property
    def test_share(self) -> float | None:
        """The fraction held out as a fixed test set; None under plain cross-validation."""
        if self.test_size is None and self.folds is None:
            return DEFAULT_TEST_SIZE
        return self.test_size

    def key(self) -> str:
        """The name of the saved split: equal keys assign every image to the same part."""
        settings = {
            "by": self.split_by,
            "test": self.test_share,
            "folds": self.folds,
            "seed": self.seed,
            "resplit": "yes" if self.resplit else None,
        }
        return ",".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def check_choice(name: str, value: object, kind: Any) -> None:
    if value not in get_args(kind):
        raise CxrflowError(f"{name} is one of {', '.join(get_args(kind))}, not {value!r}.")


def _check_whole(flag: str, value: int, low: int, high: int | None) -> None:
    whole = isinstance(value, Integral)
    if not whole or value < low or (high is not None and value > high):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise CxrflowError(f"{flag} must be a whole number {span}, not {value!r}.")


@dataclass(frozen=True)
class Reporting:
    """What an evaluation measures and its report shows."""

    audit: Annotated[bool, "Check for leaks and shortcuts."] = True
    by: Annotated[tuple[str, ...], "Give the metrics for each value of a column."] = ()
    identify: Annotated[bool, "Show paths and patient ids in the report."] = False
    map: Annotated[Mapping[str, str], "Read a class of the dataset as the model's."] = field(
        default_factory=dict
    )
    same_patients: Annotated[bool, "The dataset numbers patients as the training data did."] = False
    per: Annotated[Unit, "Pool the probabilities of each study or patient."] = "image"
    where: Annotated[str | None, _WHERE] = None

    def __post_init__(self) -> None:
        check_choice("--per", self.per, Unit)


@dataclass(frozen=True)
class LabelOptions:
    """Where a source's labels, patients and split come from."""

    labels: Annotated[
        Location | tuple[Location, ...] | None,
        "A label table (CSV, TSV, Parquet, xlsx), in place of class folders.",
    ] = None
    layout: Annotated[
        Location | None, "A published dataset's layout, by name or file; by default, one that fits."
    ] = None
    label: Annotated[str | None, "One class for the whole source."] = None
    label_pattern: Annotated[str | None, "A regular expression that finds the class in a path."] = (
        None
    )
    path_column: Annotated[str | None, "The table's column of file names."] = None
    label_column: Annotated[str | None, "The table's column of labels."] = None
    patient_column: Annotated[str | None, "The table's column of patient ids."] = None
    split_column: Annotated[str | None, "The table's column of train, val and test."] = None
    patient_pattern: Annotated[
        str | None, "A regular expression that finds the patient in a path."
    ] = None
    train_list: Annotated[Location | None, "A file of training images' names, one a line."] = None
    test_list: Annotated[Location | None, "A file of test images' names, one a line."] = None
    reset_labels: Annotated[bool, "Drop the label options of this source's last ingest."] = False


@dataclass(frozen=True)
class ModelOptions:
    """What to train, and under which name."""

    recipe: Annotated[Location, "A built-in recipe's name, or a TOML file."] = "default"
    name: Annotated[str | None, "The model's name; by default, the dataset's."] = None
    set: Annotated[Mapping[str, Any] | None, "Override a recipe field."] = None


def keywords(group: type, *names: str) -> list[inspect.Parameter]:
    """The named fields of a dataclass of options, or all of them, as keyword parameters."""
    found = {
        f.name: inspect.Parameter(
            f.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if f.default is MISSING else f.default,
            annotation=f.type,
        )
        for f in fields(group)
    }
    return [found[name] for name in names or found]


EXECUTION, LABELS = keywords(Execution), keywords(LabelOptions)
TRAINING = keywords(ModelOptions) + keywords(SplitConfig)
AUDIT = keywords(Reporting, "audit")
REPORTING = keywords(Reporting, "map", "by", "same_patients", "identify", "per", "where")


def accepts(*groups: Sequence[inspect.Parameter]) -> Callable[[Verb], Verb]:
    """Declare what a verb takes as ``**options``: its signature lists them, and refuses others."""

    def decorate(verb: Verb) -> Verb:
        signature = inspect.signature(verb)
        *own, _ = signature.parameters.values()
        shared = [p for group in groups for p in group if p.name not in signature.parameters]
        allowed = [p.name for p in own + shared if p.name != "self" and p.kind != p.VAR_POSITIONAL]

        @functools.wraps(verb)
        def checked(*arguments: Any, **given: Any) -> Any:
            if unknown := given.keys() - allowed:
                raise TypeError(
                    f"unexpected keyword argument {min(unknown)!r}; "
                    f"the options are {', '.join(allowed)}"
                )
            return verb(*arguments, **given)

        vars(checked)["__signature__"] = signature.replace(parameters=own + shared)
        return cast(Verb, checked)

    return decorate


def given_for(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are fields of ``group``. None stands for the default."""
    return {k: v for k, v in options.items() if k in group.__annotations__ and v is not None}


def label_options_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The form in which a dataset stores its label options."""
    given = given_for(LabelOptions, {**options, "reset_labels": None})
    given = {"table" if k == "labels" else k: v for k, v in given.items()}
    for name in given.keys() & {"train_list", "test_list"}:
        given[name] = absolute(given[name])
    if str(given.get("layout")).lower().endswith(".toml"):
        given["layout"] = absolute(given["layout"])
    if tables := [absolute(table) for table in listed(given.pop("table", ()))]:
        given["table"] = tables if tables[1:] else tables[0]
    return given


def split_config_of(options: Mapping[str, Any]) -> SplitConfig:
    given = given_for(SplitConfig, options)
    if not isinstance(given.get("classes", ""), str):
        given["classes"] = tuple(given["classes"])
    if "findings" in given:
        given["findings"] = tuple(listed(given["findings"]))
    return SplitConfig(**given)


def reporting_of(options: Mapping[str, Any]) -> Reporting:
    given = given_for(Reporting, options)
    return Reporting(by=tuple(listed(given.pop("by", ()))), **given)


def listed(values: Item | Iterable[Item]) -> list[Item]:
    """One name or object counts as a list of one, not of its letters."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    return list(cast(Iterable[Item], values)) if several else [cast(Item, values)]
