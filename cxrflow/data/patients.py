"""Work out whose image each file is."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

from cxrflow.data.layouts.spec import Layout, PatientRule, builtin_layouts
from cxrflow.data.spelling import squeeze, tidy

_PLACEHOLDER = re.compile(
    r"|anon(ymous|ymi[sz]ed)?(patient|id)?|unknown(patient|id)?|unk|none|null|nan?|nil|missing"
    r"|no(id|patientid)|not(available|known|specified)|removed|redacted|deidentified|x{2,}"
    r"|patient(id)?|(dummy|placeholder|default|test|fake)(patient)?(id)?|(john|jane)doe|noname"
    r"|un(defined|specified|identified|available)|not(applicable|provided|given)"
    r"|empty|blank|hidden|masked|withheld|anonymi[sz]edpatientid"
)


def known_patient(text: str | None) -> str | None:
    """A patient id without outer spaces, or None if it only stands in for one."""
    return None if text is None or _PLACEHOLDER.fullmatch(squeeze(text)) else tidy(text)


def header_patient(text: str | None) -> str | None:
    """As `known_patient`. Anonymisers also write zeros, though a table may count from 0."""
    return known_patient(text) if text and text.strip("0 ") else None


def well_known_patient(path: str) -> str | None:
    """The patient in a path from one of the public datasets."""
    return _patient_in(path, *_builtin_rules())


def named_patients(paths: Sequence[str], layout: Layout | None) -> list[str | None]:
    """As `well_known_patient`, with the rules of a layout before those."""
    in_name, in_path = _builtin_rules()
    if layout is not None:
        in_name, in_path = layout.patient_in_name + in_name, layout.patient_in_path + in_path
    return [_patient_in(path, in_name, in_path) for path in paths]


@functools.cache
def _builtin_rules() -> tuple[list[PatientRule], list[PatientRule]]:
    layouts = builtin_layouts().values()
    in_name = [rule for layout in layouts for rule in layout.patient_in_name]
    return in_name, [rule for layout in layouts for rule in layout.patient_in_path]


def _patient_in(path: str, in_name: list[PatientRule], in_path: list[PatientRule]) -> str | None:
    name = path.rpartition("/")[2]
    for rule in in_name:
        if found := rule.pattern.match(name):
            return rule.id.replace("{}", found[1] or "")
    for rule in in_path:
        if found := rule.pattern.search(path):
            return rule.id.replace("{}", found[1] or "")
    return None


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
