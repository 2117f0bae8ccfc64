"""Work out whose image each file is."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cxrflow.data.spelling import squeeze, tidy
from cxrflow.errors import CxrflowError

_PLACEHOLDER = re.compile(
    r"|anon(ymous|ymi[sz]ed)?(patient|id)?|unknown(patient|id)?|unk|none|null|nan?|nil|missing"
    r"|no(id|patientid)|not(available|known|specified)|removed|redacted|deidentified|x{2,}"
    r"|patient(id)?|(dummy|placeholder|default|test|fake)(patient)?(id)?|(john|jane)doe|noname"
    r"|un(defined|specified|identified|available)|not(applicable|provided|given)"
    r"|empty|blank|hidden|masked|withheld|anonymi[sz]edpatientid"
)

# Each id is written as that dataset's own tables write it, where they have one.
_KNOWN_NAMES = (
    (re.compile(r"(?=\d{8}_\d{3}(?:\.|$))0{3,7}(\d+)"), "{}"),  # NIH ChestX-ray14
    (re.compile(r"person(\d+)_"), "person{}"),  # Kermany, as on Kaggle
    (re.compile(r"((?:NORMAL2-)?IM-\d+)-\d{4}"), "{}"),
    (re.compile(r"(?:BACTERIA|VIRUS|NORMAL)-(\d+)-\d+"), "kermany-{}"),  # as on Mendeley
)
_KNOWN_PATHS = re.compile(
    r"(patient\d{5})[/_]study\d+[/_]"  # CheXpert
    r"|/p(\d{8})/s\d{8}/"  # MIMIC-CXR
)


def known_patient(text: str | None) -> str | None:
    """A patient id without outer spaces, or None if it only stands in for one."""
    return None if text is None or _PLACEHOLDER.fullmatch(squeeze(text)) else tidy(text)


def header_patient(text: str | None) -> str | None:
    """As `known_patient`. Anonymisers also write zeros, though a table may count from 0."""
    return known_patient(text) if text and text.strip("0 ") else None


def well_known_patient(path: str) -> str | None:
    """The patient in a path from one of the public datasets."""
    name = path.rpartition("/")[2]
    for pattern, form in _KNOWN_NAMES:
        if found := pattern.match(name):
            return form.format(found[1])
    found = _KNOWN_PATHS.search(path)
    return found and (found[1] or found[2])


def compile_pattern(text: str) -> re.Pattern[str]:
    """Check a --patient-pattern."""
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise CxrflowError(
            f"--patient-pattern '{text}' is not a regular expression: {error}. "
            r"An example is '^(\d+)_'."
        ) from None
    if pattern.groups > 1 and "patient" not in pattern.groupindex:
        raise CxrflowError(
            f"--patient-pattern '{text}' has {pattern.groups} groups. "
            "Keep one, or mark the id as (?P<patient>...)."
        )
    return pattern


def pattern_patients(pattern: re.Pattern[str], paths: Sequence[str]) -> list[str | None]:
    """The id that a pattern finds in each file's name or, if it fits no name, relative path."""
    group = pattern.groupindex.get("patient", pattern.groups)
    for texts in ([path.rpartition("/")[2] for path in paths], paths):
        ids = [found and known_patient(found[group]) for found in map(pattern.search, texts)]
        if any(ids) or not paths:
            return ids
    raise CxrflowError(
        f"--patient-pattern '{pattern.pattern}' finds no id in any path, such as {paths[0]!r}. "
        "Correct it or leave it out."
    )


def reconcile(sources: Sequence[Sequence[str | None]]) -> list[str | None]:
    """One id for each image, from each source's ids for them, the most trusted source first.

    An image that two sources know shows how one of them writes the other's id, so an image that
    only the lesser source knows still joins its patient.
    """
    patients = list(sources[0])
    for ids in sources[1:]:
        aliases = defaultdict(set)
        for own, patient in zip(ids, patients, strict=True):
            if own and patient:
                aliases[own].add(patient)
        renamed = {own: names.pop() for own, names in aliases.items() if len(names) == 1}
        patients = [
            patient or (own and renamed.get(own, own))
            for own, patient in zip(ids, patients, strict=True)
        ]
    return patients
