"""A distributed feature store and batch system for chest X-rays."""
