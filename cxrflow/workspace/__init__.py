"""The Python API: every verb of the CLI, on one store.

Each verb imports what it needs, since loading all the packages takes longer than a query does.
"""

from cxrflow.workspace.jobs import Jobs
from cxrflow.workspace.reads import Reads
from cxrflow.workspace.upkeep import Upkeep


class Workspace(Jobs, Reads, Upkeep):
    """A store and the jobs that work on it. Get one from ``cxrflow.open``."""
