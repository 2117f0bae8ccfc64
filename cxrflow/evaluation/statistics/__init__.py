"""Metrics with confidence intervals, from arrays of outcomes."""
