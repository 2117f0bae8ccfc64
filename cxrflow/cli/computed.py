"""The summaries of `compute` and `import-features`."""

from typing import TYPE_CHECKING

from cxrflow.cli.printing import Output, plural
from cxrflow.cli.summaries import counts

if TYPE_CHECKING:
    from cxrflow.exchange.importing import Imported
    from cxrflow.models.steps import ComputeResult


def step(out: Output, result: "ComputeResult") -> None:
    counts(out, f"Step {result.step}", result)
    out.next("query", f'from "{result.step}" limit 5')


def features(out: Output, result: "Imported") -> None:
    out.line(
        f"Features {result.name}: {plural(result.imported, 'vector')} of length {result.length:,} "
        f"imported, {result.cached:,} already stored."
    )
    out.next("similar", "IMAGE", "--features", result.name)
