"""The error record: a few words that failed checks write to, and how to read them.

A failed check raises the FAILURE word to its own key, with an atomic max. A key is the check's code
followed by the element's index, and both fall in order, so the word ends up naming the first
element of the first check whatever order the kernels ran in. The thread that raised it last writes
the element's VALUES, under the LOCK.

On a GPU, records share a STATUS word, at the address in SHARED. Before all of the above, a failing
thread swaps its record's TOKEN into it, and sets the word of host memory that MAILBOX points to.
If another token is there, it records nothing. A record whose SHARED is 0 uses its own STATUS and
MAILBOX, so a record of zeros is valid.

A one-block kernel may *report* on the checks so far. With no mailbox, it traps on a failure.
Otherwise it sets the status's LATCH bit, after which the token is no record's own. It also counts
the CALLS that pass, and copies the count to the host memory that COUNTER points to.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._ir.site import Site
from .failure import Failure

FAILURE, LOCK, STATUS, MAILBOX, SHARED, TOKEN, CALLS, COUNTER, VALUES = range(9)
INDEX_BITS = 40
LAST_INDEX = (1 << INDEX_BITS) - 1
MAX_CHECKS = 1 << 20
LATCH = 1 << 62
"""This is above every key too. As a CPU's FAILURE word, it stands for an earlier call's failure."""
ONE = 0x3F800000
"""1.0 as a float32, which is the low half of every token. A fused optimizer reads it as that."""
RING_SHIFT = 36
RING_LENGTH = 1 << RING_SHIFT - 32


def token(ring: int, slot: int) -> int:
    return ring << RING_SHIFT | slot << 32 | ONE


def owner(status: int) -> tuple[int, int]:
    """The ring and the slot in a status's token. The ring is 0 if no record has set it."""
    return divmod((status & ~LATCH) >> 32, RING_LENGTH)


def code(number: int) -> int:
    """The code of a graph's check, counted from 0.

    Codes are kernel arguments, so that a model's layers share kernels. They are odd because
    Triton compiles a separate kernel for multiples of 16.
    """
    return 4 * MAX_CHECKS - 1 - 2 * number


def number(code: int) -> int:
    return (4 * MAX_CHECKS - 1 - code) // 2


def last_key(code: int) -> int:
    """A FAILURE word above this is from a check before `code`."""
    return code << INDEX_BITS | LAST_INDEX


@dataclass
class Layout:
    """The record of one graph."""

    sites: Sequence[Site]

    @property
    def size(self) -> int:
        return VALUES + max(
            (len(s.values) + (s.shape or ()).count(None) for s in self.sites), default=0
        )

    @property
    def needs_call(self) -> bool:
        """Whether an error depends on the call. If so, the device counts the calls that pass."""
        return any(site.is_outline or site.automatic for site in self.sites)

    def read(self, words: Sequence[int]) -> Failure:
        key = words[FAILURE]
        site = self.sites[number(key >> INDEX_BITS)]
        recorded = iter(words[VALUES:])
        values = {name: _value(next(recorded), dtype) for name, dtype in site.values.items()}
        if site.shape is None:
            return Failure(site, None, values)
        sizes = [next(recorded) if size is None else size for size in site.shape]
        flat, index = LAST_INDEX - (key & LAST_INDEX), []
        for size in reversed(sizes):
            flat, position = divmod(flat, size)
            index.append(position)
        return Failure(site, tuple(reversed(index)), values)


def _value(word: int, dtype_name: str) -> Any:
    """Kernels write a float as a double, which may be more precise than the tensor is."""
    dtype = getattr(torch, dtype_name)
    if not dtype.is_floating_point:
        return bool(word) if dtype == torch.bool else word
    (double,) = struct.unpack("d", struct.pack("q", word))
    return torch.tensor(double, dtype=dtype, device="cpu").item()
