"""Users' steps: the decorator, what they may return, running them, and what a store keeps."""
