"""Turning a model from elsewhere into a weights file: tensors, and JSON that describes them."""
