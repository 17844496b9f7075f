"""Lower the checks on results, and put each watch where it costs least.

That is in a kernel that makes the watched value, or in one that reads it anyway.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from .._ir.encoding import encode
from .._ir.fx import call_before
from .._lowering import state
from .._lowering.buffers import FlagSetter, flagged
from .._lowering.primitives import SITE, is_finite, is_nan, primitive, rounded, truth
from .._lowering.protect import protector_of
from .diagnosis import Watch
from .watches import Watches

_RESULT = "checked_result"


class NanInstrument:
    """A `_lowering.client.Instrument`."""

    def __init__(self, watches: Watches) -> None:
        self.devices = [result.value.meta["val"].device for result in watches.results]
        self.flag_count = len(watches.watches)
        self._watches = watches
        self._results: dict[int, Watch] = {}
        """By the number of the check that tests each."""
        self._waiting = dict(watches.in_kernels())
        self._carried: dict[Node, dict[Node, dict[str, int]]] = {}

    def rewrite(self) -> None:
        watches, carried = self._watches, set()
        for result in watches.results:
            value, watch = result.value, watches.describe(result)
            args = value.meta["val"].device, value, watches.kinds_of(result)
            check = call_before(result.before, _check_result, *args)
            check.meta = {**value.meta, "val": None, SITE: watch.site, _RESULT: watch}
            if value not in carried:
                carried.add(value)
                watches.carriers[value] = check, value

    def operands(self, node: Node, lowered: dict[Node, ir.TensorBox]) -> dict[Node, Any]:
        if _RESULT in node.meta:
            self._results[len(state.current().sites)] = node.meta[_RESULT]
        return {x: flagged(lowered[x], flags) for x, flags in self._carried.pop(node, {}).items()}

    def result(self, node: Node, lowered: Any) -> Any:
        flags = self._waiting.pop(node, None)
        if not flags or lowered is None or not state.current().record_on(lowered.get_device()):
            return lowered
        storage = lowered.data if isinstance(lowered, ir.TensorBox) else None
        if isinstance(storage, ir.StorageBox) and isinstance(storage.data, ir.Pointwise):
            return flagged(lowered, flags)
        if node in self._watches.carriers and lowered.get_size():
            reader, operand = self._watches.carriers[node]
            self._carried.setdefault(reader, {})[operand] = flags
            return lowered
        load = flagged(lowered, flags).make_loader()
        setter = FlagSetter.create(
            lowered.get_device(),
            lowered.get_size(),
            lambda at: ops.to_dtype(load(at), torch.bool),
            0,
        )
        protector_of(V.graph).add_flag_setter(setter)
        return lowered

    def module_lines(self) -> list[str]:
        def line(watch: Watch) -> str:
            return repr((encode(watch.site), *watch[1:]))

        return [
            "from inductor_device_assert._checked.diagnosis import NanDiagnosis",
            "diagnosis = NanDiagnosis([",
            *(f"    {line(watch)}," for watch in self._watches.watches),
            "], {",
            *(f"    {number}: {line(watch)}," for number, watch in self._results.items()),
            "})",
        ]


@primitive
def _check_result(device: torch.device, x: ir.TensorBox, kinds: tuple[str, ...]) -> None:
    protector, site = protector_of(V.graph), V.graph.current_node.meta[SITE]
    if len(kinds) == 2:
        ok = is_finite(x)
    else:
        ok = truth(is_nan(x) if "nan" in kinds else lowering.isinf(rounded(x)), False)
    if state.current().record_on(device):
        protector.add_check(site, device, ok, [], reads_flags=True)
    else:
        protector.add_unfused_check(site, truth(lowering.reduce_any(truth(ok, False)), False))
