"""Asserts under `torch.compile` that fail as in eager, fused into the generated kernels.

`import torch` imports this package, so nothing imported here may import torch.
"""

from ._deferred import deferred
from ._error import DeviceAssertionError
from ._install import install, uninstall

__all__ = ["DeviceAssertionError", "deferred", "install", "uninstall"]
