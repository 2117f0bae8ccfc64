"""Turning a command line into the keywords of the Python API, to run here or on a cluster."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from typer import BadParameter, Typer, TyperException
from typer.main import get_group

from cxrflow.commands.grammar import PANELS
from cxrflow.errors import CxrflowError

Runner = Callable[[str, dict[str, Any]], None]
"""Takes a command's name and its keywords."""


class WrongUsage(CxrflowError):
    """A command line that cxrflow would end with exit status 2."""


def build_app(run: Runner, **settings: Any) -> Typer:
    """A Typer application that hands every command to ``run``."""
    app = Typer(**settings)
    for panel, commands in PANELS.items():
        for name, (summary, parameters) in commands.items():
            app.command(name, help=summary, rich_help_panel=panel)(_callback(run, name, parameters))
    return app


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The keywords that ``cxrflow WORDS`` gives, leaving out defaults and the environment's."""
    commands = dict(get_group(build_app(lambda name, keywords: None)).commands)
    del commands["submit"]
    if not words or words[0] not in commands:
        raise WrongUsage(f"A job is a .toml file, or -- and then one of {', '.join(commands)}.")
    try:
        context = commands[words[0]].make_context(words[0], list(words[1:]), help_option_names=[])
        sources = {name: context.get_parameter_source(name) for name in context.params}
        typed = [
            name for name, source in sources.items() if source and source.name == "COMMANDLINE"
        ]
        return _keywords({name: context.params[name] for name in typed})
    except TyperException as error:
        raise WrongUsage(f"cxrflow {words[0]}: {error.format_message()}") from None


def _callback(run: Runner, name: str, parameters: list[Parameter]) -> Callable[..., None]:
    def callback(**values: Any) -> None:
        run(name, _keywords(values))

    vars(callback)["__signature__"] = Signature(parameters)
    callback.__annotations__ = {p.name: p.annotation for p in parameters}
    return callback


def _keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what was not given, and parse the flags whose text stands for a dict or a list."""
    given = {name: value for name, value in values.items() if value is not None}
    if "set" in given:
        from cxrflow.models.recipes.loading import parse_value

        given["set"] = {k: parse_value(v) for k, v in _pairs("--set", given["set"]).items()}
    if "map" in given:
        given["map"] = _pairs("--map", given["map"])
    for name in ("classes", "findings"):
        if len(given.get(name, ())) == 1:
            given[name] = given[name][0].split(",")
    return given


def _pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    """Split each ``key=value`` of a repeated flag."""
    for text in texts:
        if "=" not in text:
            raise BadParameter(f"{text!r} has no =", param_hint=flag)
    return {key.strip(): value.strip() for key, _, value in (t.partition("=") for t in texts)}
