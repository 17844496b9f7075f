"""Keep a failed step's gradients out of the weights, with hooks on every `torch.optim` optimizer.

torch's fused kernels skip a step if `optimizer.found_inf` is 1, so they are given the status. Any
other optimizer waits for the last check, though not for the rest of backward.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import optim
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import ranks, threads
from .deferred_block import Block, current_block, open_blocks
from .user_graphs import current_capture

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)

_states_before: WeakKeyDictionary[optim.Optimizer, int] = WeakKeyDictionary()
"""For an optimizer that is stepping inside a block, how many parameters had state."""


@threads.untraced
def watch() -> None:
    if _before_step not in _global_optimizer_pre_hooks.values():
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    return _start(optimizer, args, kwargs) if _runs_hooks(optimizer) else None


def _after_step(optimizer: Any, *_: object) -> None:
    if _runs_hooks(optimizer):
        _finish(optimizer)


def _runs_hooks(optimizer: Any) -> bool:
    """Dynamo traces this, and breaks the graph at the hooks, as torch's optimizers do anyway.

    Outside a block, they matter only to a fused optimizer that may be captured into a CUDA graph.
    """
    if not torch.compiler.is_dynamo_compiling():
        return True
    is_fused = type(optimizer) in _FUSABLE and optimizer.defaults.get("fused")
    return bool(is_fused or len(open_blocks)) and _should_break()


def _should_break() -> bool:
    """A whole graph skips its own writes. It can't hear from other ranks, so that is an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tx, block = InstructionTranslator.current_tx(), current_block()
    return not (tx.one_graph or tx.error_on_graph_break) or bool(block and block.group)


# This is `torch.compiler.assume_constant_result`, without its import of Dynamo.
vars(_should_break)["_dynamo_marked_constant"] = True


@threads.untraced
def _start(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _restore_found_inf(optimizer)  # A step that raises does not reach the second hook.
    if current_block() is None and current_capture() is None:
        return None
    _states_before[optimizer] = len(optimizer.state)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    # torch's optimizers change nothing before they call a closure.
    if not callable(closure) or not type(optimizer).__module__.startswith("torch.optim."):
        _protect(optimizer)
    if not callable(closure):
        return None
    protected = partial(_then_protect, optimizer, closure)
    if "closure" in kwargs:
        return args, {**kwargs, "closure": protected}
    return (args[0], protected, *args[2:]), kwargs


def _then_protect(optimizer: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _protect(optimizer)
    return loss


@threads.untraced
def _protect(optimizer: Any) -> None:
    try:
        _skip_or_wait(optimizer)
    except BaseException:
        _reset_scaler(optimizer)
        raise


def _reset_scaler(optimizer: Any) -> None:
    """Left in the middle of its `step`, a `GradScaler` would unscale the next gradients wrongly."""
    for frame, _ in traceback.walk_stack(None):
        is_step = frame.f_code.co_name == "step" and "self" in frame.f_code.co_varnames
        if is_step and isinstance(scaler := frame.f_locals["self"], torch.amp.GradScaler):
            scaler._per_optimizer_states.clear()
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)


def _skip_or_wait(optimizer: Any) -> None:
    block, device = current_block(), _fused_device(optimizer)
    if threads.may_be_capturing():
        if capture := current_capture():
            if device is None:
                capture.add_unprotected("an optimizer that is not fused", writes=True)
            elif (found_inf := capture.found_inf()) is not None:
                _set_found_inf(optimizer, found_inf)
    elif block is None:
        return
    elif device is not None and (block.group is None or ranks.agrees_on(block.group, device)):
        status = block.status_for(device, threads.current_stream(device))
        block.raise_if_posted(status)
        if block.group is not None:
            block.agree_on_device(status)
        _set_found_inf(optimizer, status.found_inf)
    elif block.group is None:
        block.settle()
    elif error := block.take_error():
        raise error


def _fused_device(optimizer: Any) -> torch.device | None:
    """The GPU on which fused kernels make the whole step. A subclass may do more than they do."""
    groups = optimizer.param_groups
    if type(optimizer) not in _FUSABLE or not all(group.get("fused") for group in groups):
        return None
    devices = {weight.device for group in groups for weight in group["params"]}
    return device if len(devices) == 1 and (device := devices.pop()).type == "cuda" else None


def _set_found_inf(optimizer: Any, found_inf: torch.Tensor) -> None:
    _restore_found_inf(optimizer)
    scalers = getattr(optimizer, "found_inf", None)
    optimizer.found_inf = found_inf if scalers is None else torch.maximum(scalers, found_inf)
    optimizer._found_inf_swap = optimizer.found_inf, scalers


def _restore_found_inf(optimizer: Any) -> None:
    """A `GradScaler` sets the same attribute, and expects to find it there afterwards."""
    ours, scalers = vars(optimizer).pop("_found_inf_swap", (None, None))
    if ours is not None and getattr(optimizer, "found_inf", None) is ours:
        del optimizer.found_inf
        if scalers is not None:
            optimizer.found_inf = scalers


@threads.untraced
def _finish(optimizer: Any) -> None:
    _restore_found_inf(optimizer)
    before, block = _states_before.pop(optimizer, None), current_block()
    if block and before is not None and len(optimizer.state) > before:
        _drop_if_skipped(block, optimizer, list(itertools.islice(optimizer.state, before, None)))


def _drop_if_skipped(block: Block, optimizer: Any, weights: list[torch.Tensor]) -> None:
    """A first step makes its state even if it is skipped, and SGD's is then garbage."""
    if threads.may_be_capturing():
        return
    skipped = [status.found_inf.clone() for status in block.statuses.values()]
    has_failed = block.has_failed

    def undo() -> None:
        for weight in weights if has_failed or any(skipped) else ():
            optimizer.state.pop(weight, None)

    block.undo.append(undo)
