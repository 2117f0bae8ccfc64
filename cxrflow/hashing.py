"""Content hashes: the ids of images and artifacts, and the fingerprints of settings."""

import hashlib
import json


def content_hash(data: bytes) -> str:
    """SHA-256 in hex, as ``sha256sum`` prints it."""
    return hashlib.sha256(data).hexdigest()


def canonical_json(value: object) -> bytes:
    """JSON whose bytes depend on the value alone."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def fingerprint(*settings: object) -> str:
    """A 96-bit name for JSON-ready settings."""
    return content_hash(canonical_json(settings))[:24]
