"""Keep the garbage collector from slowing a comparison, and the allocator from swelling it."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_EVERY = 128 << 20


@contextmanager
def settled() -> Iterator[None]:
    """Collect only what the block makes.

    Tracing makes so many objects that the collector runs again and again, and each time it would
    walk all that torch has imported.
    """
    if gc.get_freeze_count():  # The application has done this itself, and we can't undo only ours.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # Graphs are cycles that hold weights. The next block would freeze them.
        gc.unfreeze()


def trim() -> None:
    """Hand freed memory back. glibc keeps a freed tensor's pages, and seldom reuses them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Trimmer:
    """Is told the bytes that each op of a run makes, and trims whenever they have added up."""

    def __init__(self) -> None:
        self._made = 0

    def add(self, size: int) -> None:
        self._made += size
        if self._made > _TRIM_EVERY:
            self._made = 0
            trim()
