"""The text of docs/python.md, from the signatures and docstrings of the public API."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import cxrflow
from cxrflow import options

INTRODUCTION = """# Python reference

<!-- Written by `python schemas/generate.py`. Edit the docstrings, not this file. -->

[Commands and the Python API](commands.md#python) has examples."""
OPTION_GROUPS = [g for g in vars(options).values() if dataclasses.is_dataclass(g)]


def type_name(annotation: Any) -> str:
    """An annotation as source code writes it, without module paths."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"ForwardRef\('(\w+)'\)|(?<=list\[)'(\w+)'", r"\1\2", text)
    text = re.sub(r"(?<![\w.])(?!numpy|pyarrow|np\.|pa\.)(\w+\.)+", "", text)
    for short, full in (("Location", "str | PathLike"), ("pa", "pyarrow"), ("np", "numpy")):
        text = re.sub(rf"\b{short}\b", full, text)
    return text.replace("pyarrow.lib.", "pyarrow.").replace("PathLike[str]", "PathLike")


def prose(documented: Any) -> str:
    """The object's own docstring: not an inherited one, nor the one that dataclasses make up."""
    text = inspect.cleandoc(documented.__doc__ or "").replace("``", "`")
    return "" if text.startswith(f"{documented.__name__}(") else text


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in lines)


def declaration(name: str, function: Callable[..., Any]) -> str:
    signature, words = inspect.signature(function), []
    for p in signature.parameters.values():
        if p.name in ("self", "cls"):
            continue
        if p.kind == p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        typed = p.annotation is not p.empty and get_origin(p.annotation) is not Annotated
        default = "" if p.default is p.empty else f"{' = ' if typed else '='}{p.default!r}"
        words.append(stars + p.name + (f": {type_name(p.annotation)}" if typed else "") + default)
    returned = signature.return_annotation
    ending = "" if returned in (None, signature.empty) else f" -> {type_name(returned)}"
    text = f"{name}({', '.join(words)}){ending}"
    if len(text) > 96:
        unbroken = ", ".join(word.replace(" ", "\0") for word in words)
        lines = textwrap.indent(textwrap.fill(unbroken, 92), "    ").replace("\0", " ")
        text = f"{name}(\n{lines}\n){ending}"
    return f"```\n{text}\n```"


def entry(name: str, documented: Any, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if dataclasses.is_dataclass(documented):
        yield from (prose(documented), fields(documented))
    else:
        yield from (declaration(name, documented), prose(documented))


def methods(owner: type, prefix: str, level: int = 3) -> Iterator[str]:
    """The public methods that cxrflow defines, which leaves out scikit-learn's."""
    for name in dict.fromkeys(name for base in owner.__mro__ for name in vars(base)):
        method = None if name.startswith("_") else getattr(owner, name)
        ours = inspect.isroutine(method) and getattr(method, "__module__", "").startswith("cxrflow")
        if ours:
            yield from entry(f"{prefix}.{name}", method, level)


def fields(result: type) -> str:
    """A dataclass's fields, each with the string that follows it in the source."""
    notes = {}
    for base in filter(dataclasses.is_dataclass, result.__mro__):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, after in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                notes[field.target.id] = " ".join(after.value.value.split()).replace("``", "`")
    rows = [
        [f"`{f.name}`", f"`{type_name(f.type)}`", notes.get(f.name, "")]
        for f in dataclasses.fields(result)
    ]
    return table(["field", "type", "notes"], rows)


def returned(verb: Callable[..., Any]) -> Any:
    """A verb's return type. Classes that it imports only when called are looked up too."""
    verb = inspect.unwrap(verb)
    names = dict(verb.__globals__)
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(verb)))):
        if isinstance(node, ast.ImportFrom):
            for alias in (alias for alias in node.names if alias.name not in names):
                names[alias.name] = getattr(import_module(node.module), alias.name, None)
    return get_type_hints(verb, names)["return"]


def results(annotation: Any, found: dict[type, None]) -> None:
    """Add the dataclasses that an annotation names, and those of their fields."""
    for inner in get_args(annotation):
        results(inner, found)
    if dataclasses.is_dataclass(annotation) and annotation not in [*found, *OPTION_GROUPS]:
        found[annotation] = None
        for field in dataclasses.fields(annotation):
            results(field.type, found)


def sections() -> Iterator[str]:
    yield from (INTRODUCTION, "## The package")
    for name in cxrflow.__all__:
        if inspect.isfunction(function := getattr(cxrflow, name)):
            yield from entry(f"cxrflow.{name}", function)
    yield from ("### `cxrflow.CxrflowError`", prose(cxrflow.CxrflowError))

    yield from ("## Workspace", prose(cxrflow.Workspace))
    yield "Keywords shown without a type are described under [Options](#options)."
    yield from methods(cxrflow.Workspace, "ws")

    yield "## Options"
    for group in OPTION_GROUPS:
        rows = []
        for p in options.keywords(group):
            kind, text = get_args(p.annotation)
            rows.append([f"`{p.name}`", f"`{type_name(kind)}`", f"`{p.default!r}`", text])
        yield from (prose(group), table(["keyword", "type", "default", "meaning"], rows))

    model = returned(cxrflow.Workspace.model)
    yield from ("## What `ws.model` returns", prose(model), *methods(model, "model"))

    yield "## Results"
    found: dict[type, None] = {}
    for name, verb in (pair for base in cxrflow.Workspace.__bases__ for pair in vars(base).items()):
        if inspect.isfunction(verb) and not name.startswith("_") and name != "model":
            results(returned(verb), found)
    for result in found:
        yield from entry(result.__name__, result)

    yield from ("## `cxrflow.heads`", prose(cxrflow.heads).partition("\n\n")[0])
    for name in cxrflow.heads.__all__:
        yield from entry(name, member := getattr(cxrflow.heads, name))
        if inspect.isclass(member):
            yield from methods(member, name, level=4)


def page() -> str:
    return "\n\n".join(filter(None, sections())) + "\n"
