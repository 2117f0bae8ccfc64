"""Runtimes: eager torch, our graph compiler, and the check of one against the other."""
