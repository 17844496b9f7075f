"""Keep a failed step's gradients out of the weights, with hooks on every `torch.optim` optimizer.

torch's fused kernels skip a step if `optimizer.found_inf` is 1, so they are given the status. Any
other optimizer waits for the last check, though not for the rest of backward.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import ranks, threads
from .deferred_block import Block, current_block, open_blocks, open_groups
from .user_graphs import current_capture

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)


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


for _hook in (_before_step, _after_step):
    threads.never_compiled_alone(_hook)


def _runs_hooks(optimizer: Any) -> bool:
    """Dynamo may trace this. It breaks the graph at the hooks, as torch's optimizers do anyway."""
    if not torch.compiler.is_dynamo_compiling():
        return True
    if _is_torchs(optimizer):
        return _may_break()
    # A whole graph skips its own writes. It can't hear from other ranks, so that is an error.
    return bool(len(open_blocks)) and (_may_break() or bool(len(open_groups)))


def _is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _may_break() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tx = InstructionTranslator.current_tx()
    return not (tx.one_graph or tx.error_on_graph_break)


# This is `torch.compiler.assume_constant_result`, without its import of Dynamo.
vars(_may_break)["_dynamo_marked_constant"] = True


@threads.untraced
def _start(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _restore_found_inf(optimizer)  # A step that raises does not reach the second hook.
    if (block := current_block()) is None and current_capture() is None:
        return None
    if block:
        state, weights = optimizer.state, weights_of(optimizer)
        if len(state) != len(weights) or not all(state.values()):
            block.stateless[id(optimizer)] = [w for w in weights if not state.get(w)]
    is_positional = len(args) > 1 and _parameters(optimizer.__class__)[1:2] == ["closure"]
    closure = args[1] if is_positional else kwargs.get("closure")
    # torch's optimizers change nothing before they call a closure.
    if not callable(closure) or not (_is_torchs(optimizer) or (block and block.listener)):
        _protect(optimizer)
    if not callable(closure):
        return None
    protected = partial(_then_protect, optimizer, closure)
    if is_positional:
        return (args[0], protected, *args[2:]), kwargs
    return args, {**kwargs, "closure": protected}


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@functools.cache
def _parameters(kind: Any) -> list[str]:
    return list(inspect.signature(kind.step).parameters)


def _then_protect(optimizer: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _protect(optimizer)
    return loss


@threads.untraced
def _protect(optimizer: Any) -> None:
    try:
        if (block := current_block()) and block.listener and not threads.may_be_capturing():
            block.listener.end_step(optimizer, partial(_skip_or_wait, optimizer))
        else:
            _skip_or_wait(optimizer)
    except BaseException:
        _reset_scaler(optimizer)
        _finish(optimizer)
        raise


def _reset_scaler(optimizer: Any) -> None:
    """Left in the middle of its `step`, a `GradScaler` would unscale the next gradients wrongly."""
    for frame, _ in traceback.walk_stack(None):
        is_step = frame.f_code.co_name == "step" and "self" in frame.f_code.co_varnames
        if is_step and isinstance(scaler := frame.f_locals["self"], torch.amp.GradScaler):
            scaler._per_optimizer_states.clear()
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)


def _skip_or_wait(optimizer: Any) -> torch.Tensor | None:
    """Returns the flag by which the device will skip the step, if the host has not waited."""
    block, device = current_block(), _fused_device(optimizer)
    if threads.may_be_capturing():
        if capture := current_capture():
            capture.has_optimizer = True
            if device is None:
                capture.add_unprotected("an optimizer that is not fused", writes=True)
                return None
            if block and block.listener:
                capture.step = block.listener.capture_step(optimizer, capture.step)
            if (found_inf := capture.found_inf()) is not None:
                _set_found_inf(optimizer, found_inf)
    elif block is None:
        pass
    elif device is not None and (block.group is None or _agrees_on(block, device)):
        status = block.status_for(device, threads.current_stream(device))
        block.raise_if_posted(status)
        if block.group is not None:
            block.agree_on_device(status)
        _set_found_inf(optimizer, status.found_inf)
        return status.found_inf
    else:
        block.raise_if_failed()
    return None


def _agrees_on(block: Block, device: torch.device) -> bool:
    """To go on after a failure, the ranks must all hear of it before the next step."""
    goes_on = block.listener is not None and block.listener.goes_on
    return block.group is not None and not goes_on and ranks.agrees_on(block.group, device)


def _fused_device(optimizer: Any) -> torch.device | None:
    """The GPU on which fused kernels make the whole step. A subclass may do more than they do."""
    groups = optimizer.param_groups
    if type(optimizer) not in _FUSABLE or not all(group.get("fused") for group in groups):
        return None
    weights = weights_of(optimizer)
    is_on_one_gpu = len(set(map(torch.Tensor.get_device, weights))) == 1 and weights[0].is_cuda
    return weights[0].device if is_on_one_gpu else None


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
    if (block := current_block()) is None:
        return
    if block.listener:
        block.listener.after_step()
    if new := [w for w in block.stateless.pop(id(optimizer), ()) if optimizer.state.get(w)]:
        _drop_if_skipped(block, optimizer, new)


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
