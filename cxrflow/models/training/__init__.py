"""Training a recipe: binding it to weights, fine-tuning, and fitting heads on each split."""
