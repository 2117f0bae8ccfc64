"""Runs a stage over batches, or fans out long tasks, in this process or on Ray."""
