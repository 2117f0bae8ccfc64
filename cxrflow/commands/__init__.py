"""Commands as data: their grammar, job files, and submitting one to a cluster."""
