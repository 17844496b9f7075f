"""`deferred()`: a block whose compiled calls don't wait for their checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred() -> Iterator[None]:
    """Run compiled calls on a GPU without waiting for their asserts.

    A failure is raised by a later call, at the latest on leaving the block, which waits for the
    streams that were used. Until then the graph that failed skips its writes to inputs and
    buffers, and an optimizer raises rather than step, but other code runs on with the graph's
    outputs. On the CPU the failing call raises.
    """
    from ._block import enter_block, leave_block

    started, interrupted = enter_block(), False
    try:
        yield
    except BaseException as error:
        # A failure replaces an ordinary error, which in eager would never have been reached.
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        leave_block(started, interrupted)
