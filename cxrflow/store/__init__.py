"""Lance tables, artifacts and SQL views. No other package imports Lance or DuckDB."""
