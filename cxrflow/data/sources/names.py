"""The parts of many paths at once."""

import pyarrow.compute as pc

from cxrflow.data.images import Values

# Only these are cut from a name, since a DICOM UID has dots and no extension.
EXTENSION = r"(?i:\.(?:png|jpe?g|jpe|jfif|tiff?|webp|bmp|gif|dcm|dicom|dic|ima))"


def below(root: str, paths: Values) -> Values:
    return pc.utf8_slice_codeunits(paths, len(root.rstrip("/")) + 1)


def names_of(paths: Values) -> Values:
    return pc.replace_substring_regex(paths, "(?s)^.*/", "")


def folders_of(paths: Values) -> Values:
    return pc.replace_substring_regex(paths, "/?[^/]*$", "", max_replacements=1)


def has_extension(paths: Values) -> Values:
    return pc.match_substring_regex(paths, f"{EXTENSION}$")


def stems_of(names: Values) -> Values:
    return pc.replace_substring_regex(names, f"{EXTENSION}$", "")
