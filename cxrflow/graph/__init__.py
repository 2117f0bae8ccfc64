"""Steps, the cached functions of an image id, and the loop that computes what is pending."""
