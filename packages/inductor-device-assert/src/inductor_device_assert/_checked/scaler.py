"""Under a `GradScaler`, gradients may overflow: it skips that step, and lowers its scale.

So they are not tested, until the scale is so low that it can't be the cause.
"""

from __future__ import annotations

from collections import deque
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.amp import GradScaler

from .._install.patches import Function
from .._runtime import threads
from .._runtime.deferred_block import current_block
from . import watcher
from .floats import tensors_in

LEAST_SCALE = 2.0**-8

is_needed = False
"""Whether anything has been compiled that tests gradients."""

_scaled_passes: deque[int] = deque(maxlen=64)
_traced: WeakSet[GradScaler] = WeakSet()
"""Those that compiled code uses, which can't say which backward passes are theirs."""
_readings: WeakKeyDictionary[GradScaler, tuple[bool, threads.HostCopy]] = WeakKeyDictionary()


def is_scaled_backward() -> bool:
    return torch._C._current_graph_task_id() in _scaled_passes or any(map(_can_help, _traced))


def scale(original: Function, scaler: GradScaler, outputs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _note_traced(scaler)
        return original(scaler, outputs)
    scaled = original(scaler, outputs)
    if (is_needed or watcher.open_watchers) and scaler.is_enabled():
        _note(scaler, outputs, scaled)
    return scaled


def _note_traced(scaler: GradScaler) -> bool:
    if scaler.is_enabled():
        _traced.add(scaler)
    return True


vars(_note_traced)["_dynamo_marked_constant"] = True


@threads.untraced
def _note(scaler: GradScaler, losses: object, scaled: object) -> None:
    can_help = _can_help(scaler)
    for x in tensors_in(scaled) if can_help else ():
        if x.requires_grad:
            x.register_hook(lambda _: _scaled_passes.append(torch._C._current_graph_task_id()))
    if (active := watcher.current()) and "nan" in active.selection.checks:
        with active.place_of(needs_gradient=True):
            active.step.is_scaled = can_help
            for loss in tensors_in(losses):
                active.step.test_loss(loss)


def _can_help(scaler: GradScaler) -> bool:
    """On a GPU this goes by an earlier scale, so as not to wait."""
    if (scale := scaler._scale) is None or (scale.is_cuda and threads.capturing()):
        return True
    if not scale.is_cuda:
        return bool(scale >= LEAST_SCALE)
    known, copy = _readings.get(scaler) or (True, None)
    if copy is None or copy.has_arrived:
        known = copy is None or copy.value() >= LEAST_SCALE
        _readings[scaler] = known, threads.HostCopy(scale)
    return known


def step(original: Function, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not watcher.open_watchers:
        return original(scaler, optimizer, *args, **kwargs)
    return _step(original, scaler, optimizer, args, kwargs)


def _step(original: Function, scaler: GradScaler, optimizer: Any, args: Any, kwargs: Any) -> Any:
    block: Any = current_block()
    if not (block and block.listener and scaler.is_enabled()):
        return original(scaler, optimizer, *args, **kwargs)
    before = block.listener.ends
    block.listener.step.is_scaled |= scaler in _traced and _can_help(scaler)
    result = original(scaler, optimizer, *args, **kwargs)
    if block.listener.ends == before:  # It has skipped the optimizer's step, and so its hooks.
        try:
            block.listener.end_step(optimizer, block.raise_if_failed)
        except BaseException:
            scaler._per_optimizer_states.clear()
            raise
        finally:
            block.listener.after_step()
    return result
