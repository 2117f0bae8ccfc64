"""The files of a dataset, and who and which study each belongs to."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cxrflow.data.patients import header_patient

# A chest study has a few views. One person may have been renamed once, but hardly twice.
_MOST_IMAGES_A_STUDY, _MOST_PATIENTS_A_STUDY = 16, 2
_FEWEST_IMAGES_TO_SPLIT = 4


@dataclass(frozen=True)
class Member:
    """One file of a dataset. `part` is train, validation or test where the source gives a split."""

    image_id: str
    findings: tuple[str, ...] = ()
    patient_id: str | None = None
    part: str | None = None
    issuer: str | None = None
    """Of `patient_id`."""
    study_uid: str | None = None


class Owner(NamedTuple):
    """A patient or a study. All images of one are of one person."""

    is_study: bool
    id: str
    issuer: str = ""


def with_headers(
    members: Sequence[Member],
    patient_ids: Sequence[str | None],
    issuers: Sequence[str | None],
    study_uids: Sequence[str | None],
) -> list[Member]:
    """Add what the DICOM header of each member says, less an anonymiser's placeholders."""
    if not any(issuers) and not any(study_uids):
        return list(members)
    known = {text: header_patient(text) for text in {*patient_ids, *issuers}}
    real_studies = _real_studies(members, study_uids)
    result = []
    for member, own_id, issuer, study in zip(
        members, patient_ids, issuers, study_uids, strict=True
    ):
        patient = member.patient_id or known[own_id]
        # An id from a table or a path is none of the issuer's.
        issuer = known[issuer] if patient and patient == known[own_id] else None
        study = study if study in real_studies else None
        patient = patient if issuer else member.patient_id
        result.append(Member(member.image_id, member.findings, patient, member.part, issuer, study))
    return result


def _real_studies(members: Sequence[Member], uids: Sequence[str | None]) -> set[str]:
    images, patients = defaultdict(set), defaultdict(set)
    for member, uid in zip(members, uids, strict=True):
        if uid:
            images[uid].add(member.image_id)
            patients[uid].add(member.patient_id)
    everything = max(len({member.image_id for member in members}), _FEWEST_IMAGES_TO_SPLIT)
    return {
        uid
        for uid in images
        if len(images[uid]) <= min(_MOST_IMAGES_A_STUDY, everything - 1)
        and len(patients[uid] - {None}) <= _MOST_PATIENTS_A_STUDY
        and header_patient(uid.replace(".", ""))
    }


def owners_of(members: Sequence[Member]) -> Iterator[tuple[str, Owner]]:
    """(image id, owner) pairs. An id with no issuer may be that of any issuer who uses it."""
    issuers = defaultdict(set)
    for member in members:
        if member.issuer:
            issuers[member.patient_id].add(member.issuer)
    for member in members:
        if member.patient_id:
            for issuer in (
                [member.issuer] if member.issuer else issuers.get(member.patient_id, [""])
            ):
                yield member.image_id, Owner(False, member.patient_id, issuer)
        if member.study_uid:
            yield member.image_id, Owner(True, member.study_uid)


def as_seen_from(
    members: Sequence[Member], foreign: Sequence[Member], shared_ids: Collection[str] = ()
) -> list[Member]:
    """Another dataset's files, without the patient ids that may mean others among `members`.

    Two sites may both have a patient 123. It is one person if they name the same issuer, or if it
    is among `shared_ids`. A study's UID means the same everywhere.
    """
    issued = {(member.patient_id, member.issuer) for member in members if member.issuer}
    return [
        file
        if not file.patient_id
        or file.patient_id in shared_ids
        or (file.patient_id, file.issuer) in issued
        else replace(file, patient_id=None, issuer=None)
        for file in foreign
    ]
