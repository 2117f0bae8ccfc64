"""Which patient and which study each file of a dataset belongs to."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import ImageSet, Values, among, mapped, ranks
from cxrflow.data.patients import header_patient

# A chest study has a few views. One person may have been renamed once, but hardly twice.
_MOST_IMAGES_A_STUDY, _MOST_PATIENTS_A_STUDY = 16, 2
_FEWEST_IMAGES_TO_SPLIT = 4


def with_headers(files: ImageSet, patient_ids: Values, issuers: Values, uids: Values) -> ImageSet:
    """Add what the DICOM header of each file says, less an anonymiser's placeholders."""
    if issuers.null_count == uids.null_count == len(files):
        return files
    own = mapped(patient_ids, header_patient)
    patient = pc.coalesce(files["patient_id"], own)
    # An id from a table or a path is none of the issuer's.
    issuer = pc.if_else(pc.equal(patient, own), mapped(issuers, header_patient), None)
    return files.with_columns(
        patient_id=pc.if_else(issuer.is_valid(), patient, files["patient_id"]),
        issuer=issuer,
        study_uid=pc.if_else(among(uids, _real_studies(files, uids)), uids, None),
    )


def _real_studies(files: ImageSet, uids: Values) -> Values:
    studies = files.rows.append_column("uid", uids).group_by("uid", use_threads=False)
    sizes = studies.aggregate([("image_id", "count_distinct"), ("patient_id", "count_distinct")])
    most = min(_MOST_IMAGES_A_STUDY, max(len(files.ids), _FEWEST_IMAGES_TO_SPLIT) - 1)
    small = sizes.filter(
        (pc.field("image_id_count_distinct") <= most)
        & (pc.field("patient_id_count_distinct") <= _MOST_PATIENTS_A_STUDY)
    )
    return mapped(small["uid"], lambda uid: uid if header_patient(uid.replace(".", "")) else None)


def owners_of(files: ImageSet) -> tuple[np.ndarray, int]:
    """Sorted (image number, owner number) pairs (m, 2), and how many owners are patients.

    An owner is a patient or, numbered after those, a study. All images of one are of one person.
    A patient id with no issuer may be that of any issuer who uses it.
    """
    rows = files.rows.select(["patient_id", "issuer"]).append_column("image", [files.numbers])
    named = rows.filter(rows["patient_id"].is_valid())
    if len(issued := named.filter(named["issuer"].is_valid())):
        issuers = issued.group_by(["patient_id", "issuer"]).aggregate([])
        bare = named.filter(named["issuer"].is_null()).drop_columns("issuer")
        named = pa.concat_tables(
            [issued, bare.join(issuers, "patient_id").select(rows.column_names)]
        )
    keys = ranks(named["patient_id"]) * len(named) + ranks(named["issuer"].fill_null(""))
    patients, patient = np.unique(keys, return_inverse=True)
    in_study = np.asarray(files["study_uid"].is_valid())
    images = np.concatenate([named["image"].to_numpy(), files.numbers[in_study]])
    owners = np.concatenate([patient, len(patients) + ranks(files["study_uid"].drop_null())])
    pairs = np.divmod(np.unique(images * len(owners) + owners), len(owners))
    return np.column_stack(pairs), len(patients)


def as_seen_from(files: ImageSet, foreign: ImageSet, shared_ids: Values | None = None) -> ImageSet:
    """Another dataset's files, without the patient ids that may mean others among `files`.

    Two sites may both have a patient 123. It is one person if they name the same issuer, or if it
    is among `shared_ids`. A study's UID means the same everywhere.
    """
    theirs, ours = (
        pc.binary_join_element_wise(f["patient_id"], f["issuer"], "\0") for f in (foreign, files)
    )
    same = among(theirs, ours)
    if shared_ids is not None:
        same |= among(foreign["patient_id"], shared_ids)
    kept = {name: pc.if_else(same, foreign[name], None) for name in ("patient_id", "issuer")}
    return foreign.with_columns(**kept)
