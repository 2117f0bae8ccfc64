"""Testing models: metrics with intervals, ablations, the audit and the report."""
