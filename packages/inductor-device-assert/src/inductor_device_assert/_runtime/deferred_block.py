"""One `deferred()` block: the calls that it has launched, and whose checks it has yet to read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from . import ranks, threads
from .failure import claim
from .status import Status, take_status

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LAG = 16
"""How many steps after a device's agreement the host looks at it, by when it has long arrived."""


class Block:
    def __init__(self) -> None:
        self.number = 1
        """This block's id, which is the smallest that is not in use."""
        while open_blocks.setdefault(self.number, self) is not self:
            self.number += 1
        self.group: ProcessGroup | None = None
        """With a process group, no rank may raise until all do: the others would wait for it."""
        self.outer_groups: list[ProcessGroup | None] = []
        """For each `deferred()` that is open, the group from before it."""
        self.statuses: dict[torch.device, Status] = {}
        self.agreed: BaseException | None = None
        """The last error that the group has raised together."""
        self.has_failed = False
        """Whether the host knows of a failure that the group has yet to raise."""
        self.undo: list[Callable[[], None]] = []
        """Called with the devices idle, just before the failure, if there is one, is cleared."""
        self._held: BaseException | None = None
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._agreements: deque[tuple[torch.Tensor, Any]] | None = None

    def status_for(self, device: torch.device, stream: int) -> Status:
        """The status for kernels that are about to be launched on the stream."""
        if (status := self.statuses.get(device)) is None:
            status = self.statuses[device] = take_status(device, stream)
            if self.has_failed:
                status.set()
        if stream not in status.streams:
            status.add_stream(stream)
        if len(self.statuses) > 1:  # A kernel can't see another device's word.
            self.settle(but=status)
        return status

    def raise_if_posted(self, status: Status) -> None:
        if status.posted.value and self.group is None and (error := self.take_error()):
            raise error

    def settle(self, written: Iterable[torch.Tensor] = (), but: Status | None = None) -> None:
        """Wait for the checks so far, before code that a failure would not stop on the device."""
        for status in self.statuses.values():
            if status is not but and status.wait_for_checks():
                self.raise_if_posted(status)
                if self.group is not None:
                    self.hold(None, ())
        if self.has_failed:
            self.hold(None, written)

    def hold(self, error: BaseException | None, about_to_change: Iterable[torch.Tensor]) -> None:
        """Let a failed call go on. Writes that it can't skip are undone when the group raises."""
        if not self.has_failed:
            self._held, self.has_failed = error, True
            for status in self.statuses.values():
                status.set()
        for tensor in about_to_change:
            if tensor.data_ptr() not in self._originals:
                self._originals[tensor.data_ptr()] = tensor.data, tensor.data.clone()

    def agree_on_device(self, status: Status) -> None:
        """Set every rank's status if one rank's is set, with no wait.

        The ranks must raise at the same point, so each looks at the same, earlier agreement.
        """
        status.is_set_by_others = True
        torch.distributed.all_reduce(status.found_inf, torch.distributed.ReduceOp.MAX, self.group)
        copy, copied = status.found_inf.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(threads.stream_object(status.device))
        agreements = self._agreements = self._agreements or deque()
        agreements.append((copy, copied))
        if len(agreements) > _LAG:
            copy, copied = agreements.popleft()
            if not copied.query():
                copied.synchronize()
            if copy.tolist() and (error := self.take_error()):
                raise error

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Raise any earlier failure, and then run a call that waits as it would outside."""
        if error := self.take_error():
            raise error
        outer = _current.get()
        _set(None)
        try:
            yield
        finally:
            _current.set(outer)
            threads.share_with_backward(self.number)

    def take_error(
        self, alone_if_none: bool = False, cut_short: torch.Tensor | None = None
    ) -> BaseException | None:
        """Wait for the devices, and return the first failure's error. A group's ranks all must."""
        while self.undo:
            for status in self.statuses.values():
                status.synchronize()
            self.undo.pop()()
        error, self._held, self.has_failed, self._agreements = self._held, None, False, None
        for status in self.statuses.values():
            on_device = status.take_error(cut_short)
            error = error or on_device
        if error is not None:
            claim(error)  # It comes from an earlier call than the one that may be running.
        while self._originals:
            with torch.inference_mode():
                tensor, original = self._originals.popitem()[1]
                tensor.copy_(original)
        if self.group is not None and (error or not alone_if_none):
            error = self.agreed = ranks.agree(error, self.group, next(iter(self.statuses), None))
        return error


open_blocks: dict[int, Block] = {}
"""Those of all threads, by number. Code that runs on every call looks here first."""

_current: ContextVar[Block | None] = ContextVar("inductor_device_assert.block", default=None)


def current_block() -> Block | None:
    if not open_blocks:
        return None
    return _current.get() or open_blocks.get(threads.shared_by_forward())


@threads.untraced
def enter_block(group: ProcessGroup | None) -> None:
    """Start a block, or join the one that is open."""
    if (block := current_block()) is None:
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
            del open_blocks[block.number]
    if not block.outer_groups:
        for status in block.statuses.values():
            status.release()
    if error and not interrupted:
        raise error


def _set(block: Block | None) -> None:
    _current.set(block)
    threads.share_with_backward(block.number if block else 0)
