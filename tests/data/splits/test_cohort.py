import pyarrow as pa
import pytest

from cxrflow.data.images import ImageSet
from cxrflow.data.splits import cohort as cohorts
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig


def file(image, *findings):
    return {"image_id": image, "findings": findings}


def pairs(copies):
    return pa.table({"image_id": [a for a, _ in copies], "copy_id": [b for _, b in copies]})


def reasons(left_out):
    return {row["image_id"]: row["reason"] for row in left_out.to_pylist()}


def select_cohort(files, copies, classes):
    return cohorts.select_cohort(ImageSet.of(files), pairs(copies), SplitConfig(classes=classes))


def conflicting_copies(files, copies):
    return cohorts.conflicting_copies(ImageSet.of(files), pairs(copies))


PLAIN = [file("n", "No Finding"), file("m", "Mass"), file("e", "Effusion")]


def test_ids_and_classes_are_sorted_and_an_image_counts_once():
    cohort = select_cohort([*PLAIN, file("m", "Mass"), file("m")], [], None)
    assert cohort.ids.to_pylist() == ["e", "m", "n"]
    assert [cohort.classes[label] for label in cohort.targets] == ["Effusion", "Mass", "No Finding"]
    assert reasons(cohort.left_out) == {}


def test_each_image_left_out_has_its_reason():
    others = [file("u"), file("s", "Mass", "Effusion"), file("c", "Mass"), file("c", "Effusion")]
    cohort = select_cohort(PLAIN + others, [], (" no_finding ", "MASS"))
    assert (cohort.ids.to_pylist(), cohort.classes) == (["m", "n"], ("Mass", "No Finding"))
    assert reasons(cohort.left_out) == {
        "u": "unlabelled",
        "s": "several findings",
        "c": "copies with conflicting labels",
        "e": "class not chosen",
    }


@pytest.mark.parametrize("middle", [[file("between")], []], ids=["unlabelled", "elsewhere"])
def test_a_conflict_is_found_through_a_chain_of_copies(middle):
    members = [*PLAIN, file("z", "Mass"), file("a", "Effusion"), *middle]
    copies = [("z", "between"), ("a", "between")]
    assert conflicting_copies(members, copies) == [["a", "z"]]
    assert select_cohort(members, copies, None).ids.to_pylist() == ["e", "m", "n"]


def test_copies_that_agree_in_any_order_are_no_conflict():
    members = [file("a", "Mass", "Nodule"), file("b", "Nodule", "Mass"), file("c")]
    assert conflicting_copies(members, [("a", "b"), ("b", "c")]) == []
    assert conflicting_copies([], []) == []


@pytest.mark.parametrize(
    ("members", "classes", "message"),
    [
        ([], None, "no labelled image.*--labels"),
        ([file("u")], None, "no labelled image.*--labels"),
        ([file("m", "Mass"), file("u")], None, "only one class, 'Mass'.*unlabelled: 1"),
        ([file("s", "Mass", "Nodule")], None, "No image is usable.*several findings: 1"),
        (PLAIN, ("Mass", "Hernia"), "'Hernia'.*Effusion, Mass, No Finding"),
        (PLAIN, ("Mass", "mass"), "two different classes"),
    ],
)
def test_a_dataset_that_cannot_train_is_refused_with_the_cause(members, classes, message):
    with pytest.raises(CxrflowError, match=message):
        select_cohort(members, [], classes)
