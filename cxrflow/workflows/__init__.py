"""The jobs: work out what is pending, run it on an engine, commit the rows."""
