"""Models: recipes, heads, fitting, manifests, publishing, prediction and bundles."""
