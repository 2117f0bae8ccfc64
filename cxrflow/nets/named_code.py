"""The code of the modules that the user has named in this process."""

from typing import Any


class NamedCode(dict[str, bytes]):
    """Snapshots by fingerprint. Work that holds this takes them along to a worker's process."""

    def __reduce__(self) -> Any:
        return _receive, (dict(self),)


NAMED_CODE = NamedCode()


def _receive(snapshots: dict[str, bytes]) -> NamedCode:
    NAMED_CODE.update(snapshots)
    return NAMED_CODE
