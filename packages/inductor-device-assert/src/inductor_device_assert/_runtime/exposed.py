"""Compiled code is *exposed* if it could do harm after a failure, and does not read the status.

Inside `deferred()`, the host waits for the checks so far before it runs such code.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch

from .._install.patches import Function
from . import threads
from .deferred_block import current_block, open_blocks
from .user_graphs import Capture, current_capture, open_captures

_WHAT = (
    "compiled code that would run on regardless. If that has no checks of its own, "
    "call it once inside deferred() before you capture it"
)


def wait_first(call: Function, writes: bool, written: Collection[int]) -> Function:
    """`writes` tells whether the harm would last. `written` are the positions of the inputs."""

    @functools.wraps(call)
    def after_the_checks(args: list[Any]) -> Any:
        if open_captures and threads.may_be_capturing():
            if (capture := current_capture()) and writes:
                capture.add_unprotected(_WHAT, writes)
            elif capture:
                _zero_integers_on_failure(capture, args)
        elif open_blocks and (block := current_block()):
            block.settle(args[at] for at in written)
            results = call(args)
            block.undo_writes()  # Code that follows, such as DDP's, may hand them to other ranks.
            return results
        return call(args)

    return after_the_checks


def _zero_integers_on_failure(capture: Capture, args: list[Any]) -> None:
    """A replay can't wait, so code that only indexes is given 0 for what may be its indices."""
    capture.waits_first = True
    positions = [at for at, x in enumerate(args) if _may_be_index(x)]
    if positions and (failed := capture.failed()) is not None:
        for at in positions:
            if args[at].device == failed.device:
                args[at] = args[at].clone().masked_fill_(failed, 0)


def _may_be_index(x: Any) -> bool:
    """A larger tensor is a table or packed weights, which would take long to copy."""
    is_integer = type(x) is torch.Tensor and x.dtype in (torch.int32, torch.int64)
    return is_integer and x.numel() <= 1 << 20 and x.is_contiguous()


def wait_after(call: Function, written: Collection[int]) -> Function:
    """For a graph whose caller goes on to write to the inputs at these positions."""

    @functools.wraps(call)
    def before_the_writes(args: list[Any]) -> Any:
        if not (open_blocks or open_captures):
            return call(args)
        inputs = [x for at, x in enumerate(args) if at in written and torch.is_tensor(x)]
        results = call(args)
        if threads.may_be_capturing():
            if capture := current_capture():
                capture.add_unprotected("a write to a tensor that takes part in autograd", True)
        elif block := current_block():
            block.settle(inputs)
        return results

    return before_the_writes


@threads.untraced
def call_aot_model(original: Function, model: object, *args: object, **kwargs: object) -> Any:
    if (block := current_block()) and not threads.may_be_capturing():
        block.settle()
    return original(model, *args, **kwargs)
