"""From the bytes of a file to upright grey pixels, and from those to the sizes a job needs."""
