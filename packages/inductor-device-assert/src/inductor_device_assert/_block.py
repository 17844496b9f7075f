"""What one `deferred()` block has launched and not yet heard back from."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from contextvars import ContextVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._hooks import threads
from ._record import Record, first_failure

Block = dict[Hashable, Record]

_current: ContextVar[Block | None] = ContextVar("inductor_device_assert.block", default=None)


def current_block() -> Block | None:
    block = _current.get()
    return threads.backward_callers_block() if block is None else block


@threads.untraced
def enter_block() -> bool:
    """Start a block, or join the one that is open. Returns whether this started it."""
    if current_block() is not None:
        return False
    _watch_optimizers()
    _set({})
    return True


@threads.untraced
def leave_block(started: bool, interrupted: bool) -> None:
    block = current_block() or {}
    try:
        site = first_failure(block.values())
    finally:
        if started:
            _set(None)
    if started:
        for record in block.values():
            record.release()
    if site and not interrupted:
        raise site.error()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)


def _before_optimizer_step(*_: object) -> None:
    """Keep a failed step's gradients out of the weights.

    The wait ends at the last check, and the GPU has the rest of backward to get on with.
    """
    if torch.compiler.is_compiling() or not (block := current_block()):
        return
    for record in block.values():
        if record.words.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        record.reported.synchronize()
        if record.posted[0] and (site := first_failure(block.values())):
            raise site.error()


def _set(block: Block | None) -> None:
    _current.set(block)
    threads.share_with_backward(block)
