"""One image at a time: its heat map, and the stored images most like it."""
