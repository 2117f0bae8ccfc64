"""Running a parsed command: call its ``Workspace`` verb, and print the result."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from typer import BadParameter, Exit, Option, confirm

import cxrflow
from cxrflow.cli import computed, ingested, listings, summaries
from cxrflow.cli.printing import Output, printable
from cxrflow.commands.parsing import WrongUsage, build_app
from cxrflow.errors import CxrflowError

_PRINTERS: dict[str, Callable[[Output, Any], None]] = {
    "demo": summaries.demo,
    "run": summaries.train,
    "ingest": ingested.ingest,
    "extract": summaries.extract,
    "compute": computed.step,
    "import-features": computed.features,
    "train": summaries.train,
    "score": summaries.score,
    "evaluate": summaries.evaluate,
    "threshold": summaries.threshold,
    "query": listings.rows,
    "status": listings.status,
    "show": listings.image,
    "similar": listings.neighbours,
    "explain": listings.explanation,
    "ablate": listings.ablations,
    "recipes": listings.recipes,
    "layouts": ingested.layouts,
    "verify": summaries.verdict,
    "compact": summaries.cleaned,
    "remove": summaries.cleaned,
    "forget": summaries.erasure,
    "export": summaries.exported,
    "import": summaries.imported,
}


def _run(command: str, keywords: dict[str, Any]) -> None:
    out = Output(keywords.pop("store", None), keywords.pop("as_json"), keywords)
    if command == "submit":
        _submit(out, **keywords)
        return
    name = "import_" if command == "import" else command.replace("-", "_")
    verb = getattr(cxrflow.open(out.store), name)
    variadic = keywords.pop("models", None) or keywords.pop("images", ())
    if command == "forget" and not keywords["yes"]:
        summaries.erasure(replace(out, stream=sys.stderr), verb(*variadic, **keywords))
        if not sys.stdin.isatty():
            raise CxrflowError("Nothing was erased. To erase this, repeat the command with --yes.")
        keywords["yes"] = confirm("Erase this for good?", abort=True, err=True)
    result = verb(*variadic, **keywords)
    out.show(result, _PRINTERS[command])
    if command == "verify" and not result.ok:
        raise Exit(1)


def _submit(out: Output, job: list[str], address: str, wait: bool) -> None:
    """Opens no workspace, since the job may name its own store."""
    from cxrflow.commands.submit import submit

    is_file = job[0].endswith(".toml")
    try:
        sent = submit(
            address,
            job_file=job[0] if is_file else None,
            arguments=job[1:] if is_file else job,
            wait=wait,
            store=out.store,
            as_json=out.as_json,
            log=lambda line: print(printable(line.expandtabs()), file=sys.stderr, flush=True),
        )
    except WrongUsage as error:
        raise BadParameter(printable(str(error))) from None
    summary = f"Job {sent.job_id} {sent.status.lower()}." if wait else sent.job_id
    out.show(sent, lambda out, _: out.line(summary))
    if wait and sent.status != "SUCCEEDED":
        code = sent.exit_code or 1
        raise Exit(code if code > 0 else 128 - code)  # A signal, as a shell reports it.


def _print_version(asked: bool) -> None:
    if asked:
        print(cxrflow.__version__)
        raise SystemExit


def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app = build_app(
    _run,
    callback=_root,
    help="Turn chest X-rays into stored features, models and predictions that you can query.",
    epilog="Start with `cxrflow demo`, which needs no data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
