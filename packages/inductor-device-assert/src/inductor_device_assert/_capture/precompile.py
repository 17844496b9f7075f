"""Keep Dynamo's precompile cache apart from stock's and from other versions'."""

from __future__ import annotations

import hashlib

from .._install.fingerprint import fingerprint
from .._install.patches import Function


def source_id(original: Function, function: object) -> str:
    return hashlib.sha256((original(function) + fingerprint()).encode()).hexdigest()
