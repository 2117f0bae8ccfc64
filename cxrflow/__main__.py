"""``python -m cxrflow``."""

from cxrflow.cli import main

main()
