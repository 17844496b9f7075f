"""What a generated wrapper calls between its kernels, for the call that is in progress."""

from __future__ import annotations

import torch

from .._ir.message import ascii_text
from .._ir.op import library
from . import threads
from .deferred_block import current_block
from .failure import Failure
from .guard import this_thread


def record() -> torch.Tensor:
    """The words to pass to the running graph's kernels."""
    return this_thread.running.words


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


def mark(is_last: int) -> None:
    """Follows a report kernel. The host will wait until here, and not for the whole stream."""
    running = this_thread.running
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
    running = this_thread.running
    if (record := running.record) is None or record.traps or running.graph.rehearsal:
        return
    if record.words.is_cuda:
        torch.cuda.current_stream(record.words.device).synchronize()
    if record.posted[0]:
        if (block := current_block()) is None or block.group is None:
            raise RuntimeError("a device assert failed")  # The guard replaces this.
        block.hold(None, written)
