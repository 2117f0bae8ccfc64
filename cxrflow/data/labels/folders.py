"""Read classes and a given split from the folders that images lie in."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cxrflow.data.spelling import Part, class_spellings, fold, part_named, squeeze

# Folders named after what they store, such as NIH's images_001/images, say nothing of a class.
# Nor do folds, batches, sites and dates, though classes may lie below them.
_STORAGE = re.compile(
    r"((cxr|xray)?(images?|imgs?|dicoms?|dcm|pngs?|jpe?gs?)|cxrs?|files|data|dataset|study|series"
    r"|k?folds?|splits?|batch(es)?)\d*"
    r"|(cv|cvfold|part|chunk|shard|dis[ck]|site|cent(er|re)|hospital)\d{1,3}|fold[a-z]|\d+fold"
    r"|(19|20)\d\d[01]\d[0-3]\d"
)
# From one patient's folder downwards there are no classes: CheXpert, MIMIC-CXR, DICOM media, BIDS,
# TCIA, and exports by UID or hash.
_RECORD = re.compile(
    r"(patient|pat|pt|subject|subj|person|case|exam|visit|accession)[ _-]?\d+|p\d{2,}"
    r"|(s|pa|st|se)\d{5,}|\d+(\.\d+){4,}|(sub|ses)-[a-z]*\d+|(?=.*\d)(?=.*[a-f])[0-9a-f-]{12,}"
    r"|\d\d-\d\d-\d{4}-.*-\d{5}|\d+\.\d{6}-.*"
)


@dataclass(frozen=True)
class _Route:
    """The names on the way to a folder that could be classes, either side of its part's folder."""

    above: tuple[str, ...]
    part: Part | None
    below: tuple[str, ...]


def read_folders(paths: Sequence[str]) -> list[tuple[str | None, Part | None]]:
    """The (class, part) of each image, from its path relative to the root."""
    folders = [path.rpartition("/")[0] for path in paths]
    sizes = Counter(folders)
    routes = _routes(sizes)
    below_only = _classes_lie_below_parts(routes.values())
    chains = {
        folder: route.below if below_only and route.part else route.above + route.below
        for folder, route in routes.items()
    }
    depth = _wrapper_depth([(chain, sizes[folder]) for folder, chain in chains.items()])
    names = {folder: chain[depth] for folder, chain in chains.items() if len(chain) > depth}
    spellings = class_spellings(names.values())
    found = {
        folder: (spellings[names[folder]] if folder in names else None, route.part)
        for folder, route in routes.items()
    }
    return [found[folder] for folder in folders]


def _routes(folders: Collection[str]) -> dict[str, _Route]:
    """Build each folder's route from its parent's, so that every name is examined once."""
    routes = {"": _Route((), None, ())}
    records: set[str] = set()

    def route_to(folder: str) -> _Route:
        if folder not in routes:
            parent, _, name = folder.rpartition("/")
            route = route_to(parent)
            if parent in records or _RECORD.fullmatch(fold(name)):
                records.add(folder)
            else:
                route = _extend(route, name)
            routes[folder] = route
        return routes[folder]

    return {folder: route_to(folder) for folder in folders}


def _extend(route: _Route, name: str) -> _Route:
    if part := part_named(name):
        return _Route(route.above + route.below, part, ())
    # Unpacking an archive into a folder of its own name doubles that folder.
    doubled = name in (route.below if route.part else route.above)[-1:]
    if doubled or not name.strip() or _STORAGE.fullmatch(squeeze(name)):
        return route
    if route.part:
        return _Route(route.above, route.part, (*route.below, name))
    return _Route((*route.above, name), None, ())


def _classes_lie_below_parts(routes: Collection[_Route]) -> bool:
    """Tell site/train/class from class/train/patient: classes recur, and patients do not."""
    owners = defaultdict(set)
    for route in routes:
        if route.below:
            owners[fold(route.below[0])].add(route.above)
    if len({route.above for route in routes if route.part}) == 1:
        return bool(owners)
    recurring = sum(len(above) > 1 for above in owners.values())
    return recurring > 1 and 2 * recurring >= len(owners)


def _wrapper_depth(chains: list[tuple[tuple[str, ...], int]]) -> int:
    """How many leading names only wrap the classes, given (chain, number of images) pairs.

    A folder is a wrapper if it has no rival and most of its images lie in further candidates.
    """
    depth = 0
    while True:
        chains = [(chain, size) for chain, size in chains if len(chain) > depth]
        deeper = sum(size for chain, size in chains if len(chain) > depth + 1)
        rivals = {fold(chain[depth]) for chain, _ in chains}
        if len(rivals) != 1 or 2 * deeper <= sum(size for _, size in chains):
            return depth
        depth += 1
