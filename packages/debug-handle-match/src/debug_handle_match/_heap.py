"""Keep Python's garbage collector from slowing a comparison."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
        gc.unfreeze()
