"""The guard around one call of a compiled graph: hand out a record, wait for it, and raise."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._ir.encoding import decode
from . import optimizers, threads
from .deferred_block import Block, current_block, open_blocks
from .failure import Call, Explain
from .layout import FAILURE, LATCH, Layout
from .ring import Ring, Rings
from .status import take_status
from .user_graphs import current_capture

Entry = Callable[[list[Any]], Any]


class _Running:
    """A call in progress."""

    __slots__ = ("call", "error", "graph", "is_checked", "marks", "record", "reports", "ring")
    graph: Graph
    call: Call | None
    ring: Ring | None
    """None on the CPU, and while the user captures the call."""
    record: torch.Tensor
    reports: bool
    marks: bool
    """Whether to record an event after the last check."""
    is_checked: bool
    """Whether the call has come to the end of its checks, or has been stopped by one."""
    error: BaseException | None


class _Thread(threading.local):
    running: Any = None
    explain: Explain | None = None
    """For the compiled call in progress, if its error will be raised after it has returned."""


this_thread = _Thread()


class Graph:
    """The checks of one generated module.

    `find_call` gives the call in progress, if there are automatic checks.
    `device` is where its Triton kernels keep their record. A `rehearsal` is a run that Inductor
    makes on invented inputs to tune the kernels; it raises nothing.
    """

    def __init__(
        self,
        sites: Sequence[str],
        find_call: Callable[[], Call | None] | None,
        device: str | None,
        rehearsal: bool,
    ) -> None:
        self.layout = Layout(list(map(decode, sites)))
        self.cpu_record = ctypes.c_int64 * self.layout.size
        self.rings = None if device is None else Rings(self.layout, torch.device(device))
        self.rehearsal = rehearsal
        self.waits = rehearsal or any(site.waits for site in self.layout.sites)
        self.marks_after_call = False
        """Whether the host's wait ends with the whole call, and not at an event inside it."""
        self._has_checks = bool(sites)
        self._find_call = find_call
        self._remembers = self.layout.needs_call
        # Later, Dynamo might have to compile an optimizer again where it can't, as in a capture.
        optimizers.watch()

    def cpu_record_in_block(self) -> Any:
        """A record that starts as failed if the call goes on after an earlier one's failure."""
        words = self.cpu_record()
        if (block := current_block()) and block.has_failed:
            words[FAILURE] = LATCH
        return words

    def fail(self, words: Sequence[int], *written: torch.Tensor, may_go_on: bool = True) -> None:
        """Raise for a CPU's record. `written` are the inputs that the call has yet to write."""
        if self.rehearsal:
            return
        block = current_block()
        if block is not None and self.rings is None:
            block.settle()  # An earlier call may have failed on a GPU.
        if not (block and block.holds and may_go_on):
            block = None
        if block and block.has_failed:
            return block.hold(None, written)
        failure = replace(self.layout.read(words), call=self._find_call and self._find_call())
        if failure.is_held():
            return None
        if block is None:
            raise failure.error()
        # A second run waits until the group raises. A message is built from what is here now.
        error = None if failure.site.automatic else failure.error(this_thread.explain)
        return block.hold(error or failure, written)

    def guard(self, entry: Entry) -> Entry:
        """Wrap the module's entry point so that a failure comes out as eager's error."""
        thread, rings, find_call = this_thread, self.rings, self._find_call

        def guarded(args: list[Any]) -> Any:
            outer = thread.running
            if outer is not None and outer.graph is self:
                return entry(args)  # CUDA graphs put a second guard around the first.
            running = thread.running = _Running()
            running.graph, running.ring, running.error = self, None, None
            call = running.call = find_call() if find_call else None
            try:
                if rings is None:
                    return entry(args)
                stream = rings.current_stream()
                if stream and threads.capturing():
                    return self._run_in_capture(running, entry, args, rings)
                may_run_ahead = not (self.rehearsal or (call and call.may_overflow))
                if open_blocks and may_run_ahead and (block := current_block()) is not None:
                    return self._run_ahead(running, entry, args, rings, stream, block)
                if self.waits:
                    return self._run_and_wait(running, entry, args, rings, stream)
                ring = running.ring = rings.get(None, stream)
                running.record, running.reports, running.marks = ring.records[0], True, False
                return entry(args)
            except BaseException:
                args.clear()  # As the call would have. The traceback must not keep them alive.
                if replacement := running.error:
                    raise replacement from replacement.__cause__
                raise
            finally:
                thread.running, running.error = outer, None

        guarded.device_asserts = self  # type: ignore[attr-defined]
        return guarded

    def _run_in_capture(
        self, running: _Running, entry: Entry, args: list[Any], rings: Rings
    ) -> Any:
        capture = current_capture()
        record = capture.record(rings, this_thread.explain, running.call) if capture else None
        if record is None:
            record = torch.zeros(self.layout.size, dtype=torch.int64, device=rings.device)
        running.record, running.reports = record, True
        return entry(args)

    def _run_ahead(
        self,
        running: _Running,
        entry: Entry,
        args: list[Any],
        rings: Rings,
        stream: int,
        block: Block,
    ) -> Any:
        status = block.status_for(rings.device, stream)
        if status.posted.value:
            block.raise_if_posted(status)
        ring = running.ring = rings.get(status, stream)
        turn = ring.turn = (ring.turn + 1) % len(ring.records)
        running.record, running.reports, running.marks = ring.records[turn], not turn, ring.marks
        if not self._has_checks:
            return entry(args)
        status.rings[ring], running.is_checked = status.streams[stream], False
        if self._remembers:
            ring.remember(this_thread.explain, running.call)
        try:
            outputs = entry(args)
        except BaseException as raised:
            ring.cut_short()
            status.must_be_read = True
            error = None if block.holds else block.take_error(cut_short=_unchecked(running))
            if error is None or not isinstance(raised, Exception):
                raise
        else:
            if running.marks and self.marks_after_call:
                ring.checked.record(ring.stream)
            status.rings[ring] = ring.checked if running.marks else status.streams[stream]
            if not status.posted.value or block.holds or (error := block.take_error()) is None:
                return outputs
            del outputs  # CUDA graphs would take outputs held by the traceback for live ones.
        try:
            raise error
        finally:
            del error  # It would tie this frame and the traceback into a cycle.

    def _run_and_wait(
        self, running: _Running, entry: Entry, args: list[Any], rings: Rings, stream: int
    ) -> Any:
        status = take_status(rings.device, stream)
        ring = running.ring = rings.get(status, stream)
        running.record, running.reports = ring.records[0], len(ring.records) == 1
        running.marks, running.is_checked = True, False
        status.rings[ring], status.streams[stream] = None, ring.stream
        if self._remembers:
            ring.remember(None, running.call)
        try:
            outputs = entry(args)
            (ring.stream if self.marks_after_call else ring.checked).synchronize()
        except BaseException as raised:
            status.must_be_read = True
            failure = status.take_failure(_unchecked(running))
            if failure is None or not isinstance(raised, Exception):
                raise
        else:
            failure = status.take_failure() if status.posted.value else None
            if failure is None or self.rehearsal or failure.is_held():
                return outputs
            del outputs
        finally:
            status.release(is_still_read=True)
        raise failure.error()


def _unchecked(running: _Running) -> torch.Tensor | None:
    return None if running.is_checked else running.record
