"""The guard around one call of a compiled graph: hand out a record, wait for it, and raise."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ir.encoding import decode
from . import threads
from .deferred_block import Block, current_block
from .layout import Diagnosis, Layout
from .mailbox import Record, first_error

Call = Callable[[list[Any]], Any]


class _Running:
    """A call in progress."""

    __slots__ = ("error", "graph", "marks", "parameters", "record", "words")
    graph: Graph
    parameters: dict[int, torch.Tensor] | None
    record: Record | None
    words: torch.Tensor
    marks: bool
    error: BaseException | None


class _Thread(threading.local):
    running: Any = None


this_thread = _Thread()


class Graph:
    """The checks of one generated module.

    `device` is where its Triton kernels keep their record. An optimizer waits for the checks of a
    `training` graph. A `rehearsal` is a run that Inductor makes on invented inputs to tune the
    kernels; it raises nothing.
    """

    def __init__(
        self,
        sites: Sequence[str],
        diagnosis: Diagnosis | None,
        device: str | None,
        training: bool,
        rehearsal: bool,
    ) -> None:
        self.layout = Layout(
            list(map(decode, sites)), diagnosis.flag_count if diagnosis else 0, diagnosis
        )
        self.cpu_record = ctypes.c_int64 * self.layout.size
        self.device = None if device is None else torch.device(device)
        self.training = training
        self.rehearsal = rehearsal
        self.waits = rehearsal or any(site.waits for site in self.layout.sites)
        self.captured: Record | None = None
        """The record whose address a CUDA graph holds. Every later call must use it."""
        self.marks_after_call = False
        """Whether the host's wait ends with the whole call, and not at an event inside it."""
        self._pools: defaultdict[int, list[Record]] = defaultdict(list)
        self._parameters = diagnosis.inputs if diagnosis else set()
        self._hold = diagnosis.hold if diagnosis else lambda error: False
        self._remembers = self.layout.needs_call

    def fail(self, words: Sequence[int], *written: torch.Tensor, may_go_on: bool = True) -> None:
        """Raise for a CPU's record. `written` are the inputs that the call has yet to write."""
        if self.rehearsal:
            return
        running, block = this_thread.running, current_block()
        is_running = running is not None and running.graph is self
        failure = self.layout.read(words, running.parameters if is_running else None)
        if block is not None and block.group is not None and may_go_on:
            block.hold(None if block.holds_error else failure.error(block.explain), written)
        elif not self._hold(error := failure.error()):
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and so the call's tensors.

    def guard(self, call: Call) -> Call:
        """Wrap the module's entry point so that a failure comes out as eager's error."""
        thread, device, positions = this_thread, self.device, self._parameters

        def guarded(args: list[Any]) -> Any:
            outer = thread.running
            if outer is not None and outer.graph is self:
                return call(args)  # CUDA graphs put a second guard around the first.
            running = thread.running = _Running()
            running.graph, running.record, running.error = self, None, None
            running.parameters = {at: args[at] for at in positions} if positions else None
            try:
                return call(args) if device is None else self._run(running, call, args, device)
            except RuntimeError:
                if replacement := running.error:
                    raise replacement from replacement.__cause__
                raise
            finally:
                thread.running, running.error = outer, None

        guarded.device_asserts = self  # type: ignore[attr-defined]
        return guarded

    def _run(self, running: _Running, call: Call, args: list[object], device: torch.device) -> Any:
        stream = threads.current_stream(device)
        if stream and threads.capturing():
            # The user's own CUDA graph is replayed with no Python. With no mailbox, it traps.
            running.words = torch.zeros(self.layout.size, dtype=torch.int64, device=device)
            return call(args)

        block = None if self.rehearsal else current_block()
        record = self._take_record(device, stream, block)
        waits = block is None and self.waits
        if record.traps != (block is None and not waits):
            record.set_traps(not record.traps)
        running.words, running.record, running.marks = record.words, record, waits or self.training
        if self._remembers:
            record.remember(block.explain if block else None, running.parameters)
        if block is not None and block.group is not None:
            return call(args)

        outputs = None
        try:
            if not record.posted[0]:  # Otherwise an earlier call in this block has failed.
                outputs = call(args)
                if self.marks_after_call and running.marks:
                    record.reported.record(record.stream)
                if waits:
                    record.reported.synchronize()
                if not record.posted[0]:
                    return outputs
            error = _take_error(block, record)
        except BaseException as raised:
            error = _take_error(block, record)
            record.clear()  # A later check may have failed without being reported.
            if error is None or not isinstance(raised, Exception):
                raise
        finally:
            if block is None:
                record.release()
        is_complete = block is None and outputs is not None
        if error is None or self.rehearsal or (is_complete and self._hold(error)):
            return outputs
        del outputs  # CUDA graphs would take outputs held by the traceback for live ones.
        raise error

    def _take_record(self, device: torch.device, stream: int, block: Block | None) -> Record:
        record = self.captured or (block and block.records.get((self, stream)))
        if not record:
            pool = self._pools[stream]
            try:
                record = pool.pop()
            except IndexError:
                record = Record(self.layout, device, pool)
        elif record is self.captured and record.stream.cuda_stream != stream:
            record.stream = torch.cuda.current_stream(device)
        if block is not None:
            block.records[self, stream] = record
        return record


def _take_error(block: Block | None, record: Record) -> BaseException | None:
    return block.take_error() if block else first_error([record])
