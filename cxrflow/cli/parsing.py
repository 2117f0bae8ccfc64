"""Reading a command line without running it, for a job that will run elsewhere."""

from collections.abc import Sequence
from typing import Any

from typer import TyperException
from typer.main import get_group

from cxrflow.cli.flags import pairs
from cxrflow.errors import CxrflowError


class WrongUsage(CxrflowError):
    """A command line that cxrflow would end with exit status 2."""


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The value of each parameter that ``cxrflow WORDS`` gives, leaving out the environment's."""
    from cxrflow.cli.commands import app

    commands = {name: run for name, run in get_group(app).commands.items() if name != "submit"}
    if not words or words[0] not in commands:
        raise WrongUsage(f"A job is a .toml file, or -- and then one of {', '.join(commands)}.")
    try:
        context = commands[words[0]].make_context(words[0], list(words[1:]), help_option_names=[])
        if "set" in context.params:
            context.params["set"] = pairs("--set", context.params["set"])
    except TyperException as error:
        raise WrongUsage(f"cxrflow {words[0]}: {error.format_message()}") from None
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {
        name: context.params[name]
        for name, source in sources.items()
        if source is not None and source.name == "COMMANDLINE"
    }
