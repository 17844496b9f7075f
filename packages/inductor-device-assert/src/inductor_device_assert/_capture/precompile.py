"""Keep Dynamo's precompile cache apart from stock's and from other versions'."""

from __future__ import annotations

import hashlib
from typing import Any

from torch._dynamo.package import CompilePackage

from .._fingerprint import fingerprint
from .._hooks.patches import Function, Patches


def apply(patches: Patches) -> None:
    patches.wrap(CompilePackage, "source_id_from_fn", _source_id)


def _source_id(original: Function, function: Any) -> str:
    return hashlib.sha256((original(function) + fingerprint()).encode()).hexdigest()
