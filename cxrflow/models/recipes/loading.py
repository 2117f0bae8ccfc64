"""Reading a recipe from TOML, with overrides."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cxrflow.errors import CxrflowError
from cxrflow.locations import is_remote
from cxrflow.models.recipes.spec import Recipe
from cxrflow.nets.backbone import backbone_path, names_code

_BUILTIN = Path(__file__).parent / "builtin"


def builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILTIN.glob("*.toml"))}


def recipe_file(recipe: str | os.PathLike[str]) -> Path:
    """The file of a built-in recipe's name, or of a path."""
    builtin = builtin_recipes()
    path = builtin.get(recipe, Path(recipe)) if isinstance(recipe, str) else Path(recipe)
    if not path.is_file():
        raise CxrflowError(
            f"There is no recipe {str(recipe)!r}. Give the path of a TOML file, "
            f"or one of {', '.join(builtin)}."
        )
    return path


def load_recipe(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """``overrides`` maps dotted keys to values; ``*`` in a key means every entry at that level."""
    path = recipe_file(recipe)
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise CxrflowError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise CxrflowError(f"The recipe {path} is not valid TOML: {error}.") from error
    fields = _checked(fields, recipe).model_dump(mode="json")
    for network in fields["networks"].values():
        if network["weights"] is not None and not is_remote(network["weights"]):
            network["weights"] = str(path.parent / Path(network["weights"]).expanduser())
        if (place := backbone_path(network["backbone"])) and not is_remote(place):
            beside = (path.parent / Path(place).expanduser()).absolute()
            network["backbone"] = network["backbone"].replace(place, str(beside), 1)
    for part in (*fields["networks"].values(), *fields["members"].values()):
        if names_code(part["step"] or ""):
            part["step"] = str((path.parent / Path(part["step"]).expanduser()).absolute())
    for key, value in (overrides or {}).items():
        _override(fields, key.split("."), value, key)
    return _checked(fields, recipe)


def parse_value(text: str) -> Any:
    """An override as typed: TOML, or else plain text; ``none`` clears a field."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return None if text == "none" else text


def _override(node: Any, path: list[str], value: Any, key: str) -> None:
    step, *rest = path
    children: dict[str, Any] = {}
    if isinstance(node, dict | list):
        children = {str(c): c for c in (node if isinstance(node, dict) else range(len(node)))}
    if step != "*" and step not in children:
        nearest = difflib.get_close_matches(step, children, n=12, cutoff=0)
        fix = f"Use one of {', '.join(nearest)}" if nearest else "Set the whole table, as {a = 1}"
        raise CxrflowError(f"--set {key}: the recipe has no key {step!r} there. {fix}.")
    if not children:
        raise CxrflowError(f"--set {key}: * matches nothing in this recipe.")
    for child in children.values() if step == "*" else [children[step]]:
        if rest:
            _override(node[child], rest, value, key)
        else:
            node[child] = value


def _checked(fields: dict[str, Any], name: object) -> Recipe:
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        faults = "; ".join(_describe(fault) for fault in error.errors()[:3])
        raise CxrflowError(f"The recipe {name} is not valid: {faults}.") from None


def _describe(fault: Mapping[str, Any]) -> str:
    place = ".".join(str(part) for part in fault["loc"])
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        keys = _all_keys()
        nearest = difflib.get_close_matches(str(fault["loc"][-1]), keys, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "remove it"
        return f"unknown key {place} ({hint})"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def _all_keys() -> set[str]:
    schema = Recipe.model_json_schema()
    return {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
