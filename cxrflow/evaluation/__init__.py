"""Measuring how well a model does."""
