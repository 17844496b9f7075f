"""What a generated wrapper calls between its kernels, for the call that is in progress."""

from __future__ import annotations

import torch

from .._ir.message import ascii_text
from .._ir.op import library
from . import threads
from .deferred_block import current_block
from .failure import Failure
from .guard import this_thread
from .layout import FAILURE, MAILBOX, SHARED, STATUS, TOKEN, last_key
from .status import Status
from .user_graphs import current_capture


def record() -> torch.Tensor:
    """The words to pass to the running graph's kernels."""
    running = this_thread.running
    if (ring := running.ring) is not None:
        rings = running.graph.rings
        if rings.current_stream() and threads.capturing():  # Inductor is capturing.
            rings.pin(ring, running.record)
            running.reports = True
    return running.record


def record_handle() -> object:
    """`record()`, for a C++ wrapper."""
    return threads.handle(record())


def fail(address: int, writes_inputs: int) -> None:
    """`Graph.fail`, for a C++ wrapper. That can't pass an exception on, so the guard does."""
    running = this_thread.running
    try:
        running.graph.fail(
            running.graph.cpu_record.from_address(address), may_go_on=not writes_inputs
        )
    except BaseException as error:
        running.error = error
        raise


def _test_on_host(condition: torch.Tensor, number: int) -> None:
    """A check that no kernel holds. It is an op so that every wrapper can pass it a tensor."""
    running = this_thread.running
    site = running.graph.layout.sites[number]
    if running.graph.rehearsal:
        return
    if condition.is_cuda and threads.capturing():
        torch._assert_async(
            condition, ascii_text(site)
        )  # A replay has no host to ask, so it traps.
    elif not condition:
        running.error = Failure(site).error()
        raise RuntimeError("a device assert failed")  # The guard replaces this.


library.define("test_on_host(Tensor condition, int number) -> ()")
library.impl("test_on_host", _test_on_host, "CompositeExplicitAutograd")
library.impl("test_on_host", lambda condition, number: None, "Meta")
TEST_ON_HOST = torch.ops.device_assert.test_on_host.default
torch.fx.node.has_side_effect(TEST_ON_HOST)


class _NotLaunched:
    @staticmethod
    def run(*args: object, **kwargs: object) -> None:
        pass


def if_due(report: object) -> object:
    """The report kernel, if this call has to launch it."""
    return report if this_thread.running.reports else _NotLaunched


def mark(is_last: int) -> None:
    """Follows the checks so far. The host will wait until here, and not for the whole stream."""
    running = this_thread.running
    running.is_checked = True
    if (ring := running.ring) is None or not (running.marks or running.reports):
        return
    stream = running.graph.rings.current_stream()
    is_captured = stream and threads.capturing()  # Its replays may or may not be waited for.
    # An event inside a CUDA graph slows down every replay, and near the end saves nothing.
    if is_last or (is_captured and not ring.replays_event):
        running.graph.marks_after_call = True
    elif is_captured or running.marks:
        # Naming the stream saves a slow lookup. CUDA graphs warm up on another.
        ring.checked.record(ring.stream if stream == ring.handle else None)


def wait(code: int, writes: int, *written: torch.Tensor) -> None:
    """Precedes an op that can't be made harmless: stop if a check before `code` has failed."""
    running = this_thread.running
    if (ring := running.ring) is None:
        if capture := current_capture():
            capture.add_unprotected("an op that would make the host wait", bool(writes))
        return
    if (status := ring.status) is None or running.graph.rehearsal:
        return
    threads.stream_object(status.device).synchronize()
    if status.posted.value and not _is_later(status, running.record, code):
        if (block := current_block()) is None or not block.holds:
            running.is_checked = True
            raise RuntimeError("a device assert failed")  # The guard replaces this.
        block.hold(None, written)


def _is_later(status: Status, record: torch.Tensor, code: int) -> bool:
    """Whether the failure is this call's, of a check that was scheduled ahead of its turn."""
    words = record.tolist()
    return int(status.words[STATUS]) == words[TOKEN] and words[FAILURE] <= last_key(code)


def scratch_record(record: torch.Tensor, is_report: bool) -> torch.Tensor:
    """A copy to tune a kernel on. It skips what the real one would, and tells nobody."""
    scratch, running = record.clone(), this_thread.running
    if running is not None and running.ring is not None and (status := running.ring.status):
        scratch[STATUS] = status.words[STATUS].to(scratch.device)
    scratch[SHARED] = scratch[MAILBOX] = 0
    if is_report:
        scratch[FAILURE] = 0
    return scratch
