"""Rewrite the files beside this one, and docs/python.md, from the code.

Run it as ``python schemas/generate.py``.
"""

import json
import runpy
from pathlib import Path

from cxrflow.commands.job_file import JobFile
from cxrflow.models.recipes.spec import Recipe
from cxrflow.store import schemas, step_tables
from cxrflow.store.tables.checksums import CHECKSUM


def documents() -> dict[str, str]:
    """The text of each file, by its path from this folder."""
    examples = [
        step_tables.pixels("<fingerprint>", 224),
        step_tables.vectors("<fingerprint>", 2048),
        step_tables.maps("<fingerprint>", (14, 14, 512)),
        step_tables.scores("<fingerprint>"),
        step_tables.codes("<fingerprint>"),
        step_tables.predictions("<fingerprint>"),
    ]
    tables = {
        spec.name: {
            "key": spec.keys,
            "index": spec.index,
            "columns": {field.name: str(field.type) for field in [*spec.schema, CHECKSUM]},
        }
        for spec in (*schemas.FIXED.values(), *examples)
    }
    contents = {
        "tables.json": {
            "format": schemas.FORMAT_VERSION,
            "note": "Fixed sizes in <fingerprint> tables are examples; they follow the network.",
            "tables": tables,
        },
        "recipe.json": Recipe.model_json_schema(),
        "job.json": JobFile.model_json_schema(),
    }
    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}
    reference = runpy.run_path(str(Path(__file__).with_name("reference.py")))
    return texts | {"../docs/python.md": reference["page"]()}


if __name__ == "__main__":
    for name, text in documents().items():
        (Path(__file__).parent / name).write_text(text)
