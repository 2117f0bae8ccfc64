"""List the files of a source on S3, passing over what a walk of a folder would."""

from cxrflow import s3
from cxrflow.data.sources.walk import CLUTTER, STORE_MARKER, Listing
from cxrflow.hashing import fingerprint


def find_objects(source: str) -> Listing:
    """List a prefix, or the one object that has exactly this URI."""
    bucket_only = source.count("/") == 2
    first = {} if bucket_only else next(s3.objects(source), {})
    if first.get("uri") == source:
        root, found = source.rpartition("/")[0], [first]
    else:
        root = source
        found = [entry for entry in s3.objects(f"{source}/") if not entry["uri"].endswith("/")]

    paths = [entry["uri"][len(root) + 1 :].split("/") for entry in found]
    stores = {tuple(path[:-1]) for path in paths if path[-1] == STORE_MARKER}
    kept, skipped = [], 0
    for entry, path in zip(found, paths, strict=True):
        if any(tuple(path[:depth]) in stores for depth in range(len(path))):
            continue
        if any(name.startswith(".") or name in CLUTTER for name in path):
            skipped += 1
        else:
            kept.append((entry["uri"], entry["Size"], int(fingerprint(entry["ETag"])[:15], 16)))
    return Listing.of(root, kept, skipped, [])
