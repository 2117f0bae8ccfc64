"""Copying a user's Python file into a job's folder, with the modules beside it that it imports."""

import ast
import shutil
from collections.abc import Iterator
from pathlib import Path

from cxrflow.errors import CxrflowError


def ship_code(file: Path, folder: Path) -> None:
    """The file is read and not run, since its libraries may be on the cluster alone."""
    if not file.is_file():
        raise CxrflowError(f"There is no file {file}. Check the path.")
    found = [file]
    for source in found:  # This grows on the way.
        for name in _imported(source):
            for module in (file.parent / f"{name}.py", *sorted((file.parent / name).rglob("*.py"))):
                if module.is_file() and module not in found:
                    found.append(module)
    for source in found:
        copy = folder / source.relative_to(file.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def _imported(source: Path) -> Iterator[str]:
    """The top-level names of its absolute imports, apart from cxrflow, which every job has."""
    try:
        tree = ast.parse(source.read_bytes(), source)
    except (SyntaxError, ValueError) as error:
        raise CxrflowError(f"{source} is not valid Python: {error}.") from error
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [str(node.module)]
        yield from {name.partition(".")[0] for name in names} - {"cxrflow"}
