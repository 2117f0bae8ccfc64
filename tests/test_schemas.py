import json
import runpy
import tomllib
from pathlib import Path

import jsonschema

from cxrflow.models.recipes.loading import builtin_recipes

SCHEMAS = Path(__file__).parents[1] / "schemas"


def test_published_schemas_and_the_python_reference_are_current():
    for name, text in runpy.run_path(str(SCHEMAS / "generate.py"))["documents"]().items():
        assert (SCHEMAS / name).read_text() == text, "run `python schemas/generate.py`"


def test_builtin_recipes_fit_the_published_schema():
    schema = json.loads((SCHEMAS / "recipe.json").read_text())
    assert len(builtin_recipes()) == 6
    for path in builtin_recipes().values():
        jsonschema.validate(tomllib.loads(path.read_text()), schema)
