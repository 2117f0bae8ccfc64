"""The command line: parse, call the Python API, print."""

import os
import sys

from cxrflow.errors import CxrflowError
from cxrflow.hardware import collect_garbage_seldom


def main() -> None:
    collect_garbage_seldom()
    from cxrflow.cli.commands import app

    # Lance logs every retried commit, which is routine when jobs share a store.
    os.environ.setdefault("LANCE_LOG", "error")
    try:
        app(prog_name="cxrflow")
    except (CxrflowError, OSError) as error:
        if os.environ.get("CXRFLOW_TRACEBACK"):
            raise
        from cxrflow.cli.printing import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
