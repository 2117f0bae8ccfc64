"""Recipes: what a model is made of, as checked data."""
