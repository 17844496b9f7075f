"""What cached code depends on in this package."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def fingerprint() -> str:
    """A hash of the package's source. A version number would miss installs from git."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
