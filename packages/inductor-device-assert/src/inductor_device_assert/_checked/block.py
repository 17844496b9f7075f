"""Enter and leave `checked()`."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import torch._inductor.compile_fx  # noqa: F401  Its import applies the patches.
from torch import nn

from .._install import install, status
from .._install.patches import Patches
from .._runtime import optimizers, ranks, threads
from .._runtime.deferred_block import current_block, enter_block, leave_block, open_blocks
from . import eager_guards, module_calls, modules, watcher
from .diagnosis import explain
from .selection import CHECKS, DEFAULT, Selection, names, refuse_unknown_modules
from .watcher import Watcher

_lock = threading.Lock()
_patches: dict[Any, Patches] = {}
"""Those that only a block needs, by the module that makes them."""


def make(
    model: Any, checks: Any, chosen: Any, group: Any, on_failure: Any, save_to: Any
) -> Watcher:
    install()
    if (state := status()["lowering"]) != "active":
        raise RuntimeError(f"checked() can't check anything: {state}")
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"checked() takes an nn.Module or None, not {type(model).__name__}")
    if not (on_failure is None or callable(on_failure)):
        raise TypeError(
            f"checked(): on_failure must be a function of the error, not {on_failure!r}"
        )
    selection = Selection(
        checks=names("checked(): checks", DEFAULT if checks is None else checks, CHECKS),
        modules=None if chosen is None else names("checked(): modules", chosen),
        by_block=True,
    )
    root = None if model is None else modules.unwrapped(model)
    if root is not None:
        refuse_unknown_modules("checked()", selection, set(modules.paths(root).values()))
    folder = None if save_to is None else Path(save_to).expanduser().absolute()
    return Watcher(root, selection, group, on_failure, folder)


@threads.untraced
def enter(new: Watcher, group: Any) -> Any:
    """Returns the listener of an enclosing `checked()`."""
    optimizers.watch()
    with _lock:
        for module in {eager_guards, module_calls} - _patches.keys():
            module.install(_patches.setdefault(module, Patches()))
        watcher.push(new)
    enter_block(None)
    block = current_block()
    assert block is not None
    outer, block.listener = block.listener, new
    block.group = group or block.group
    return outer


@threads.untraced
def leave(old: Watcher, outer: Any, raised: BaseException | None, is_alone: bool = False) -> None:
    block = current_block()
    assert block is not None
    error = None
    try:
        world = old.join_world(block)
        if is_alone or ranks.is_joining(block.group) or (world and not world.leaves_together()):
            block.group = None
        old.after_step()
        if raised is None:
            old.confirm(block)
            old.test_last_gradients()
        elif hasattr(raised, "lineno") and hasattr(raised, "annotation"):
            old.describe(raised)
        elif isinstance(raised, ValueError):
            explain(raised, old.step.last_calls())
        if raised is None or (isinstance(raised, Exception) and raised is not block.agreed):
            error = block.take_error(alone_if_none=raised is not None)
    finally:
        # All is known, or the block is being abandoned, so leaving it needs no other rank.
        block.listener, block.group = outer, None
        with _lock:
            watcher.pop(old)
            if not watcher.open_watchers:
                _patches.pop(module_calls).undo()
                # The dispatcher crashes if a kernel goes while another thread is about to use it.
                if threading.active_count() == 1:
                    _patches.pop(eager_guards).undo()
        leave_block(None, raised)
    if error is not None:
        if raised is not None:
            raise error
        old.report(error, old.step)


def check_process() -> None:
    """`INDUCTOR_DEVICE_ASSERT=checked`."""
    new = watcher.of_process = make(None, None, None, None, None, None)
    enter(new, None)
    atexit.register(_at_exit, new, os.getpid())


def _at_exit(old: Watcher, process: int) -> None:
    if os.getpid() != process or current_block() is None:
        return
    try:
        leave(old, None, None, is_alone=True)
    except Exception:  # Python would print this, and exit as if all were well.
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _in_forked_child() -> None:
    for block in open_blocks.values():
        block.statuses.clear()
        block.has_failed = False
    for each in watcher.open_watchers:
        each.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
