"""Patch torch as its compiler is imported, and undo that. This needs only the standard library.

table         all that is patched, with its signature and the reason
patches       how a patch is made, checked and undone
import_watch  waits for torch's modules to be imported
fingerprint   a hash of the package, for the compile caches
"""

from __future__ import annotations

import dis
import os
import warnings
from functools import partial, reduce
from importlib import import_module

from .import_watch import ImportWatch
from .patches import Patches, check_signature
from .table import PATCHES, TRIGGERS

_PACKAGE = __name__.partition(".")[0]

_watch = ImportWatch()
_patches: Patches | None = None
_applied: set[str] = set()
_off = "install() has not been called, and `import torch` has not loaded the package"


def autoload() -> None:
    """The `torch.backends` entry point."""
    global _off
    setting = os.environ.get("INDUCTOR_DEVICE_ASSERT", "").strip().lower()
    if setting == "0":
        _off = "INDUCTOR_DEVICE_ASSERT=0"
        return
    install()
    if setting == "checked":
        import_module("torch._inductor.compile_fx")
        import_module(f"{_PACKAGE}._checked.block").check_process()
    elif setting not in ("", "1"):
        warnings.warn(f"INDUCTOR_DEVICE_ASSERT is {setting!r}, not 0, 1 or checked", stacklevel=2)


def install() -> None:
    """Make graphs compiled from now on use fused, recorded asserts. `import torch` calls this."""
    global _patches
    if _patches is None:
        _patches = Patches()
        for group, trigger in TRIGGERS.items():
            if _patches is not None:
                _watch.after(trigger, partial(_apply, _patches, group))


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
    """For the hooks on "export", "capture" and "lowering": "active", or why they are not."""
    return {
        group: "active" if group in _applied else f"waiting for {trigger}" if _patches else _off
        for group, trigger in TRIGGERS.items()
    }


def turn_off_if_misfit(error: BaseException | None) -> bool:
    """Turn the hooks off if the error, or its cause, shows that they misuse this torch.

    That is so if our own code tripped over a call or an attribute, and did not mean to raise.
    """
    while error is not None and _patches is not None:
        last = error.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        if last is not None and isinstance(error, (TypeError, AttributeError, ImportError)):
            module = last.tb_frame.f_globals.get("__name__", "")
            is_meant = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
            if module.startswith(f"{_PACKAGE}.") and not is_meant:
                _turn_off(module.removeprefix(f"{_PACKAGE}."), error)
                return True
        error = error.__cause__ or error.__context__
    return False


def _apply(patches: Patches, group: str) -> None:
    for patch in PATCHES[group]:
        try:
            module, name = patch.hook.split(":")
            hook = getattr(import_module(f"{_PACKAGE}.{module}"), name)
            module, path = patch.target.split(":")
            *parents, name = path.split(".")
            owner = reduce(getattr, parents, import_module(module))
            if patch.signature is None:
                hook(patches)
            else:
                check_signature(getattr(owner, name), patch.signature)
                patches.wrap(owner, name, hook)
        except Exception as error:  # This runs inside one of torch's imports, which must go on.
            return _turn_off(f"its hook on {patch.target}", error)
    _applied.add(group)
    return None


def _turn_off(what: str, error: BaseException) -> None:
    global _off
    uninstall()
    _off = f"{what} does not fit this torch ({error!r})"
    warnings.warn(
        f"inductor-device-assert is off, and asserts behave as in stock torch: {_off}",
        RuntimeWarning,
        stacklevel=2,
    )
