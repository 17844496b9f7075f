"""A graph's records in a GPU's memory.

A record can serve another call only once a report has latched any failure in it. Calls therefore
take several records in turn, a *ring*, and only one call in each round pays for a report.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from . import threads
from .failure import Call, Explain, Failure
from .layout import CALLS, COUNTER, FAILURE, RING_LENGTH, SHARED, STATUS, TOKEN, Layout, token

_numbers = itertools.count(1)


class Status(Protocol):
    """All that a ring needs of a `status.Status`."""

    address: int
    words: torch.Tensor


class Ring:
    def __init__(self, layout: Layout, device: torch.device, status: Status | None) -> None:
        self.layout = layout
        self.number = next(_numbers)
        self.status = status
        """Where a failure goes. With none, a report traps."""
        self.stream, self.handle = threads.stream_object(device), threads.current_stream(device)
        self._counter, self._words = threads.outside_memory_pools(
            partial(self._allocate, device), self.stream
        )
        self.records = self._words.unbind()
        self.turn = 0
        self.marks = False
        """Whether calls that don't wait record `checked` too, as something has had to wait."""
        # An external event is recorded again by each replay of a CUDA graph that captured it.
        # On ROCm torch refuses to record one: 2.11 always, and 2.16 before ROCm 7.
        self.replays_event = not torch.version.hip
        self.checked: Any = (
            torch.cuda.Event(external=self.replays_event)
            if device.type == "cuda"
            else torch.cpu.Event()
        )
        self._passed = ctypes.c_int64.from_address(self._counter.data_ptr())
        self._launched = 0
        self._calls: deque[tuple[int, Explain | None, Call | None]] = deque()

    def _allocate(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        layout = self.layout
        length = RING_LENGTH if layout.sites and not layout.needs_call else 1
        on_host = {"dtype": torch.int64, "device": "cpu", "pin_memory": device.type == "cuda"}
        counter = torch.zeros(1, **on_host)  # type: ignore[call-overload]
        # Triton takes each record's address to be a multiple of 16.
        words = torch.zeros(length, layout.size + layout.size % 2, **on_host)  # type: ignore[call-overload]
        words[:, SHARED] = self.status.address if self.status else 0
        words[:, COUNTER] = counter.data_ptr() if layout.needs_call else 0
        for slot in range(length):
            words[slot, TOKEN] = token(self.number, slot)
        return counter, words.to(device, non_blocking=True)

    def bind(self, status: Status | None) -> None:
        """Send failures elsewhere. This is for a ring whose address a CUDA graph holds."""
        self.status = status
        self._words.record_stream(torch.cuda.current_stream(self._words.device))
        self._words[:, SHARED].fill_(status.address if status else 0)

    def remember(self, explain: Explain | None, call: Call | None) -> None:
        """Keep what would explain a call's failure, until the device says that it passed."""
        calls, passed = self._calls, self._passed.value
        while calls and calls[0][0] < passed:
            calls.popleft()
        calls.append((self._launched, explain, call))
        self._launched += 1

    def cut_short(self) -> None:
        """The last call raised before its report, so the device will not count it."""
        if self._calls and self._calls[-1][0] == self._launched - 1:
            self._launched -= 1

    def forget(self) -> None:
        self._calls.clear()

    def read(self, slot: int) -> Failure:
        """The failure in one of the records, once the device is idle."""
        calls = (call[1:] for call in reversed(self._calls) if call[0] == self._passed.value)
        explain, call = next(calls, (None, None))
        return replace(self.layout.read(self._words[slot].tolist()), explain=explain, call=call)

    def clear(self) -> None:
        self._words[:, FAILURE].zero_()
        self._words[:, STATUS].zero_()
        self._words[:, CALLS].zero_()
        self._passed.value = self._launched = 0
        self.forget()


class Rings:
    """All the rings of one graph."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.current_stream = threads.stream_getter(device)
        self.pinned: Ring | None = None
        """The ring whose address Inductor's CUDA graphs hold. Every later call must use it."""
        self.spare: Ring | None = None
        """For the next CUDA graph of the user's, as none can be made during a capture."""
        self._by_owner: dict[tuple[Status | None, int], Ring] = {}

    def get(self, status: Status | None, stream: int) -> Ring:
        if (ring := self.pinned) is not None:
            if ring.status is not status:
                ring.bind(status)
            if ring.handle != stream:
                ring.stream, ring.handle = threads.stream_object(self.device), stream
        elif (ring := self._by_owner.get((status, stream))) is None:
            ring = self._by_owner[status, stream] = Ring(self.layout, self.device, status)
            in_use.add(self)
        return ring

    def pin(self, ring: Ring, record: torch.Tensor) -> None:
        self.pinned, ring.records, ring.turn = ring, (record,), 0


in_use: weakref.WeakSet[Rings] = weakref.WeakSet()
"""Those of the graphs that have run."""
