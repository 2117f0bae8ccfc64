"""Studies and patients as the unit of a prediction."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.conditions import table_columns
from cxrflow.data.datasets import identified
from cxrflow.data.images import ImageSet, Values, look_up, mapped, ranks
from cxrflow.data.patients import header_patient, well_known_patient
from cxrflow.data.spelling import squeeze
from cxrflow.errors import CxrflowError
from cxrflow.options import Unit
from cxrflow.store.datasets import find_headers, read_entries
from cxrflow.store.directory import Store

_STUDY_COLUMNS = ("studyid", "studyinstanceuid", "studyuid", "study")
_STUDY_FOLDER = r"(?P<study>.*/(?:study\d+|s\d{8}))/[^/]+$"


def as_ingested(store: Store, files: ImageSet, where: pc.Expression) -> ImageSet:
    """The files with the patient ids and table columns that a dataset has for them, if one has."""
    entries = read_entries(store, where, "path", "image_id", "patient_id", "columns")
    found = look_up(entries, "path", files["path"])
    same = pc.equal(found["image_id"], files["image_id"])
    kept = {name: pc.if_else(same, found[name], None) for name in ("patient_id", "columns")}
    return files.with_columns(**kept)


def unit_names(store: Store, files: ImageSet, per: Unit) -> Values:
    """Each file's study or patient; null where that is unknown."""
    stated = find_headers(store, files["image_id"], "patient_id")["patient_id"]
    sources = mapped(stated, header_patient), mapped(files["path"], well_known_patient)
    files = files.with_columns(patient_id=pc.coalesce(files["patient_id"], *sources))
    files = identified(store, files)
    patients = _joined(files["issuer"], files["patient_id"])
    names = patients
    if per == "study":
        columns = table_columns(files)
        named = [c for key in _STUDY_COLUMNS for c in columns.column_names if squeeze(c) == key]
        # A table may number each patient's studies from 1.
        listed = [_joined(patients, columns[name]) for name in named]
        folders = pc.struct_field(pc.extract_regex(files["path"], _STUDY_FOLDER), 0)
        names = pc.coalesce(*listed, files["study_uid"], folders)
    if names.null_count == len(names):
        source = "a study_id column" if per == "study" else "--patient-column or --patient-pattern"
        raise CxrflowError(
            f"--per {per}: no image has a known {per}. It comes from DICOM headers, a public "
            f"dataset's paths, or ingesting with {source}."
        )
    return names


def unit_numbers(store: Store, files: ImageSet, ids: Values | list[str], per: Unit) -> np.ndarray:
    """int (n,): a number for each image's unit. One whose unit is unknown is alone in its own."""
    ids = pa.array(ids, pa.string()) if isinstance(ids, list) else ids
    if per == "image":
        return ranks(ids)
    named = pa.table({"image_id": files["image_id"], "unit": unit_names(store, files, per)})
    return ranks(pc.coalesce(look_up(named.drop_null(), "image_id", ids)["unit"], ids))


def pooled(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The mean (units, k) of the rows (n, k) of each unit, in the order of their numbers."""
    _, unit, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, unit, values)
    return (sums / sizes[:, None]).astype(values.dtype)


def _joined(scope: Values, names: Values) -> Values:
    return pc.coalesce(pc.binary_join_element_wise(scope, names, "/"), names)
