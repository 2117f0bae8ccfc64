"""Looking after a store: listing, verifying, repairing, compacting and erasing."""
