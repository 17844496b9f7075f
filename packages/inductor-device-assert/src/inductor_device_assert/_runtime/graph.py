"""What generated wrappers call at run time: hand out a record, wait for it, raise."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._hooks import threads
from .._report.failure import Failure
from .._report.site import Site
from . import pieces
from .block import Block, current_block
from .layout import Layout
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


_thread = _Thread()


class Graph:
    """The checks of one generated module.

    `device` is where its Triton kernels keep their record. An optimizer waits for the checks of a
    `training` graph. A `rehearsal` is a run that Inductor makes on invented inputs to tune the
    kernels; it raises nothing.
    """

    def __init__(
        self,
        sites: Sequence[str],
        watches: Sequence[str],
        device: str | None,
        training: bool,
        rehearsal: bool,
    ) -> None:
        self.layout = Layout(list(map(Site.decode, sites)), list(map(Site.decode, watches)))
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
        self._parameters = {w.parameter[0] for w in self.layout.watches if w.parameter}
        self._remembers = self.layout.needs_call

    def fail(self, words: Sequence[int], *written: torch.Tensor, may_go_on: bool = True) -> None:
        """Raise for a CPU's record. `written` are the inputs that the call has yet to write."""
        if self.rehearsal:
            return
        running, block = _thread.running, current_block()
        failure = self.layout.read(words, running and running.graph is self and running.parameters)
        if block is not None and block.group is not None and may_go_on:
            block.hold(None if block.holds_error else failure.error(block.explain), written)
        elif not pieces.hold(error := failure.error()):
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and so the call's tensors.

    def guard(self, call: Call) -> Call:
        """Wrap the module's entry point so that a failure comes out as eager's error."""
        thread, device, positions = _thread, self.device, self._parameters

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

    def _run(self, running: _Running, call: Call, args: list[Any], device: torch.device) -> Any:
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
        if error is None or self.rehearsal or (is_complete and pieces.hold(error)):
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


def record() -> torch.Tensor:
    """The words to pass to the running graph's kernels."""
    return _thread.running.words


def record_handle() -> Any:
    """`record()`, for a C++ wrapper."""
    return threads.handle(record())


def fail(address: int, writes_inputs: int) -> None:
    """`Graph.fail`, for a C++ wrapper. That can't pass an exception on, so the guard does."""
    running = _thread.running
    try:
        running.graph.fail(
            running.graph.cpu_record.from_address(address), may_go_on=not writes_inputs
        )
    except BaseException as error:
        running.error = error
        raise


def _test_on_host(condition: torch.Tensor, number: int) -> None:
    """A check that no kernel holds. It is an op so that every wrapper can pass it a tensor."""
    running = _thread.running
    site = running.graph.layout.sites[number]
    if running.graph.rehearsal:
        return
    if condition.is_cuda and threads.capturing():
        torch._assert_async(condition, site.plain_text)  # A replay has no host to ask, so it traps.
    elif not condition:
        running.error = Failure(site).error()
        raise RuntimeError("a device assert failed")  # The guard replaces this.


_library = torch.library.Library("device_assert", "FRAGMENT")
_library.define("test_on_host(Tensor condition, int number) -> ()")
_library.impl("test_on_host", _test_on_host, "CompositeExplicitAutograd")
_library.impl("test_on_host", lambda condition, number: None, "Meta")
TEST_ON_HOST: Any = torch.fx.node.has_side_effect(torch.ops.device_assert.test_on_host.default)


def mark(is_last: int) -> None:
    """Follows a report kernel: the host's wait ends here, not at the end of the stream."""
    running = _thread.running
    if (record := running.record) is None or not record.words.is_cuda:
        return
    stream = threads.current_stream(running.graph.device)
    # Inductor is the one capturing, and its replays may or may not be waited for.
    is_captured = stream and threads.capturing()
    if is_captured:
        running.graph.captured, record.pool = record, None
    # An event inside a CUDA graph slows down every replay, and after the last kernel saves nothing.
    if is_last or (is_captured and not record.replays_event):
        running.graph.marks_after_call = True
    elif is_captured or running.marks:
        # Naming the stream saves a slow lookup. CUDA graphs warm up on another.
        record.reported.record(record.stream if stream == record.stream.cuda_stream else None)


def wait(*written: torch.Tensor) -> None:
    """Precedes an op that can't be made harmless: stop the call if a check has failed."""
    running = _thread.running
    if (record := running.record) is None or record.traps or running.graph.rehearsal:
        return
    if record.words.is_cuda:
        torch.cuda.current_stream(record.words.device).synchronize()
    if record.posted[0]:
        if (block := current_block()) is None or block.group is None:
            raise RuntimeError("a device assert failed")  # The guard replaces this.
        block.hold(None, written)
