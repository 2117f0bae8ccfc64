"""Private names of a library stay in one module, behind a version bound."""

import ast
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
OWNERS = {
    "lance": "store/tables/lance_private.py",
    "ray": "engine/cluster/ray_private.py",
    "timm": "nets/importing/pretrained.py",
    "torch": "nets/torch_private.py",
}


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("library", OWNERS)
def test_the_installed_version_is_inside_a_bound_with_an_upper_end(library):
    library = {"lance": "pylance"}.get(library, library)
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (bound,) = (r.specifier for r in map(Requirement, listed) if r.name == library)
    assert any(part.operator == "<" for part in bound)
    assert bound.contains(version(library), prereleases=True)


def test_no_other_module_imports_or_spells_out_a_private_name():
    """A private attribute of a library's object cannot be told from the source, so is not seen."""
    private = re.compile(rf"({'|'.join(OWNERS)})(\.\w+)*\._(?!_)")
    users = {
        (found[1], path.relative_to(ROOT / "cxrflow").as_posix())
        for path in (ROOT / "cxrflow").rglob("*.py")
        for name in dotted_names(path)
        if (found := private.match(name))
    }
    assert ("ray", OWNERS["ray"]) in users
    assert users <= OWNERS.items()


def test_no_other_module_names_a_folder_inside_a_lance_table():
    inner = re.compile(r"""["/]_(versions|indices|deletions|transactions)\b""")
    users = [path for path in (ROOT / "cxrflow").rglob("*.py") if inner.search(path.read_text())]
    assert users == [ROOT / "cxrflow" / OWNERS["lance"]]
