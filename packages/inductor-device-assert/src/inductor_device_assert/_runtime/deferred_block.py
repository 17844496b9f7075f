"""One `deferred()` block: the calls that it has launched, and whose checks it has yet to read."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import threads
from .failure import Explain, claim
from .mailbox import Record, first_error
from .ranks import agree

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Block:
    def __init__(self) -> None:
        self.number = next(n for n in itertools.count(1) if _open.setdefault(n, self) is self)
        """This block's id, which is the smallest that is not in use."""
        self.group: ProcessGroup | None = None
        """With a process group, no rank may raise until all do: the others would wait for it."""
        self.outer_groups: list[ProcessGroup | None] = []
        """For each `deferred()` that is open, the group from before it."""
        self.records: dict[Hashable, Record] = {}
        self.explain: Explain | None = None
        """For the compiled call in progress."""
        self.agreed: BaseException | None = None
        """The last error that the group has raised together."""
        self._held: BaseException | None = None
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def holds_error(self) -> bool:
        return self._held is not None

    def hold(self, error: BaseException | None, about_to_change: Iterable[torch.Tensor]) -> None:
        """Let a failed call go on. Writes that it can't skip are undone when the group raises."""
        self._held = self._held or error
        for tensor in about_to_change:
            if tensor.data_ptr() not in self._originals:
                self._originals[tensor.data_ptr()] = tensor.data, tensor.data.clone()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Raise any earlier failure, and then run a call that waits as it would outside."""
        is_capturing = torch.cuda.is_initialized() and threads.capturing()
        if not is_capturing and (error := self.take_error()):
            raise error
        outer = _current.get()
        _set(None)
        try:
            yield
        finally:
            _current.set(outer)
            threads.share_with_backward(self.number)

    def take_error(self, alone_if_none: bool = False) -> BaseException | None:
        """Wait for the device, and return the first failure's error. A group's ranks all must."""
        on_device = first_error(self.records.values())
        error, self._held = self._held or on_device, None
        if error is not None:
            claim(error)  # It comes from an earlier call than the one that may be running.
        with torch.inference_mode():
            while self._originals:
                tensor, original = self._originals.popitem()[1]
                tensor.copy_(original)
        if self.group is not None and (error or not alone_if_none):
            error = self.agreed = agree(error, self.group)
        return error


_open: dict[int, Block] = {}
_current: ContextVar[Block | None] = ContextVar("inductor_device_assert.block", default=None)


def current_block() -> Block | None:
    block = _current.get()
    return _open.get(threads.shared_by_forward()) if block is None else block


@threads.untraced
def enter_block(group: ProcessGroup | None) -> None:
    """Start a block, or join the one that is open."""
    if (block := current_block()) is None:
        _watch_optimizers()
        _set(block := Block())
    block.outer_groups.append(block.group)
    if group is not None:
        block.group = group


@threads.untraced
def leave_block(group: ProcessGroup | None, raised: BaseException | None) -> None:
    block = current_block()
    assert block is not None
    # A failure replaces an ordinary error, which in eager would never have been reached.
    interrupted = raised is not None and not isinstance(raised, Exception)
    try:
        if group is None and block.group is not None:
            return  # The enclosing block raises, on every rank.
        if interrupted or (raised is not None and raised is block.agreed):
            block.group = None
        error = block.take_error(alone_if_none=raised is not None)
    finally:
        block.group = block.outer_groups.pop()
        if not block.outer_groups:
            _set(None)
            del _open[block.number]
    if not block.outer_groups:
        for record in block.records.values():
            record.release()
    if error and not interrupted:
        raise error


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)


def _before_optimizer_step(*_: object) -> None:
    """Keep a failed step's gradients out of the weights.

    Without a process group, this waits only for the last check's event, not for all of backward.
    """
    if torch.compiler.is_compiling() or (block := current_block()) is None:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    for record in block.records.values():
        record.reported.synchronize()
    must_look = block.group is not None or any(r.posted[0] for r in block.records.values())
    if must_look and (error := block.take_error()):
        raise error


def _set(block: Block | None) -> None:
    _current.set(block)
    threads.share_with_backward(block.number if block else 0)
