"""The same work done as each library's own documentation would have it."""
