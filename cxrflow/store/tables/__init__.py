"""Primary-keyed Lance tables: versions, merges, checksums and damage."""
