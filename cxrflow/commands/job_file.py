"""A job file: one cxrflow command, written as TOML."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from cxrflow.errors import CxrflowError

Flag = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z-]*$")]


class JobFile(BaseModel):
    """A command for `cxrflow submit`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )

    description: str = ""
    command: Literal[
        "run", "ingest", "extract", "compute", "train", "score", "evaluate", "verify", "compact"
    ]
    arguments: list[str] = []
    """What follows the command without a flag, such as its SOURCE."""
    options: dict[Flag, bool | int | float | str | list[str]] = {}
    """Flags without their dashes. A list repeats a flag; false gives its --no- form."""

    def words(self) -> list[str]:
        """The command line, after ``cxrflow``."""
        words: list[str] = [self.command, *self.arguments]
        for flag, value in self.options.items():
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                for item in value if isinstance(value, list) else [value]:
                    words += [f"--{flag}", str(item)]
        return words


def load_job_file(path: Path) -> JobFile:
    try:
        return JobFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise CxrflowError(f"Cannot read the job file {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise CxrflowError(f"The job file {path} is not valid TOML in UTF-8: {error}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][:2]))
        raise CxrflowError(f"The job file {path} is not valid: {key}: {fault['msg']}.") from None
