"""From what a user calls an image to its id, and from ids to their files."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import MAX_FILE_BYTES
from cxrflow.locations import absolute, is_file, read_bytes
from cxrflow.store.datasets import read_files
from cxrflow.store.directory import Store
from cxrflow.store.sql.query import query


def stored_paths(store: Store, ids: Sequence[str]) -> dict[str, list[str]]:
    """The paths at which each image was last seen, in order; none for an unknown image."""
    files = read_files(store, pc.field("image_id").isin(pa.array(ids, pa.string())))
    paths: dict[str, list[str]] = {}
    for row in files.sort_by("path").to_pylist():
        paths.setdefault(row["image_id"], []).append(row["path"])
    return paths


def resolve_image(store: Store, image: str) -> str:
    """The id of a file, of a stored path whose file is gone, or of the start of an id."""
    path = absolute(image)
    if is_file(path):
        return content_hash(read_bytes(path, MAX_FILE_BYTES))
    if re.fullmatch(r"[0-9a-fA-F]{6,64}", image):
        sql = """select image_id from (select image_id from images union select image_id from files)
                 where starts_with(image_id, ?) limit 2"""
        ids = query(store, sql, [image.lower()])["image_id"].to_pylist()
        if len(ids) > 1:
            raise CxrflowError(f"Several image ids start with {image}. Give more of the id.")
    else:
        sql = "select image_id from files where path = ? and image_id is not null"
        ids = query(store, sql, [path])["image_id"].to_pylist()
    if not ids:
        raise unknown_image(image)
    return str(ids[0])


def unknown_image(image: object) -> CxrflowError:
    return CxrflowError(
        f"The store has no image {image}. Give a file that was ingested, extracted or scored, "
        "or the first 6 or more digits of its id."
    )
