"""A layout's fields, and reading them from TOML."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from cxrflow import locations
from cxrflow.errors import CxrflowError

_BUILTIN = Path(__file__).parent / "builtin"
_TableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Signature(_Fields):
    """What a given table must have to be one of a layout's."""

    columns: list[str] = Field(min_length=1)
    optional_columns: list[str] = []
    """The SELECT may read these too. They are null where a table lacks them."""
    cells: dict[str, re.Pattern[str]] = {}
    """The form that every filled cell of a column has."""
    required: bool = True


class PatientRule(_Fields):
    """A pattern whose first group is the patient, and how the dataset's tables write that id."""

    pattern: re.Pattern[str]
    id: str = "{}"

    @model_validator(mode="after")
    def _has_a_group(self) -> Self:
        if not self.pattern.groups:
            raise ValueError("the pattern needs a group around the id")
        return self


class Layout(_Fields):
    name: str
    description: str = ""
    select: str
    findings: list[str] = []
    """The selected columns that each state one finding."""
    files: re.Pattern[str] | None = None
    """What the names of the image files match."""
    tables: dict[_TableName, Signature] = {}
    patient_in_name: list[PatientRule] = []
    patient_in_path: list[PatientRule] = []

    @model_validator(mode="after")
    def _keeps_files_free(self) -> Self:
        if "files" in map(str.lower, self.tables):
            raise ValueError("`files` lists the images, so give that table another name")
        return self


@dataclass(frozen=True)
class LayoutInfo:
    """A built-in layout, as the ``layouts`` command lists it."""

    name: str
    description: str
    tables: dict[str, list[str]]
    """The columns by which each of its tables is known."""
    files: str | None
    path: str


@functools.cache
def builtin_layouts() -> dict[str, Layout]:
    return {path.stem: _read(str(path)) for path in sorted(_BUILTIN.glob("*.toml"))}


def list_layouts() -> list[LayoutInfo]:
    return [
        LayoutInfo(
            name,
            layout.description,
            {table: signature.columns for table, signature in layout.tables.items()},
            layout.files.pattern if layout.files else None,
            str(_BUILTIN / f"{name}.toml"),
        )
        for name, layout in builtin_layouts().items()
    ]


def load_layout(layout: str) -> Layout:
    """A built-in layout by its name, or the one in a file."""
    if found := builtin_layouts().get(layout.lower()):
        return found
    if not layout.lower().endswith(".toml") or not locations.is_file(layout):
        raise CxrflowError(
            f"There is no layout {layout!r}. Give the path of a .toml file, none, "
            f"or one of {', '.join(builtin_layouts())}."
        )
    return _read(layout)


def _read(location: str) -> Layout:
    try:
        fields = tomllib.loads(locations.read_bytes(location).decode("utf-8-sig"))
        return Layout.model_validate({"name": PurePosixPath(location).stem} | fields)
    except OSError as error:
        raise CxrflowError(f"Cannot read {location}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise CxrflowError(f"The layout {location} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CxrflowError(f"The layout {location} is not valid TOML: {error}.") from None
    except ValidationError as error:
        faults = "; ".join(
            f"{'.'.join(map(str, fault['loc'])) or 'tables'}: "
            + ("unknown key" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()[:3]
        )
        raise CxrflowError(
            f"The layout {location} is not valid: {faults}. Its keys are description, select, "
            "findings and files, and below those a [tables.NAME] with columns for each table."
        ) from None
