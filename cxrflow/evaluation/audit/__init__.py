"""Checks for leaks between training and test, and for shortcuts to the label."""
