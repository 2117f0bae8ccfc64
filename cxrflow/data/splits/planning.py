"""Turning a cohort and a protocol into fits: who trains, validates and tests each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import last_of_each, look_up
from cxrflow.data.splits.cohort import Cohort, first_reasons
from cxrflow.data.splits.given import GivenSplit, read_given_split
from cxrflow.data.splits.growth import inherit_sides
from cxrflow.data.splits.stratify import NO_SIDE, draw_sides, sample_per_class, tickets_of
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig

BRIDGE = "would join groups on two sides"
STRAY = "copy or patient now on another side"
OUTSIDE = "outside --where"
OVER_CAP = "over the cap per class"

# Stores keep these numbers. A drawn test part is side 0, and training images are on side 1;
# folds follow the test part if one is drawn, and start at 0 if not.
_HELD_OUT, _TRAINING = 0, 1
_FEWEST_GROUPS = 3
"""Training patients with a finding, and without, so that inner folds can still learn it."""


@dataclass(frozen=True)
class Fit:
    """One training run and its test, as sorted index arrays into `cohort.ids`."""

    repeat: int
    fold: int
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class SplitPlan:
    """The fits, the sides that are not saved yet, and `groups` (n,) over `cohort.ids`.

    `left_out` includes the cohort's. Its images are in no fit, except one that a given split
    lists in several parts: that stays in the last of train, validation and test.
    """

    fits: list[Fit]
    sides: pa.Table
    """repeat, image_id and side."""
    left_out: pa.Table
    groups: np.ndarray
    dropped: dict[str, str]
    """Why each class that the fits cannot learn or test is left out."""


def plan_splits(
    cohort: Cohort,
    protocol: SplitConfig,
    saved: pa.Table,
    needs_validation: float | None,
    within: np.ndarray | None = None,
) -> SplitPlan:
    """Plan the protocol's fits, keeping every (repeat, image id) on its `saved` side.

    Store the plan's `sides` and plan again until there are none. With `needs_validation`, a fit
    that has no validation part gives up that fraction of its training part for one.
    The fits keep only the images in the mask `within` (n,), which moves none to another side.
    """
    if needs_validation is not None and not 0 < needs_validation < 1:
        raise CxrflowError(
            f"The validation share must be a fraction between 0 and 1, not {needs_validation!r}."
        )
    links = cohort.links.under(protocol)
    cohort = replace(cohort, links=links)
    given = read_given_split(cohort, links.groups(), protocol)
    tickets = tickets_of(cohort.ids.to_pylist())
    draw = _draw(cohort, protocol, given, saved, tickets)

    within = np.ones(len(cohort.ids), bool) if within is None else within
    strata, members = cohort.strata, cohort.task.memberships(cohort.targets)
    fits, used = [], np.zeros(len(cohort.ids), bool)
    for fit in _fits(protocol, given, draw.sides, within):
        _check_fit(fit, cohort, draw.groups, given, within)
        fit = _cap(fit, strata, tickets, protocol)
        if needs_validation and not len(fit.validation):
            fit = _carve(fit, members, draw.groups, tickets, needs_validation, protocol.seed)
        fits.append(fit)
        used[np.concatenate([fit.train, fit.validation, fit.test])] = True
    unused = first_reasons(cohort.ids, {OUTSIDE: ~within, OVER_CAP: ~used})
    left_out = last_of_each(
        pa.concat_tables([cohort.left_out, unused, given.left_out, draw.left_out])
    )
    return SplitPlan(fits, draw.unsaved, left_out, draw.groups, _dropped(cohort, fits, draw.groups))


def inner_folds(strata: np.ndarray, groups: np.ndarray, k: int, seed: int) -> np.ndarray:
    """A fold (n,) for each image, stratified and with groups whole.

    Folds count from 0 and none is empty, so there are fewer than k when groups are few.
    """
    names, group = np.unique(groups, return_inverse=True)
    k = max(1, min(k, len(names)))
    folds = draw_sides(strata, group, group.astype(np.uint64), [1 / k] * k, f"inner {seed}")
    return np.unique(folds, return_inverse=True)[1]


@dataclass(frozen=True)
class _Draw:
    sides: np.ndarray  # (repeats, n), NO_SIDE for an image that takes no part in the draw
    groups: np.ndarray
    unsaved: pa.Table
    left_out: pa.Table


def _draw(
    cohort: Cohort,
    protocol: SplitConfig,
    given: GivenSplit,
    saved: pa.Table,
    tickets: np.ndarray,
) -> _Draw:
    """Give each training-side image a side in every repeat: saved, inherited or newly drawn."""
    links, rows = cohort.links, cohort.rows
    sides = np.full((protocol.repeats or 1, len(rows)), NO_SIDE)
    if given.test.any() and not protocol.folds:
        return _Draw(sides, links.groups()[rows], saved[:0], cohort.left_out[:0])

    test, folds = protocol.test_share, protocol.folds or 1
    shares = [1 / folds] * folds if test is None else [test] + [(1 - test) / folds] * folds
    trains = None if protocol.folds else _TRAINING
    usable, bridges, strays = np.zeros((3, len(links.ids)), bool)
    usable[rows] = given.train
    unsaved, members = [], cohort.task.memberships(cohort.targets)
    for repeat, side in enumerate(sides):
        earlier = look_up(saved.filter(pc.equal(saved["repeat"], repeat)), "image_id", links.ids)
        before = earlier["side"].fill_null(NO_SIDE).to_numpy()
        inherited = inherit_sides(links, before, usable)
        bridges |= inherited.bridges
        strays |= inherited.strays
        kept = given.train & ~(inherited.bridges | inherited.strays)[rows]
        groups, placed = inherited.groups[rows], inherited.sides[rows]
        if cohort.task.exclusive:
            _check_sizes(cohort, groups, kept, len(shares), given)
        salt = f"sides {protocol.seed} {repeat}"
        side[kept] = draw_sides(
            members[kept], groups[kept], tickets[kept], shares, salt, placed[kept], trains
        )
        new = np.flatnonzero(kept & (before[rows] == NO_SIDE))
        columns = [np.full(len(new), repeat), cohort.ids.take(new), side[new]]
        unsaved.append(pa.table(columns, ["repeat", "image_id", "side"]))

    sides[:, (bridges | strays)[rows]] = NO_SIDE
    left_out = [first_reasons(links.ids, mask) for mask in ({STRAY: strays}, {BRIDGE: bridges})]
    groups = links.components(~bridges)[0][rows]
    return _Draw(sides, groups, pa.concat_tables(unsaved), pa.concat_tables(left_out))


def _fits(
    protocol: SplitConfig, given: GivenSplit, sides: np.ndarray, within: np.ndarray
) -> Iterator[Fit]:
    def fit(repeat: int, fold: int, *masks: np.ndarray) -> Fit:
        return Fit(repeat, fold, *(np.flatnonzero(mask & within) for mask in masks))

    if given.test.any() and not protocol.folds:
        yield fit(0, 0, given.train, given.validation, given.test)
        return
    first_fold = 0 if protocol.test_share is None else _TRAINING
    for repeat, side in enumerate(sides):
        rest, nothing = side >= first_fold, np.zeros(len(side), bool)
        test = (side == _HELD_OUT) if first_fold else given.test
        if not protocol.folds:
            yield fit(repeat, 0, rest, nothing, test)
        for fold in range(protocol.folds or 0):
            turn = side == first_fold + fold
            if first_fold or given.test.any():
                yield fit(repeat, fold, rest & ~turn, turn, test)
            else:
                yield fit(repeat, fold, rest & ~turn, nothing, turn)


def _cap(fit: Fit, strata: np.ndarray, tickets: np.ndarray, protocol: SplitConfig) -> Fit:
    def sample(part: np.ndarray, cap: int | None) -> np.ndarray:
        if cap is None:
            return part
        salt = f"cap {protocol.seed} {fit.repeat}"
        return part[sample_per_class(strata[part], tickets[part], cap, salt)]

    train = sample(fit.train, protocol.max_per_class)
    return replace(fit, train=train, test=sample(fit.test, protocol.max_test_per_class))


def _carve(
    fit: Fit, members: np.ndarray, groups: np.ndarray, tickets: np.ndarray, share: float, seed: int
) -> Fit:
    part, salt = fit.train, f"validation {seed} {fit.repeat} {fit.fold}"
    shares = [share, 1 - share]
    sides = draw_sides(members[part], groups[part], tickets[part], shares, salt, trains=_TRAINING)
    if not (sides == _HELD_OUT).any():
        raise CxrflowError(
            f"The recipe needs a validation part, but the {len(part)} training images have no "
            "patient to spare for one. Add images, or raise --max-per-class if it is set."
        )
    return replace(fit, train=part[sides != _HELD_OUT], validation=part[sides == _HELD_OUT])


def _check_sizes(
    cohort: Cohort, groups: np.ndarray, kept: np.ndarray, parts: int, given: GivenSplit
) -> None:
    for name, positive in zip(cohort.classes, cohort.task.positives(cohort.targets).T, strict=True):
        own = kept & positive
        if len(np.unique(groups[own])) >= parts:
            continue
        fixes = ["Add images", "leave the class out with --classes"]
        if parts > 2:
            fixes.append("use fewer --folds")
        if len(cohort.links.owners) and own.sum() >= parts:
            fixes.append("use --split-by image")
        if not given.train.all():
            fixes.append("ignore the given split with --resplit")
        raise CxrflowError(
            f"Class {name!r} is too small to split: it has {_size(groups[own])} to divide, and "
            f"{parts} parts need one each. {', '.join(fixes[:-1])}, or {fixes[-1]}."
        )


def _check_fit(
    fit: Fit, cohort: Cohort, groups: np.ndarray, given: GivenSplit, within: np.ndarray
) -> None:
    """Refuse a fit that a given split, or changes since the split was saved, left unusable."""
    redraw = "--resplit" if given.test.any() else "another --seed"
    if not within.all():
        redraw += ", or widen --where"
    positives = cohort.task.positives(cohort.targets) & within[:, None]
    trained = positives[fit.train].any(axis=0) | ~positives.any(axis=0)
    if cohort.task.exclusive and not trained.all():
        label = int(trained.argmin())
        raise CxrflowError(
            f"Class {cohort.classes[label]!r} has {_size(groups[positives[:, label]])}, and "
            "none is in the training part. Add images, leave the class out with --classes, "
            f"or draw a new split with {redraw}."
        )
    for name, part in (("test", fit.test), ("training", fit.train)):
        if not len(part):
            raise CxrflowError(
                f"No usable image is left in the {name} part. Draw a new split with {redraw}."
            )


def _dropped(cohort: Cohort, fits: list[Fit], groups: np.ndarray) -> dict[str, str]:
    """The classes that no image of the fits has, and the findings too rare to fit or to test."""
    task = cohort.task
    dropped: dict[str, str] = {}
    positives = task.positives(cohort.targets)
    negatives = task.known(cohort.targets) & ~positives
    tested = np.concatenate([fit.test for fit in fits])
    for name, *masks in zip(task.classes, positives.T, negatives.T, strict=True):
        for kind, mask in zip(("positive", "negative"), masks, strict=True):
            rows = min((fit.train[mask[fit.train]] for fit in fits), key=len)
            if task.exclusive and not len(rows):
                dropped.setdefault(name, "no image meets --where")
            elif not task.exclusive and len(np.unique(groups[rows])) < _FEWEST_GROUPS:
                dropped.setdefault(name, f"too few {kind}s to train on: {_size(groups[rows])}")
            elif not task.exclusive and not mask[tested].any():
                dropped.setdefault(name, f"no {kind} image to test on")
    if len(dropped) == len(task.classes):
        listing = "; ".join(f"{name}: {reason}" for name, reason in dropped.items())
        raise CxrflowError(f"Nothing can be learned ({listing}). Add images, or widen the cohort.")
    return dropped


def _size(groups: np.ndarray) -> str:
    """The size of a class in words, from the group of each of its images."""
    images, distinct = len(groups), len(np.unique(groups))
    words = f"{images} image{'s' * (images != 1)}"
    if distinct == images:
        return words
    units = "patient or set of copies" if distinct == 1 else "patients or sets of copies"
    return f"{distinct} {units} ({words})"
