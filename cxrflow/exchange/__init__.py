"""Features made elsewhere coming in, and stored rows going out to PyTorch."""
