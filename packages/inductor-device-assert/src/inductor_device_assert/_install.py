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
    "torch._export.non_strict_utils": ("_capture.export",),
    "torch._dynamo": (
        "ops",
        "_capture.trace",
        "_capture.branches",
        "_capture.calls",
        "_capture.failure_path",
        "pieces",
        "_capture.precompile",
    ),
    "torch._inductor.compile_fx": (
        "inductor.stamp",
        "inductor.partition",
        "inductor.reinplace",
        "inductor.lower",
        "inductor.schedule",
        "inductor.emit",
        "inductor.wrapper",
    ),
}

_watch = ImportWatch()
_patches: Patches | None = None
_applied: set[str] = set()
_off = "install() has not been called, and `import torch` has not loaded the package"


def autoload() -> None:
    """The `torch.backends` entry point."""
    global _off
    if os.environ.get("INDUCTOR_DEVICE_ASSERT") == "0":
        _off = "INDUCTOR_DEVICE_ASSERT=0"
    else:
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
    global _patches, _off
    _off = "uninstall() was called"
    _applied.clear()
    _watch.waiting.clear()
    if _patches is not None:
        _patches.undo()
        _patches = None


def status() -> dict[str, str]:
    """For each hook: "active", or why it is not."""
    return {
        hook: "active" if hook in _applied else f"waiting for {trigger}" if _patches else _off
        for trigger, hooks in _STAGES.items()
        for hook in hooks
    }


def turn_off_if_misfit(error: Exception) -> bool:
    return False


def _apply(patches: Patches, hooks: tuple[str, ...]) -> None:
    global _off
    for hook in hooks:
        try:
            import_module(f"{__package__}.{'' if hook[0] == '_' else '_hooks.'}{hook}").apply(
                patches
            )
            _applied.add(hook)
        except Exception as error:  # This runs inside one of torch's imports, which must go on.
            uninstall()
            _off = f"its {hook!r} hook does not fit this torch ({error!r})"
            warnings.warn(
                f"inductor-device-assert is off, and asserts behave as in stock torch: {_off}",
                RuntimeWarning,
                stacklevel=2,
            )
            return
