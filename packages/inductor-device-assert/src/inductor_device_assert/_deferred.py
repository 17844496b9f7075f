"""`deferred()`: a block whose compiled calls don't wait for their checks."""

from __future__ import annotations

from contextlib import ContextDecorator
from types import TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class deferred(ContextDecorator):
    """Run compiled calls on a GPU without waiting for their asserts.

    A failure is raised by a later call, at the latest on leaving the block, which waits for the
    streams that were used. Until then no compiled graph writes to an input or uses a bad index, and
    no `torch.optim` optimizer steps. Eager code runs on. On the CPU the failing call raises.

    With a process `group`, which all of its ranks must pass, no call raises, on the CPU either.
    The ranks compare notes before each optimizer step and on leaving the block, and all of them
    raise the error of the lowest rank that failed.
    """

    # This is no `contextmanager`, which would assign to the attributes of a frozen exception.
    def __init__(self, group: ProcessGroup | None = None) -> None:
        if group is not None:
            refuse_unless_group("deferred()", group)
        self._group = group

    def __enter__(self) -> None:
        (_blocks or _load()).enter_block(self._group)

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        _blocks.leave_block(self._group, error)


def refuse_unless_group(who: str, group: object) -> None:
    if group is not None and not hasattr(group, "allreduce"):
        raise TypeError(
            f"{who} takes a ProcessGroup that this rank is in, such as "
            f"torch.distributed.group.WORLD or mesh.get_group(), not {group!r}"
        )


_blocks: Any = None


def _load() -> Any:
    """An import statement would take longer than all else that a short block does."""
    global _blocks
    from ._runtime import deferred_block, optimizers

    optimizers.watch()
    _blocks = deferred_block
    return _blocks
