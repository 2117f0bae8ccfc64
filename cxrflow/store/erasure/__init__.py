"""Finding and deleting all that the tables hold of some images and their patients."""
