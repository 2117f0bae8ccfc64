"""Read-only SQL over a store's views, in DuckDB."""
