"""One `deferred()` block: the calls that it has launched, and whose checks it has yet to read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import torch

from . import ranks, threads
from .failure import Failure, claim
from .status import Status, take_status

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LAG = 16
"""How many steps after a device's agreement the host looks at it, by when it has long arrived."""


class Listener(Protocol):
    """What `checked()` adds to a block."""

    goes_on: bool
    """Whether it deals with a failure at the end of a step, so that no call is to raise."""

    def end_step(self, optimizer: Any, protect: Callable[[], torch.Tensor | None]) -> None:
        """Precedes an optimizer's step. `protect` raises, or returns the flag that will skip it."""

    def after_step(self) -> None: ...

    def capture_step(self, optimizer: Any, step: Any) -> Any:
        """As `end_step`, in a user's CUDA graph. `step` is what this last returned for that."""

    def replay_step(self, step: Any, replay: Callable[[], None]) -> None: ...

    def rewind(self) -> None:
        """Undo the step that has failed, on this rank or another."""

    def describe(self, error: BaseException) -> None: ...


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
        self.listener: Listener | None = None
        self.statuses: dict[torch.device, Status] = {}
        self.agreed: BaseException | None = None
        """The last error that was held until an agreed point."""
        self.has_failed = False
        """Whether the host knows of a failure that the group has yet to raise."""
        self.stateless: dict[int, list[torch.Tensor]] = {}
        """By the id of an optimizer that is stepping, the weights that had no state before."""
        self.undo: list[Callable[[], None]] = []
        """Called with the devices idle, just before the failure, if there is one, is cleared."""
        self._held: BaseException | Failure | None = None
        self._originals: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self._agreements: deque[threads.HostCopy] = deque()

    @property
    def holds(self) -> bool:
        """Whether a call that fails goes on, and its error is held until an agreed point."""
        return self.group is not None or (self.listener is not None and self.listener.goes_on)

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
        if status.posted.value and not self.holds:
            self._raise_any()

    def _raise_any(self) -> None:
        # A variable would tie this frame, the error and its traceback into a cycle.
        if (errors := [self.take_error()])[0] is not None:
            raise errors.pop()  # type: ignore[misc]

    def settle(self, written: Iterable[torch.Tensor] = (), but: Status | None = None) -> None:
        """Wait for the checks so far, before code that a failure would not stop on the device."""
        for status in self.statuses.values():
            if status is not but and status.wait_for_checks():
                self.raise_if_posted(status)
                if self.holds:
                    self.hold(None, ())
        if self.has_failed:
            self.hold(None, written)

    def hold(
        self, error: BaseException | Failure | None, about_to_change: Iterable[torch.Tensor]
    ) -> None:
        """Let a failed call go on. Writes that it can't skip are noted, to be undone."""
        if not self.has_failed:
            self._held, self.has_failed = error, True
            for status in self.statuses.values():
                status.set()
        for tensor in about_to_change:
            view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if view not in self._originals:
                self._originals[view] = tensor.data, tensor.data.clone()

    def undo_writes(self) -> None:
        while self._originals:
            with torch.inference_mode():
                tensor, original = self._originals.popitem()[1]
                tensor.copy_(original)

    def agree_on_device(self, status: Status) -> None:
        """Set every rank's status if one rank's is set, with no wait.

        The ranks must raise at the same point, so each looks at the same, earlier agreement.
        """
        status.must_be_read = True
        torch.distributed.all_reduce(status.found_inf, torch.distributed.ReduceOp.MAX, self.group)
        self._agreements.append(threads.HostCopy(status.found_inf))
        if len(self._agreements) > _LAG and self._agreements.popleft().value():
            self._raise_any()

    def suspended(self) -> AbstractContextManager[None]:
        """Deal with any earlier failure, and then run a call that waits as it would outside."""
        self.settle()
        return nullcontext() if self.has_failed else OutsideAnyBlock()

    def raise_if_failed(self) -> None:
        """Wait for the checks so far. A group's ranks all must."""
        if self.holds or self.has_failed:
            self._raise_any()
        else:
            self.settle()

    def take_error(
        self, alone_if_none: bool = False, cut_short: torch.Tensor | None = None
    ) -> BaseException | None:
        """Wait for the devices, and return the first failure's error. A group's ranks all must."""
        while self.undo:
            for status in self.statuses.values():
                status.synchronize()
            self.undo.pop()()
        first, self._held, self.has_failed = self._held, None, False
        self._agreements.clear()
        for status in self.statuses.values():
            on_device = status.take_failure(cut_short)
            first = first or on_device
        self.undo_writes()
        error = first.error() if isinstance(first, Failure) else first
        if error is not None:
            claim(error)  # It comes from an earlier call than the one that may be running.
            if self.listener:
                self.listener.describe(error)
        if self.group is not None and (error or not alone_if_none):
            error = ranks.agree(error, self.group, next(iter(self.statuses), None))
        if error is not None and self.holds:
            self.agreed = error
        if error is not None and self.listener:
            self.listener.rewind()
        return error


open_blocks: dict[int, Block] = {}
"""Those of all threads, by number. Code that runs on every call looks here first."""
open_groups: list[ProcessGroup] = []

_current: ContextVar[Block | None] = ContextVar("inductor_device_assert.block", default=None)


def current_block() -> Block | None:
    if not open_blocks:
        return None
    # An asyncio task may outlive the block that it was made in.
    if (block := _current.get()) is not None and block.outer_groups:
        return block
    return open_blocks.get(threads.shared_by_forward())


@threads.untraced
def enter_block(group: ProcessGroup | None) -> None:
    """Start a block, or join the one that is open."""
    if (block := current_block()) is None:
        _set(block := Block())
    block.outer_groups.append(block.group)
    if group is not None:
        block.group = group
        open_groups.append(group)


@threads.untraced
def leave_block(group: ProcessGroup | None, raised: BaseException | None) -> None:
    block = current_block()
    assert block is not None
    # A failure replaces an ordinary error, which in eager would never have been reached.
    interrupted = raised is not None and not isinstance(raised, Exception)
    try:
        is_inner = len(block.outer_groups) > 1
        if is_inner and ((group is None and block.holds) or threads.may_be_capturing()):
            return  # The enclosing block raises: on every rank, and after the capture.
        is_agreed = raised is not None and raised is block.agreed
        # Inside `join()`, other ranks may have steps to go.
        if interrupted or is_agreed or ranks.is_joining(block.group):
            block.group = None
        error = block.take_error(alone_if_none=raised is not None)
    finally:
        if group is not None:
            open_groups.remove(group)
        block.group = block.outer_groups.pop()
        if not block.outer_groups:
            _set(None)
            del open_blocks[block.number]
    if not block.outer_groups:
        for status in block.statuses.values():
            status.release()
    try:
        if error is not None and not interrupted:
            raise error
    finally:
        del error


class OutsideAnyBlock:
    @threads.untraced
    def __enter__(self) -> None:
        self._own, self._block = _current.get(), current_block()
        _set(None)

    @threads.untraced
    def __exit__(self, *error: object) -> None:
        _current.set(self._own)
        threads.share_with_backward(self._block.number if self._block else 0)


def _set(block: Block | None) -> None:
    _current.set(block)
    threads.share_with_backward(block.number if block else 0)
