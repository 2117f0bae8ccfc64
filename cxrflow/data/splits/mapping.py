"""Reading a dataset's labels as targets of a model's task, whose classes may be named otherwise."""

from collections.abc import Mapping

import numpy as np

from cxrflow.data.images import ImageSet, mapped
from cxrflow.data.splits.cohort import (
    NO_KNOWN_FINDING,
    plain,
    single_findings,
    usable_findings,
    usable_labels,
)
from cxrflow.data.splits.findings import any_of, finding_names
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig
from cxrflow.tasks.task import Task

IGNORED = "class mapped to nothing"


def targets_in(
    task: Task,
    files: ImageSet,
    pictures: np.ndarray,
    mapping: Mapping[str, str],
    protocol: SplitConfig,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The targets of ``files.ids``, and masks (n,) of the reasons to leave an image out.

    A model's finding that the dataset never names is unknown, and not absent.
    """
    if task.exclusive:
        classes = _renamed(single_findings(files).unique().drop_null().to_pylist(), task, mapping)
        labels, unusable = usable_labels(files, pictures)
        labels = mapped(labels, classes.get)
        return task.targets(labels), unusable | {IGNORED: np.asarray(labels.is_null())}
    shared = {k: v for k, v in _renamed(finding_names(files), task, mapping).items() if v}
    theirs, unusable = usable_findings(files, pictures, list(shared), protocol)
    sources = np.array(list(shared.values()), str)
    targets = np.column_stack([any_of(theirs[:, sources == name]) for name in task.classes])
    return targets, unusable | {NO_KNOWN_FINDING: task.known(targets).sum(axis=1) == 0}


def _renamed(theirs: list[str], task: Task, mapping: Mapping[str, str]) -> dict[str, str | None]:
    """The model's class for each of the dataset's; None for one that it is to pass over."""
    known: dict[str, str | None] = {plain(name): name for name in task.classes} | {"": None}
    renamed, ours = (
        {plain(old): plain(new) for old, new in mapping.items()},
        ", ".join(task.classes),
    )
    for old, new in mapping.items():
        if plain(old) not in map(plain, theirs) or plain(new) not in known:
            raise CxrflowError(
                f"--map {old}={new} does not fit. The dataset has {', '.join(sorted(theirs))}; "
                f"the model has {ours}."
            )
    wanted = {name: renamed.get(plain(name), plain(name)) for name in sorted(theirs)}
    strangers = [name for name, target in wanted.items() if target not in known]
    if strangers and (task.exclusive or len(strangers) == len(wanted)):
        raise CxrflowError(
            f"The model has no class for {', '.join(strangers)}; it has {ours}. "
            "Give --map THEIRS=OURS for each, or --map THEIRS= to leave one out."
        )
    return {name: known.get(target) for name, target in wanted.items()}
