"""A record in a GPU's memory, with the mailbox through which the host hears of a failure."""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from . import threads
from .failure import Explain
from .layout import CLOCK, FAILURE, MAILBOX, POSTED_CALLS, POSTED_CODE, POSTED_TIME, Layout


@functools.cache
def _clock(device: torch.device) -> torch.Tensor:
    """Counts a device's reports, so that those of different graphs can be put in order."""
    return torch.tensor([0], device=device)


def _allocate(size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A mailbox, and the words of a record that posts to it."""
    with torch.inference_mode(False):
        mailbox = torch.zeros(3, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        contents = [0] * size
        contents[MAILBOX] = mailbox.data_ptr()
        contents[CLOCK] = _clock(device).data_ptr()
        return mailbox, torch.tensor(contents, device=device)


class Record:
    """The record of one graph on one stream. One call or `deferred()` block holds it at a time."""

    def __init__(self, layout: Layout, device: torch.device, pool: list[Record]) -> None:
        on_gpu = device.type == "cuda"
        self.layout = layout
        self.pool: list[Record] | None = pool
        self.stream = torch.get_device_module(device).current_stream(device)
        self._mailbox, self.words = threads.outside_memory_pools(
            functools.partial(_allocate, layout.size, device), self.stream
        )
        self.posted = (ctypes.c_int64 * 3).from_address(self._mailbox.data_ptr())
        self.traps = False
        # An external event is recorded again by each replay of a CUDA graph that captured it.
        # On ROCm torch refuses to record one: 2.11 always, and 2.16 before ROCm 7.
        self.replays_event = not torch.version.hip
        self.reported = (
            torch.cuda.Event(external=self.replays_event) if on_gpu else torch.cpu.Event()
        )
        self._calls: deque[tuple[Explain | None, Any]] = deque()
        self._passed = 0

    def set_traps(self, traps: bool) -> None:
        self.traps = traps
        self.words[MAILBOX].fill_(0 if traps else self._mailbox.data_ptr())

    def remember(self, explain: Explain | None, inputs: object) -> None:
        """Keep what would explain this call's failure, until the device says that it passed."""
        self._forget_passed()
        self._calls.append((explain, inputs))

    def _forget_passed(self) -> None:
        passed = self.posted[POSTED_CALLS]
        for _ in range(min(passed - self._passed, len(self._calls))):
            self._calls.popleft()
        self._passed = passed

    def take_failure(self) -> tuple[Any, Explain | None]:
        self._forget_passed()
        explain, inputs = self._calls[0] if self._calls else (None, None)
        contents = self.words.tolist()
        flags = contents[self.layout.flags + self.layout.flag_count :]
        return self.layout.read(contents, inputs, flags), explain

    def clear(self) -> None:
        with torch.get_device_module(self.words.device).stream(self.stream):
            self.words[FAILURE].zero_()
            self.words[self.layout.flags :].zero_()
        self.posted[POSTED_CODE] = 0
        self._calls.clear()

    def release(self) -> None:
        self._calls.clear()
        if self.pool is not None:
            self.pool.append(self)


def first_error(records: Iterable[Record]) -> BaseException | None:
    """Wait for the records, clear those that failed, and return the earliest failure's error."""
    failures = []
    for record in records:
        if record.words.is_cuda:
            record.stream.synchronize()
        if record.posted[POSTED_CODE]:
            failures.append((record.posted[POSTED_TIME], *record.take_failure()))
            record.clear()
    if not failures:
        return None
    _, failure, explain = min(failures, key=lambda failure: failure[0])
    return failure.error(explain)
