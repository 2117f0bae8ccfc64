"""The list of commands."""

from typing import Annotated

from typer import Option, Typer

from cxrflow import __version__
from cxrflow.cli import cluster, jobs, reads, upkeep

app = Typer(
    help="Turn chest X-rays into stored features, models and predictions that you can query.",
    epilog="Start with `cxrflow demo`, which needs no data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS = {
    "Jobs": (
        jobs.demo,
        jobs.run,
        jobs.ingest,
        jobs.extract,
        jobs.train,
        jobs.score,
        jobs.evaluate,
        jobs.threshold,
        cluster.submit,
    ),
    "Looking": (
        reads.query,
        reads.status,
        reads.show,
        reads.similar,
        reads.explain,
        reads.ablate,
        reads.recipes,
    ),
    "Upkeep": (
        upkeep.verify,
        upkeep.compact,
        upkeep.remove,
        upkeep.forget,
        upkeep.export,
        upkeep.import_,
    ),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise SystemExit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
