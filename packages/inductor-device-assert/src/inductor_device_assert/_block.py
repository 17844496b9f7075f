"""What one `deferred()` block has launched and not yet heard back from."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar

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


def _set(block: Block | None) -> None:
    _current.set(block)
    threads.share_with_backward(block)
