"""A user's own Python: loading it by name, fingerprinting it, and copying it to workers."""
