import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from cxrflow.data.images import ImageSet
from cxrflow.data.splits import cohort as cohorts
from cxrflow.data.splits import planning
from cxrflow.data.splits.planning import BRIDGE, OVER_CAP, STRAY, inner_folds
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig

PARTS = ("train", "validation", "test")
HOLD_OUT = SplitConfig()
PROTOCOLS = [
    HOLD_OUT,
    SplitConfig(test_size=0.3, repeats=3),
    SplitConfig(folds=4),
    SplitConfig(folds=3, test_size=0.1),
    SplitConfig(split_by="image"),
]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=SplitConfig.key)
with_and_without_headers = pytest.mark.parametrize("headers", [False, True], ids=["bare", "DICOM"])


@dataclass(frozen=True)
class Member:
    image_id: str
    findings: tuple[str, ...] = ()
    patient_id: str | None = None
    part: str | None = None
    issuer: str | None = None
    study_uid: str | None = None


def select_cohort(members, copies, classes):
    pairs = pa.table({"image_id": [a for a, _ in copies], "copy_id": [b for _, b in copies]})
    return cohorts.select_cohort(
        ImageSet.of(list(map(vars, members))), pairs, SplitConfig(classes=classes)
    )


def plan_splits(cohort, protocol, saved, validation):
    """With dicts for tables: sides by (repeat, image id), and reasons by image id."""
    schema = pa.schema({"repeat": pa.int64(), "image_id": pa.string(), "side": pa.int64()})
    rows = [{"repeat": r, "image_id": image, "side": side} for (r, image), side in saved.items()]
    plan = planning.plan_splits(cohort, protocol, pa.Table.from_pylist(rows, schema), validation)
    sides = {(row["repeat"], row["image_id"]): row["side"] for row in plan.sides.to_pylist()}
    left_out = {row["image_id"]: row["reason"] for row in plan.left_out.to_pylist()}
    return replace(plan, sides=sides, left_out=left_out)


def split(members, protocol=HOLD_OUT, copies=(), saved=None, validation=None):
    """Plan and save as training does: a dict of id sets a fit, and the images left out."""
    saved = {} if saved is None else saved
    cohort = select_cohort(members, copies, protocol.classes)
    first = plan_splits(cohort, protocol, saved, validation)
    assert not first.sides.keys() & saved.keys()
    saved.update(first.sides)
    plan = plan_splits(cohort, protocol, saved, validation)
    assert plan.sides == {}
    assert plan.left_out == first.left_out
    for fit, before in zip(plan.fits, first.fits, strict=True):
        parts = [getattr(fit, part) for part in PARTS]
        assert all((np.diff(part) > 0).all() for part in parts)
        assert all(np.array_equal(getattr(fit, part), getattr(before, part)) for part in PARTS)
        assert not any(set(plan.groups[a]) & set(plan.groups[b]) for a, b in combinations(parts, 2))
    fits = [
        {p: {cohort.ids[i].as_py() for i in getattr(fit, p)} for p in PARTS} for fit in plan.fits
    ]
    return fits, plan.left_out


def singles(part=None, **counts):
    """One image a patient; the id starts with the class."""
    names = [(label, f"{label}{part or ''}{n}") for label in counts for n in range(counts[label])]
    return [Member(name, (label,), name, part) for label, name in names]


def ids(members):
    return {member.image_id for member in members}


def by_class(images):
    return Counter(image[0] for image in images)


def hospital(rng, images=240, headers=False):
    """Repeat visits, mixed classes a patient, unknown patients, unlabelled images and copies."""
    members, copies = [], []
    for number in range(images):
        findings = rng.choice([("a",), ("a",), ("a",), ("b",), ("b",), ("c",), ("c",), ()])
        patient = rng.choice([None, *[f"p{rng.randrange(images // 2)}"] * 4])
        image = f"{rng.getrandbits(64):x}"
        if number and rng.random() < 0.12:
            original = rng.choice(members)
            findings = rng.choice([original.findings] * 4 + [findings])
            if rng.random() < 0.3:
                image = original.image_id
            else:
                copies.append((original.image_id, image))
        issuer = rng.choice([None, "east", "west"]) if headers and patient else None
        study = rng.choice([None, None, f"1.2.{number // 3}"]) if headers else None
        members.append(Member(image, findings, patient, None, issuer, study))
    return members, copies


def assert_no_leak(fits, left_out, members, copies, protocol):
    """Follow every chain of ties by brute force, except through a refused bridge."""
    ties = list(copies)
    if protocol.split_by == "patient":
        known = [m for m in members if left_out.get(m.image_id) != BRIDGE]
        ties += [(m.image_id, m.study_uid) for m in known if m.study_uid]
        ties += [
            (a.image_id, b.image_id)
            for a, b in combinations(known, 2)
            if a.patient_id and a.patient_id == b.patient_id
            if a.issuer == b.issuer or None in (a.issuer, b.issuer)
        ]
    group = {}
    for a, b in ties:
        joined = group.get(a, {a}) | group.get(b, {b})
        group.update(dict.fromkeys(joined, joined))
    for fit in fits:
        for one, other in combinations(fit.values(), 2):
            assert not any(group.get(image, {image}) & other for image in one)
    used = set().union(*(images for fit in fits for images in fit.values()))
    assert used == ids(members) - left_out.keys()


@every_protocol
@pytest.mark.parametrize("seed", range(4))
@with_and_without_headers
def test_no_group_is_on_two_sides_whatever_the_input_order(protocol, seed, headers):
    rng = random.Random(seed)
    members, copies = hospital(rng, headers=headers)
    protocol = replace(protocol, seed=seed)
    result = split(members, protocol, copies, validation=0.15)
    assert_no_leak(*result, members, copies, protocol)
    assert all(fit["validation"] for fit in result[0])
    rng.shuffle(members)
    assert split(members, protocol, [(b, a) for a, b in copies[::-1]], validation=0.15) == result


@every_protocol
@pytest.mark.parametrize("seed", range(6))
@with_and_without_headers
def test_no_image_changes_sides_and_none_leaks_as_a_dataset_changes(protocol, seed, headers):
    rng = random.Random(seed)
    members, copies = hospital(rng, 300, headers)
    saved, history = {}, {}
    for step, size in enumerate([150, 220, 130, 300, 300]):
        if step == 4:
            for index in rng.sample(range(300), 10):
                members[index] = replace(members[index], findings=(rng.choice("abc"),))
            for index in rng.sample(range(300), 6):
                members[index] = replace(members[index], patient_id=rng.choice(members).patient_id)
        present = rng.sample(members[:220], size) if step == 2 else members[:size]
        reordered = split(present[::-1], protocol, copies[::-1], dict(saved))
        fits, left_out = split(present, protocol, copies, saved)
        assert (fits, left_out) == reordered
        assert_no_leak(fits, left_out, present, copies, protocol)
        for number, fit in enumerate(fits):
            for part, images in fit.items():
                assert all(history.setdefault((number, i), part) == part for i in images)


@pytest.mark.parametrize("seed", range(10))
def test_classes_are_in_proportion_to_within_a_group(seed):
    members, copies = hospital(random.Random(seed), 600)
    cohort = select_cohort(members, copies, None)
    totals = np.bincount(cohort.targets)
    for protocol in (SplitConfig(seed=seed), SplitConfig(folds=5, seed=seed)):
        for fit in plan_splits(cohort, protocol, {}, None).fits:
            assert np.abs(np.bincount(cohort.targets[fit.test]) - totals / 5).max() <= 2


def test_the_default_is_one_exact_80_20_hold_out():
    (fit,), left_out = split(singles(a=50, b=20))
    assert by_class(fit["test"]) == {"a": 10, "b": 4}
    assert (len(fit["train"]), fit["validation"], left_out) == (56, set(), {})


def test_growth_by_single_images_stays_in_proportion():
    members, saved = singles(a=10, b=40), {}
    for size in range(12, 51):
        (fit,), _ = split(members[:size], saved=saved)
    assert by_class(fit["test"]) == {"a": 2, "b": 8}


def test_patients_with_many_images_are_tested_as_often_as_others():
    frequent = [Member(f"a-{p}-{n}", ("a",), str(p), None) for p in range(5) for n in range(8)]
    fits, _ = split(frequent + singles(a=160, b=50), SplitConfig(repeats=40))
    assert 0.12 < np.mean([len(fit["test"] & ids(frequent)) / 40 for fit in fits]) < 0.28


def test_repeats_and_seeds_differ_and_more_repeats_keep_the_first():
    members = singles(a=30, b=30)
    fits, _ = split(members, SplitConfig(repeats=3))
    other, _ = split(members, SplitConfig(seed=1))
    assert len({frozenset(fit["test"]) for fit in fits + other}) == 4
    assert split(members)[0] == fits[:1]


def test_folds_test_each_image_once():
    members = singles(a=13, b=7)
    fits, _ = split(members, SplitConfig(folds=5))
    assert sorted(image for fit in fits for image in fit["test"]) == sorted(ids(members))
    assert [len(fit["test"]) for fit in fits] == [4] * 5
    assert all(fit["train"] == ids(members) - fit["test"] for fit in fits)


def test_folds_beside_a_test_size_take_turns_to_validate():
    members = singles(a=50, b=50)
    fits, _ = split(members, SplitConfig(folds=3, test_size=0.1), validation=0.5)
    test = fits[0]["test"]
    assert len(test) == 10 and all(fit["test"] == test for fit in fits)
    assert sorted(i for fit in fits for i in fit["validation"]) == sorted(ids(members) - test)


def test_fits_are_numbered_from_zero():
    cohort = select_cohort(singles(a=9, b=9), [], None)
    for protocol, second in ((SplitConfig(repeats=2), (1, 0)), (SplitConfig(folds=2), (0, 1))):
        fits = plan_splits(cohort, protocol, {}, None).fits
        assert [(fit.repeat, fit.fold) for fit in fits] == [(0, 0), second]


@pytest.mark.parametrize("test_size", [0.01, 0.2, 0.95])
def test_a_class_of_two_patients_is_trained_and_tested(test_size):
    (fit,), _ = split(singles(a=40, b=2), SplitConfig(test_size))
    assert by_class(fit["train"])["b"] == by_class(fit["test"])["b"] == 1


def test_split_by_image_ignores_patients_but_not_copies():
    members = [replace(member, patient_id="one") for member in singles(a=20, b=20)]
    copies = [(f"a{n}", f"a{n + 10}") for n in range(10)]
    (fit,), _ = split(members, SplitConfig(split_by="image"), copies)
    assert len(fit["test"]) == 8
    assert all((a in fit["test"]) == (b in fit["test"]) for a, b in copies)


@pytest.fixture
def trained():
    """A saved hold-out, with a training and a test image of class a."""
    members, saved = singles(a=20, b=20), {}
    (fit,), _ = split(members, saved=saved)
    return members, saved, fit, min(fit["train"]), min(fit["test"])


def test_new_images_follow_their_patient_or_copy(trained):
    members, saved, fit, _, test = trained
    visits = [Member(f"visit{n}", ("b",), test, None) for n in range(20)]
    copy = Member("copy", ("a",), None, None)
    (after,), _ = split([*members, *visits, copy], copies=[("copy", test)], saved=saved)
    assert after["test"] == fit["test"] | ids(visits) | {"copy"}


def test_a_new_image_follows_a_patient_whose_saved_image_lost_its_label(trained):
    members, saved, _, _, test = trained
    members = [replace(m, findings=()) if m.image_id == test else m for m in members]
    visits = [Member(f"visit{n}", ("b",), test, None) for n in range(20)]
    (after,), _ = split(members + visits, saved=saved)
    assert ids(visits) <= after["test"]


def test_a_new_image_that_would_join_two_sides_is_left_out_alone(trained):
    members, saved, fit, train, test = trained
    members.append(Member("new", ("a",), train, None))
    assert split(members, copies=[("new", test)], saved=saved) == ([fit], {"new": BRIDGE})


def test_a_corrected_patient_id_costs_the_training_image_its_place(trained):
    members, saved, fit, train, test = trained
    corrected = [replace(m, patient_id=test) if m.image_id == train else m for m in members]
    expected = fit | {"train": fit["train"] - {train}}
    assert split(corrected, saved=saved) == ([expected], {train: STRAY})
    assert split(members, saved=saved) == ([fit], {})


def test_an_unlabelled_image_can_reveal_a_leak(trained):
    members, saved, _, train, test = trained
    members.append(Member("new", (), train, None))
    _, left_out = split(members, copies=[("new", test)], saved=saved)
    assert left_out == {"new": "unlabelled", train: STRAY}


def test_a_class_whose_saved_images_are_all_test_images_is_refused(trained):
    members, saved, fit, _, _ = trained
    moved = sorted(fit["test"])[:2]
    members = [replace(m, findings=("c",)) if m.image_id in moved else m for m in members]
    with pytest.raises(CxrflowError, match=r"'c' has 2 images, and none is in the train.*--seed"):
        split(members, saved=saved)


def test_a_test_part_whose_images_are_gone_is_refused(trained):
    members, saved, fit, _, _ = trained
    with pytest.raises(CxrflowError, match=r"test part.*--seed"):
        split([m for m in members if m.image_id in fit["train"]], saved=saved)


TRAIN, VALIDATION, TEST = (singles(p, a=n, b=n) for p, n in zip(PARTS, (10, 5, 3), strict=True))


def test_a_given_split_is_kept_and_images_outside_it_are_reported():
    (fit,), left_out = split(TRAIN + VALIDATION + TEST + singles(a=1), validation=0.5)
    assert fit == {"train": ids(TRAIN), "validation": ids(VALIDATION), "test": ids(TEST)}
    assert left_out == {"a0": "not in the given split"}


def test_a_given_validation_part_is_the_test_part_when_there_is_none():
    (fit,), _ = split(TRAIN + VALIDATION)
    assert fit == {"train": ids(TRAIN), "validation": set(), "test": ids(VALIDATION)}


@pytest.mark.parametrize("rest", [[], [Member("u", (), None, "test")]], ids=["none", "unlabelled"])
def test_the_test_part_is_drawn_when_only_train_is_given(rest):
    (fit,), _ = split(TRAIN + rest + singles(a=1), SplitConfig(test_size=0.3))
    assert len(fit["test"]) == 6 and fit["train"] | fit["test"] == ids(TRAIN)


def test_folds_divide_all_but_a_given_test_part():
    fits, _ = split(TRAIN + VALIDATION + TEST, SplitConfig(folds=3))
    assert all(fit["test"] == ids(TEST) for fit in fits)
    assert sorted(i for fit in fits for i in fit["validation"]) == sorted(ids(TRAIN + VALIDATION))


@pytest.mark.parametrize("options", [{"test_size": 0.2}, {"repeats": 2}])
@pytest.mark.parametrize("held_out", [TEST, VALIDATION], ids=["test", "validation"])
def test_drawing_beside_a_given_test_part_takes_resplit(options, held_out):
    with pytest.raises(CxrflowError, match="--resplit"):
        split(TRAIN + held_out, SplitConfig(**options))
    protocol = SplitConfig(**options, resplit=True)
    unsplit = [replace(member, part=None) for member in TRAIN + held_out]
    assert split(TRAIN + held_out, protocol) == split(unsplit, protocol)


def test_images_that_leak_across_a_given_split_are_left_out():
    extra = [
        Member("same patient", ("a",), "atest0", "train"),
        Member("copy", ("a",), None, "validation"),
        Member("seen in validation", ("b",), "bvalidation0", "train"),
        Member("btest0", ("b",), None, "train"),
    ]
    members, copies = TRAIN + VALIDATION + TEST + extra, [("copy", "atest1")]
    (fit,), left_out = split(members, copies=copies)
    assert fit == {"train": ids(TRAIN), "validation": ids(VALIDATION), "test": ids(TEST)}
    assert left_out == {
        "same patient": "copy or patient in the test part",
        "copy": "copy or patient in the test part",
        "seen in validation": "copy or patient in the validation part",
        "btest0": "in several parts (kept only as test)",
    }
    assert split(members, SplitConfig(split_by="image"), copies)[1].keys() == {"copy", "btest0"}


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("seed", range(4))
def test_no_group_is_on_two_sides_of_a_careless_given_split(folds, seed):
    rng, protocol = random.Random(seed), SplitConfig(folds=folds)
    members, copies = hospital(rng)
    members = [replace(m, part=rng.choice([*PARTS, *["train"] * 6, None])) for m in members]
    fits, left_out = split(members, protocol, copies, validation=0.1)
    absent = {image: why for image, why in left_out.items() if "kept only" not in why}
    assert_no_leak(fits, absent, members, copies, protocol)


def test_caps_sample_each_class_and_move_no_image():
    members = singles(a=100, b=10)
    (whole,), _ = split(members)
    protocol = SplitConfig(max_per_class=12, max_test_per_class=3)
    (fit,), left_out = split(members, protocol)
    assert by_class(fit["train"]) == {"a": 12, "b": 8} and fit["train"] < whole["train"]
    assert by_class(fit["test"]) == {"a": 3, "b": 2} and fit["test"] < whole["test"]
    assert left_out == dict.fromkeys(ids(members) - fit["train"] - fit["test"], OVER_CAP)


def test_the_seed_picks_the_capped_sample():
    fits = [split(TRAIN + TEST, SplitConfig(max_per_class=4, seed=seed))[0] for seed in (0, 1)]
    assert fits[0] != fits[1]


def test_choosing_classes_moves_no_image():
    members, saved = singles(a=20, b=20, c=20), {}
    (chosen,), _ = split(members, SplitConfig(classes=("a", "b")), saved=saved)
    (whole,), _ = split(members, saved=saved)
    assert chosen["train"] < whole["train"] and chosen["test"] < whole["test"]


@pytest.mark.parametrize("share", [0.25, 0.75])
def test_validation_is_carved_from_training_and_leaves_it_every_class(share):
    members = singles(a=50, b=2)
    (whole,), _ = split(members)
    (fit,), _ = split(members, validation=share)
    assert by_class(fit["validation"]) == {"a": 40 * share}
    assert (fit["train"] | fit["validation"], fit["test"]) == (whole["train"], whole["test"])


ONE_PATIENT = [Member(f"b{n}", ("b",), "p", None) for n in range(6)]


@pytest.mark.parametrize(
    ("members", "protocol", "validation", "message"),
    [
        (singles(a=9, b=1), HOLD_OUT, None, "'b' is too small.* 1 image .*--classes"),
        (
            singles(a=9, b=4),
            SplitConfig(folds=5),
            None,
            "'b' is too small.*4 images.*fewer --folds",
        ),
        (singles(a=9) + ONE_PATIENT, HOLD_OUT, None, "'b'.*1 patient.*6 images.*--split-by image"),
        (TRAIN + singles("test", c=3), HOLD_OUT, None, "'c' has 3 images.*--resplit"),
        (TEST, HOLD_OUT, None, "no training image.*--resplit"),
        (TRAIN + singles("dev", a=1), HOLD_OUT, None, "'dev'.*--resplit"),
        (singles(a=2, b=2), HOLD_OUT, 0.1, "needs a validation part"),
        (singles(a=9, b=9), HOLD_OUT, 1.0, "between 0 and 1"),
    ],
)
def test_what_cannot_be_split_is_refused_with_cause_and_fix(members, protocol, validation, message):
    with pytest.raises(CxrflowError, match=message):
        plan_splits(select_cohort(members, [], None), protocol, {}, validation)


@pytest.mark.parametrize("seed", range(5))
def test_inner_folds_are_grouped_stratified_and_blind_to_order(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.choice(3, 400, p=[0.6, 0.3, 0.1]), rng.integers(0, 250, 400) * 7
    folds = inner_folds(labels, groups, 5, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    for fold in range(5):
        assert np.abs(np.bincount(labels[folds == fold]) - np.bincount(labels) / 5).max() <= 2
    order = rng.permutation(400)
    assert np.array_equal(inner_folds(labels[order], groups[order], 5, seed), folds[order])
    assert not np.array_equal(inner_folds(labels, groups, 5, seed + 1), folds)


@pytest.mark.parametrize("groups", [1, 2, 4, 6])
def test_inner_folds_are_fewer_when_groups_are_few(groups):
    group = np.arange(24) % groups
    assert set(inner_folds(group % 2, group, 5, 0)) == set(range(min(groups, 5)))
