"""`checked()`: find NaNs and bad indices in a whole program, compiled or not."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ContextDecorator
from os import PathLike
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ._deferred import refuse_unless_group

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed import ProcessGroup


class checked(ContextDecorator):
    """Check all that runs in the block, and name the op at which a NaN began.

    Whatever reaches Inductor is compiled with automatic checks. In eager code, indices and
    probabilities are tested, and so are the gradients before each optimizer step. A step that
    fails changes no weight or optimizer state, and the buffers that it wrote are put back.

    Args:
        model: The root of module paths. By default, the outermost module that is running.
        checks: Any of "nan", "inf", "index", "div" and "probability". By default all but "inf".
        modules: Patterns for the submodules whose ops to check. By default all.
        group: The ranks that skip or raise together. By default the world.
        on_failure: Is given the error of a step that failed, and training goes on without it.
        save_to: A folder for each failure's batch, random state and operands, with a script.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        checks: Collection[str] | None = None,
        modules: Collection[str] | None = None,
        group: ProcessGroup | None = None,
        on_failure: Callable[[BaseException], object] | None = None,
        save_to: str | PathLike[str] | None = None,
    ) -> None:
        refuse_unless_group("checked()", group)
        self._options, self._group = (model, checks, modules, group, on_failure, save_to), group
        self._open: list[tuple[Any, Any]] = []

    def _recreate_cm(self) -> checked:
        """As a decorator, each call gets a block of its own, whatever its thread."""
        fresh = checked()
        fresh._options, fresh._group = self._options, self._group
        return fresh

    def __enter__(self) -> None:
        from ._checked import block

        watcher = block.make(*self._options)
        self._open.append((watcher, block.enter(watcher, self._group)))

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        from ._checked import block

        block.leave(*self._open.pop(), error)
