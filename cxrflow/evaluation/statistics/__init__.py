"""Metrics with confidence intervals, from arrays of outcomes.

Start at `summary`. Each class is measured against the rest through the task's masks.
"""
