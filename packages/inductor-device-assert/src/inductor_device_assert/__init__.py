"""Asserts under `torch.compile` that fail as in eager, fused into the generated kernels.

`import torch` imports this package, so nothing imported here may import torch.
"""

from typing import TYPE_CHECKING

from ._checked_block import checked
from ._deferred import deferred
from ._error import DeviceAssertionError
from ._install import install, status, uninstall

if TYPE_CHECKING:
    from ._capture.public_check import check

__all__ = ["DeviceAssertionError", "check", "checked", "deferred", "install", "status", "uninstall"]


def __getattr__(name: str) -> object:
    if name != "check":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._capture.public_check import check

    globals()[name] = check
    return check
