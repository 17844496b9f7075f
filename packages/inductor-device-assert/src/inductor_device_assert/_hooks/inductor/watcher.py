"""Lower each watch where it costs least: in a kernel that makes the value, or reads it anyway."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx import Node

from .nodes import Watch, watched
from .protect import Protector
from .watch import Watches


class Watcher:
    def __init__(self, watches: Watches | None, protector: Protector) -> None:
        self._protector = protector
        self._carriers = watches.carriers if watches else {}
        self._waiting = dict(watches.in_kernels()) if watches else {}
        self._carried: dict[Node, dict[Node, dict[str, int]]] = {}

    def result(self, node: Node, x: Any) -> Any:
        """What to use in place of the node's lowered result."""
        numbers = self._waiting.pop(node, None)
        if not numbers or x is None or not self._protector.plan.record_on(x.get_device()):
            return x
        storage = x.data if isinstance(x, ir.TensorBox) else None
        if isinstance(storage, ir.StorageBox) and isinstance(storage.data, ir.Pointwise):
            return watched(x, numbers)
        if node in self._carriers and x.get_size():
            reader, operand = self._carriers[node]
            self._carried.setdefault(reader, {})[operand] = numbers
            return x
        load = watched(x, numbers).make_loader()
        self._protector.add_watch(
            Watch.create(
                x.get_device(), x.get_size(), lambda at: ops.to_dtype(load(at), torch.bool), 0
            )
        )
        return x

    def operands(self, node: Node, lowered: dict[Node, Any]) -> dict[Node, Any]:
        """Replacements for those operands of the node whose watches it carries."""
        return {
            x: watched(lowered[x], numbers) for x, numbers in self._carried.pop(node, {}).items()
        }
