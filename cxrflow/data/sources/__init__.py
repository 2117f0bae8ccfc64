"""From a folder or an S3 prefix to its files, and from files to image ids."""
