"""Sending a command to a Ray cluster: check it here, ship the code, follow the job."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cxrflow.commands.job_file import load_job_file
from cxrflow.commands.parsing import WrongUsage, parse
from cxrflow.commands.shipping import ship_code
from cxrflow.engine.cluster.jobs import JobServer
from cxrflow.errors import CxrflowError
from cxrflow.locations import Location, absolute, is_remote
from cxrflow.models.recipes.loading import builtin_recipes, load_recipe, recipe_file
from cxrflow.nets.backbone import backbone_path, names_code
from cxrflow.options import ModelOptions, listed

_PACKAGE = Path(__file__).parents[1]
_PATH_PARAMETERS = ("store", "source", "out", "file", "labels", "train_list", "test_list")
"""The commands' parameters that name a file or a folder."""


@dataclass(frozen=True)
class Submitted:
    """A job that was sent to a cluster."""

    job_id: str
    status: str
    """Ray's: PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    exit_code: int | None = None
    """None for a job that was not waited for, was stopped, or never started."""
    result: Any = None
    """The JSON document that the job printed, if it did."""


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def submit(
    address: str,
    *,
    job_file: Location | None = None,
    arguments: Sequence[Location] = (),
    wait: bool = True,
    store: str | None = None,
    as_json: bool = False,
    log: Callable[[str], object] = _to_stderr,
) -> Submitted:
    """Run a job file, or ``cxrflow ARGUMENTS``, through the Jobs server at ``address``.

    ``store`` is for a job that names none, and ``as_json`` adds ``--json`` to it. ``log`` gets
    each line of the job's log. A job that fails is returned, not raised.
    """
    if (job_file is None) == (not arguments) or isinstance(arguments, str):
        raise WrongUsage("Give either a job file, or a command's arguments one by one.")
    if job_file is None:
        words, base = [os.fspath(word) for word in arguments], Path()
    else:
        words, base = load_job_file(Path(job_file)).words(), Path(job_file).parent
    words = _completed(words, store, as_json)
    given = parse(words)
    _check(words, given)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        words = _with_recipe(words, given, base, folder)
        words = _with_code(words, given, base, folder)
        server = JobServer(address)
        shutil.copytree(
            _PACKAGE, folder / "cxrflow", ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        job_id = server.start(folder, ["-m", "cxrflow", *words])
    try:
        log(f"Submitted {job_id}.")
        if not wait:
            log(server.directions(job_id))
            return Submitted(job_id, server.status(job_id))
        ending = server.follow(job_id, log)
    except KeyboardInterrupt:
        log(f"\nThe job goes on without this command.\n{server.directions(job_id)}")
        raise
    result = _last_document(ending.output) if given.get("as_json") else None
    return Submitted(job_id, ending.status, ending.exit_code, result)


def _completed(words: list[str], store: str | None, as_json: bool) -> list[str]:
    given, added = parse(words), []
    if "store" not in given:
        store = store or os.environ.get("CXRFLOW_STORE")
        if not store:
            raise CxrflowError(
                "A job needs --store: the default one would be lost with the job's scratch folder. "
                "Give an s3:// URI, or an absolute path that every node mounts."
            )
        added += ["--store", store]
    elif store is not None and absolute(store) != absolute(given["store"]):
        raise CxrflowError(f"The job's store is {given['store']}, not {store}. Name only one.")
    if as_json and "as_json" not in given:
        added.append("--json")
    return [words[0], *added, *words[1:]]


def _check(words: Sequence[str], given: Mapping[str, Any]) -> None:
    for word in words:
        if re.search("[\0\ud800-\udfff]", word):
            raise CxrflowError(f"The argument {word!a} is not UTF-8 text. Rename what it names.")
    if words[0] == "forget" and not given.get("yes"):
        raise WrongUsage("A job cannot ask before it erases. Add --yes.")
    for name in _PATH_PARAMETERS:
        for location in listed(given.get(name, ())):
            _require_shared(name.replace("_", " "), location)
    if given.get("layout", "").lower().endswith(".toml"):
        _require_shared("layout", given["layout"])
    for backbone in given.get("backbone", ()):
        if path := backbone_path(backbone):
            _require_shared("backbone", path)
        elif "=" in backbone:
            _require_shared("weights", backbone.partition("=")[2])


def _require_shared(what: str, location: str) -> None:
    if not is_remote(absolute(location)) and not Path(location).is_absolute():
        raise CxrflowError(
            f"The {what} {location!r} is a relative path, which on the cluster means the job's "
            "scratch folder. Give an s3:// URI, or an absolute path that every node mounts."
        )


def _with_code(words: list[str], given: Mapping[str, Any], base: Path, folder: Path) -> list[str]:
    """Copy the file of a step, and of each ``--code``, to ``folder``. The words name the copies."""
    swaps: dict[str, str] = {}
    texts = [given["step"]] if words[0] == "compute" else []
    for number, text in enumerate([*texts, *given.get("code", ())]):
        if not names_code(text):
            raise WrongUsage(f"Expected FILE.py:NAME, not {text!r}.")
        file = Path(text.rpartition(":")[0]).expanduser()
        # An absolute --code stays where it is, since a module often reads weights beside its file.
        if not file.is_absolute() or (text in texts and file.exists()):
            ship_code(base / file, folder / f"code{number}")
            copy = f"code{number}/{Path(text).name}"
            swaps |= {text: copy, f"--code={text}": f"--code={copy}"}
    return [swaps.get(word, word) for word in words]


def _with_recipe(words: list[str], given: Mapping[str, Any], base: Path, folder: Path) -> list[str]:
    """Check the recipe. A local file is copied to ``folder``, and the words then name the copy."""
    if "recipe" not in given and "set" not in given:
        return words
    recipe, overrides = given.get("recipe", ModelOptions.recipe), given.get("set", {})
    if recipe in builtin_recipes():
        file = recipe_file(recipe)
    elif Path(recipe).is_absolute() and not Path(recipe).exists():
        return words  # It may be on the cluster.
    else:
        original = recipe_file(base / recipe)
        steps = map(str, load_recipe(original, overrides).steps.values())
        file = folder / "recipe" / original.name
        file.parent.mkdir()
        shutil.copyfile(original, file)
        for code in (Path(step.rpartition(":")[0]) for step in steps if names_code(step)):
            if code.is_relative_to(home := original.parent.absolute()) and ".." not in code.parts:
                ship_code(code, file.parent / code.parent.relative_to(home))
        copy = f"recipe/{file.name}"
        swaps = {recipe: copy, f"--recipe={recipe}": f"--recipe={copy}"}
        words = [
            swaps.get(word, word) if before == "--recipe" or word.startswith("--recipe=") else word
            for before, word in zip(["", *words], words, strict=False)
        ]
    sent = load_recipe(file, overrides)
    for step in filter(names_code, map(str, sent.steps.values())):
        if not (step.startswith(f"{folder}/") and Path(step.rpartition(":")[0]).is_file()):
            _require_shared("step", step.removeprefix(f"{file.parent}/"))
    for network in sent.networks.values():
        if network.weights is not None:
            _require_shared("weights", network.weights.removeprefix(f"{file.parent}/"))
        if path := backbone_path(str(network.backbone)):
            _require_shared("backbone", path.removeprefix(f"{file.parent}/"))
    return words


def _last_document(output: str) -> Any:
    """Documents are printed indented, so only their first line opens with a bracket."""
    for start in reversed([found.start() for found in re.finditer(r"^[\[{]", output, re.M)]):
        with suppress(json.JSONDecodeError):
            document, end = json.JSONDecoder().raw_decode(output, start)
            if output[end : end + 1] in ("", "\n"):
                return document
    return None
