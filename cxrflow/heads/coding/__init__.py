"""Coding features: over a dictionary of training rows, or as visual words."""
