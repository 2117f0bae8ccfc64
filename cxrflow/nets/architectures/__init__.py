"""Building each kind of backbone from the description in its weights file.

A description may come from anyone's store or bundle. It can pick among the architectures that timm
and transformers ship, list tensor operators, or ask for code that the user has named; no more.
"""
