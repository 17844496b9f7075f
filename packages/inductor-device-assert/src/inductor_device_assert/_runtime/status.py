"""The *status*: one word on a GPU, shared by many graphs, that says which record failed first.

One `deferred()` block, or one call outside a block, holds a status at a time.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from . import threads
from .failure import Failure
from .layout import LATCH, MAILBOX, STATUS, owner
from .ring import Ring

_pools: defaultdict[tuple[torch.device, int], list[Status]] = defaultdict(list)


def _allocate(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    mailbox = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    contents = [0] * (MAILBOX + 1)
    contents[MAILBOX] = mailbox.data_ptr()
    return mailbox, torch.tensor(contents, device=device)


def take_status(device: torch.device, stream: int) -> Status:
    pool = _pools[device, stream]
    try:
        return pool.pop()
    except IndexError:
        return Status(device, pool)


class Status:
    def __init__(self, device: torch.device, pool: list[Status]) -> None:
        self.device = device
        self._pool = pool
        self._home = threads.stream_object(device)
        self._mailbox, self.words = threads.outside_memory_pools(
            partial(_allocate, device), self._home
        )
        self.address = self.words.data_ptr()
        self.posted = ctypes.c_int64.from_address(self._mailbox.data_ptr())
        """The mailbox: a word of pinned memory that the first failure sets."""
        with torch.inference_mode(False):
            self.found_inf = self.words.view(torch.float32)[2 * STATUS]
        """The low half of the word, which is 1.0 after a failure."""
        self.must_be_read = False
        """Whether there may be more to clear than the mailbox shows, as for another rank."""
        self.streams: dict[int, Any] = {}
        """Those on which the holder has launched kernels that use the word."""
        self.rings: dict[Ring, Any] = {}
        """Those that the holder has used, each with the event or stream that ends its last checks.

        That is None once the host has waited for them.
        """
        self._is_still_read = False

    def add_stream(self, handle: int) -> None:
        stream = self.streams[handle] = threads.stream_object(self.device, handle)
        # A failure on this stream must not skip the writes that an earlier holder has queued.
        if self._is_still_read and stream is not self._home:
            stream.wait_stream(self._home)

    def wait_for_checks(self) -> bool:
        """Whether one has failed. Kernels after the last check may still be running."""
        for ring, end in list(self.rings.items()):
            if end is not None:
                end.synchronize()
                self.rings[ring], ring.marks = None, True
        return bool(self.posted.value)

    def set(self) -> None:
        """Act as after a failure, for one that happened elsewhere."""
        self.must_be_read = True
        self.add_stream(threads.current_stream(self.device))
        self.found_inf.fill_(1)

    def synchronize(self) -> None:
        for stream in self.streams.values():
            stream.synchronize()

    def take_failure(self, cut_short: torch.Tensor | None = None) -> Failure | None:
        """Wait for the streams, clear the word, and return its failure.

        `cut_short` is the record of a call that raised before the end of its checks. What is in it
        does not count, as a check may be scheduled before an op that it follows in the program.
        """
        self.synchronize()
        if not (self.posted.value or self.must_be_read):
            return None
        word = int(self.words[STATUS])
        number, slot = owner(word)
        ring = next((ring for ring in self.rings if ring.number == number), None)
        found = ring.read(slot) if ring else None
        if ring and not word & LATCH and ring.records[slot % len(ring.records)] is cut_short:
            found = None
        self._clear()
        return found

    def _clear(self) -> None:
        for ring in self.rings:
            ring.clear()
        self.words[STATUS].zero_()
        threads.stream_object(self.device).synchronize()
        self.posted.value, self.must_be_read = 0, False

    def release(self, is_still_read: bool = False) -> None:
        """A status goes back to its stream's pool, so that its next holder's kernels come later."""
        for ring in self.rings:
            ring.forget()
        self.rings.clear()
        self.streams.clear()
        self._is_still_read = is_still_read
        self._pool.append(self)
