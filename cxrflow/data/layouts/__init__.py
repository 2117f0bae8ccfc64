"""Layouts: how a published dataset names its files and writes its tables, as TOML and SQL."""
