"""The error that cxrflow raises for anything a user can put right."""


class CxrflowError(Exception):
    """A failure whose message gives the cause and the fix; the CLI shows it with no traceback."""
