"""What generated wrappers call at run time: hand out a record, wait for it, raise."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._block import Block, current_block
from ._hooks import threads
from ._record import WORDS, Record, first_failure, number
from ._site import Site

Call = Callable[[list[Any]], Any]


class _Running(threading.local):
    """The call in progress on this thread."""

    graph: Graph | None = None
    words: torch.Tensor
    record: Record | None = None
    marks = False


_running = _Running()


class Graph:
    """The asserts of one generated module.

    `device` is where its Triton kernels keep their record. An optimizer waits for the checks of a
    `training` graph. A `rehearsal` is a run that Inductor makes on invented inputs to tune the
    kernels; it raises nothing.
    """

    def __init__(
        self, sites: Sequence[str], device: str | None, training: bool, rehearsal: bool
    ) -> None:
        self.sites = [site for text in sites if (site := Site.decode(text))]
        self.device = None if device is None else torch.device(device)
        self.training = training
        self.rehearsal = rehearsal
        self.waits = rehearsal or any(site.waits for site in self.sites)
        self.captured: Record | None = None
        """The record whose address a CUDA graph holds. Every later call must use it."""
        self._pools: defaultdict[int, list[Record]] = defaultdict(list)

    def fail(self, code: int) -> None:
        """Raise for a record that the wrapper has read itself."""
        if not self.rehearsal:
            raise self.sites[number(code)].error()

    def guard(self, call: Call) -> Call:
        """Wrap the module's entry point so that a failure comes out as `DeviceAssertionError`."""

        def guarded(args: list[Any]) -> Any:
            state = _running.__dict__
            if state.get("graph") is self:  # CUDA graphs put a second guard around the first.
                return call(args)
            outer = state.copy()
            state["graph"] = self
            try:
                return call(args) if self.device is None else self._run(call, args, self.device)
            except RuntimeError as error:
                if site := self._thrown(error):
                    raise site.error() from None
                raise
            finally:
                state.clear()
                state.update(outer)

        guarded.device_asserts = self  # type: ignore[attr-defined]
        return guarded

    def _thrown(self, error: RuntimeError) -> Site | None:
        """The check whose text a C++ wrapper or an ATen op has thrown."""
        if isinstance(error, AssertionError):
            return None
        thrown = [s for s in self.sites if str(error).startswith((s.text, s.plain_text))]
        return max(thrown, key=lambda site: len(site.text), default=None)

    def _run(self, call: Call, args: list[Any], device: torch.device) -> Any:
        stream = threads.current_stream(device)
        if threads.capturing(stream):
            # The user's own CUDA graph is replayed with no Python. With no mailbox, it traps.
            _running.words = torch.zeros(WORDS, dtype=torch.int64, device=device)
            _running.record = None
            return call(args)

        block = None if self.rehearsal else current_block()
        record = self._take_record(device, stream, block)
        waits = block is None and self.waits
        record.set_traps(block is None and not waits)
        _running.words, _running.record = record.words, record
        _running.marks = waits or self.training

        outputs = None
        try:
            if not record.posted[0]:  # Otherwise an earlier call in this block has failed.
                outputs = call(args)
                if waits:
                    record.reported.synchronize()
                if not record.posted[0]:
                    return outputs
            site = first_failure(block.values() if block else [record])
        except BaseException as error:
            site = first_failure(block.values() if block else [record])
            record.clear()  # A later check may have failed without being reported.
            if site is None or not isinstance(error, Exception):
                raise
        finally:
            if block is None:
                record.release()
        if site is None or self.rehearsal:
            return outputs
        del outputs  # CUDA graphs would take outputs held by the traceback for live ones.
        raise site.error()

    def _take_record(self, device: torch.device, stream: int, block: Block | None) -> Record:
        record = self.captured or (block and block.get((self, stream)))
        if not record:
            pool = self._pools[stream]
            try:
                record = pool.pop()
            except IndexError:
                record = Record(self.sites, device, pool)
        elif record is self.captured and record.stream.cuda_stream != stream:
            record.stream = torch.cuda.current_stream(device)
        if block is not None:
            block[self, stream] = record
        return record


def record() -> torch.Tensor:
    """The words to pass to the running graph's kernels."""
    return _running.words


def record_handle() -> Any:
    """`record()`, for a C++ wrapper."""
    return threads.handle(record())


def mark() -> None:
    """Follows a report kernel: the host's wait ends here, not at the end of the stream."""
    record, graph = _running.record, _running.graph
    if record is None or graph is None or not record.words.is_cuda:
        return
    stream = threads.current_stream(record.words.device)
    if threads.capturing(stream):  # By Inductor, whose replays may or may not be waited for.
        graph.captured, record.pool = record, None
        record.reported.record()
    elif _running.marks:
        # Naming the stream saves a slow lookup. CUDA graphs warm up on another.
        record.reported.record(record.stream if stream == record.stream.cuda_stream else None)


def wait() -> None:
    """Precedes an op that can't be made harmless: stop the call if a check has failed."""
    record, graph = _running.record, _running.graph
    if record is None or graph is None or record.traps or graph.rehearsal:
        return
    if record.words.is_cuda:
        torch.cuda.current_stream(record.words.device).synchronize()
    if record.posted[0]:
        raise RuntimeError("a device assert failed")  # The guard replaces this.
