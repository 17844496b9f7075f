"""Outside a block, wait for a backward graph's checks at the end of the backward pass.

The host then accumulates the gradients while the GPU computes them. That is allowed only if all
that a bad gradient can reach is a `.grad` that was None, and so can be made None again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd.function import BackwardCFunction

from .failure import Failure, Wait

_passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()
"""By the id of autograd's graph task, which alone keeps one alive."""


class _Pass:
    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self._seen: set[Any] = set()
        self._leaves: list[torch.Tensor] = []
        self._can_undo = True

    def can_undo(self, start: Any, is_ours: Callable[[Any], bool]) -> bool:
        unvisited = [start]
        while unvisited and self._can_undo:
            if (node := unvisited.pop()) is None or node in self._seen:
                continue
            self._seen.add(node)
            if (x := getattr(node, "variable", None)) is not None:
                self._leaves.append(x)
                has_hooks = x._backward_hooks or x._post_accumulate_grad_hooks
                self._can_undo = x.grad is None and not has_hooks
            else:
                self._can_undo = not isinstance(node, BackwardCFunction) or is_ours(node)
                unvisited += (following for following, _ in node.next_functions)
        return self._can_undo

    def failure(self) -> Failure | None:
        if (found := first_failure(self.waits)) is not None:
            for x in self._leaves:
                x.grad = None
        return found

    def finish(self) -> None:
        if (found := self.failure()) is not None:
            raise found.error()

    def __del__(self) -> None:
        first_failure(self.waits)  # Autograd skips `finish` after an error.


def until_backward_ends(wait: Wait, is_ours: Callable[[Any], bool]) -> bool:
    """Take over the running node's wait, if that is safe.

    `is_ours` tells whether a node that is written in Python does no harm with a bad gradient.
    """
    # DDP's hooks would send the gradients to other ranks, and anomaly mode would raise first.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed or torch.is_anomaly_enabled():
        return False
    if (current := _passes.get(task := torch._C._current_graph_task_id())) is None:
        current = _passes[task] = _Pass()
        torch.autograd.Variable._execution_engine.queue_callback(current.finish)
    if is_safe := current.can_undo(torch._C._current_autograd_node(), is_ours):
        current.waits.append(wait)
    return is_safe


def failure_so_far() -> Failure | None:
    """Make the waits that the running backward pass has put off."""
    current = _passes.get(torch._C._current_graph_task_id())
    return current.failure() if current else None


def first_failure(waits: list[Wait]) -> Failure | None:
    """Make all the waits, and forget them."""
    failures = [waits.pop(0)() for _ in range(len(waits))]
    return next(filter(None, failures), None)
