"""cxrflow timed beside its peers, on the same cores and inputs: `python -m benchmarks`."""
