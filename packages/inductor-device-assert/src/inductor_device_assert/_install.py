"""Put the hooks into torch as its compiler is imported, and take them out."""

from __future__ import annotations

import os
import warnings
from functools import partial
from importlib import import_module

from ._hooks.patches import Patches
from ._import_watch import ImportWatch

# Each group of hooks goes in when the torch module that it needs has been imported in full.
_STAGES = {
    "torch._dynamo": ("capture", "ops", "precompile"),
    "torch._inductor.compile_fx": (
        "stamp",
        "partition",
        "lower",
        "schedule",
        "emit",
        "wrapper",
    ),
}

_watch = ImportWatch()
_patches: Patches | None = None


def autoload() -> None:
    """The `torch.backends` entry point."""
    if os.environ.get("INDUCTOR_DEVICE_ASSERT") != "0":
        install()


def install() -> None:
    """Make graphs compiled from now on use fused, recorded asserts. `import torch` calls this."""
    global _patches
    if _patches is None:
        _patches = Patches()
        for trigger, hooks in _STAGES.items():
            if _patches is not None:
                _watch.after(trigger, partial(_apply, _patches, hooks))


def uninstall() -> None:
    """Give stock torch back. Graphs that are already compiled keep their checks."""
    global _patches
    _watch.waiting.clear()
    if _patches is not None:
        _patches.undo()
        _patches = None


def _apply(patches: Patches, hooks: tuple[str, ...]) -> None:
    for hook in hooks:
        try:
            import_module(f"{__package__}._hooks.{hook}").apply(patches)
        except Exception as error:  # This runs inside one of torch's imports, which must go on.
            uninstall()
            warnings.warn(
                f"inductor-device-assert is off, and asserts behave as in stock torch: "
                f"its {hook!r} hook does not fit this torch ({error!r})",
                RuntimeWarning,
                stacklevel=2,
            )
            return
