"""The command that sends other commands to a cluster."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from cxrflow.cli.parsing import WrongUsage
from cxrflow.cli.printing import Output, printable

if TYPE_CHECKING:
    from cxrflow.commands.submit import Submitted


def submit(
    job: Annotated[
        list[str],
        Argument(metavar="JOBFILE | -- ARGS", help="A .toml job file, or a cxrflow command."),
    ],
    address: Annotated[str, Option(help="The cluster's Jobs server, as http://HOST:8265.")],
    wait: Annotated[bool, Option(help="Stream the log, and exit as the job does.")] = True,
    store: Annotated[
        str | None,
        Option(
            help="For a job that names no store: s3://, or a path that every node mounts.",
            show_default="CXRFLOW_STORE",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Run a job on a Ray cluster."""
    from cxrflow.commands.submit import submit

    is_file = job[0].endswith(".toml")
    try:
        submitted = submit(
            address,
            job_file=job[0] if is_file else None,
            arguments=job[1:] if is_file else job,
            wait=wait,
            store=store,
            as_json=as_json,
            log=lambda line: print(printable(line.expandtabs()), file=sys.stderr, flush=True),
        )
    except WrongUsage as error:
        raise BadParameter(printable(str(error))) from None
    Output(store, as_json).show(submitted, _ending if wait else _job_id)
    if wait and submitted.status != "SUCCEEDED":
        code = submitted.exit_code or 1
        raise Exit(code if code > 0 else 128 - code)  # A signal, as a shell reports it.


def _ending(out: Output, submitted: "Submitted") -> None:
    out.line(f"Job {submitted.job_id} {submitted.status.lower()}.")


def _job_id(out: Output, submitted: "Submitted") -> None:
    out.line(submitted.job_id)
