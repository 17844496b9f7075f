"""The error record: a few words on the device that failed checks write to.

A failed check raises the FAILURE word to its own code, with an atomic max. Codes fall in program
order, so the word ends up naming the first failure whatever order the kernels ran in. After a
graph's last check, a one-thread kernel *reports*: it posts the code to a mailbox in host memory
and latches the word, or traps if the record has no mailbox. On the CPU, C++ kernels use the
FAILURE word alone, and the wrapper reads it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence

import torch

from ._site import Site

FAILURE, MAILBOX, CLOCK = range(3)
WORDS = 4
LATCHED = 1 << 30
"""Above every code: nothing replaces a reported failure until the host has raised it."""


def code(number: int) -> int:
    """The code of a graph's check, counted from 0.

    Codes are kernel arguments, so that a model's layers share kernels. They are odd because
    Triton compiles a separate kernel for multiples of 16.
    """
    return LATCHED - 1 - 2 * number


def number(code: int) -> int:
    return (LATCHED - 1 - code) // 2


@functools.cache
def _clock(device: torch.device) -> torch.Tensor:
    """Counts a device's reports, so that those of different graphs can be put in order."""
    return torch.tensor([0], device=device)


class Record:
    """The record of one graph on one stream. One call or `deferred()` block holds it at a time."""

    def __init__(self, sites: Sequence[Site], device: torch.device, pool: list[Record]) -> None:
        on_gpu = device.type == "cuda"
        self.sites = sites
        self.pool: list[Record] | None = pool
        with torch.inference_mode(False):
            self._mailbox = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
            addresses = [0, self._mailbox.data_ptr(), _clock(device).data_ptr(), 0]
            self.words = torch.tensor(addresses, device=device)
        self.posted = (ctypes.c_int64 * 2).from_address(self._mailbox.data_ptr())
        """The failed check's code and the clock's reading, or zeros."""
        self.traps = False
        self.stream = torch.get_device_module(device).current_stream(device)
        # An external event is recorded again by each replay of a CUDA graph that captured it.
        self.reported = torch.cuda.Event(external=True) if on_gpu else torch.cpu.Event()

    def set_traps(self, traps: bool) -> None:
        if traps != self.traps:
            self.traps = traps
            self.words[MAILBOX].fill_(0 if traps else self._mailbox.data_ptr())

    def clear(self) -> None:
        with torch.get_device_module(self.words.device).stream(self.stream):
            self.words[FAILURE].zero_()
        self.posted[0] = 0

    def release(self) -> None:
        if self.pool is not None:
            self.pool.append(self)


def first_failure(records: Iterable[Record]) -> Site | None:
    """Wait for the records, clear those that failed, and return the earliest failure."""
    failures = []
    for record in records:
        if record.words.is_cuda:
            record.stream.synchronize()
        failed, time = record.posted
        if failed:
            failures.append((time, record.sites[number(failed)]))
            record.clear()
    return min(failures, key=lambda failure: failure[0])[1] if failures else None
