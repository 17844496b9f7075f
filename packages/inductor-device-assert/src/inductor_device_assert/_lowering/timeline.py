"""The order of one graph's checks, and of the steps that act on their results.

There are two kinds of step. A *report* is a kernel that traps on a failure if no host is listening.
At a *stop* the host waits for the checks so far, and raises if one has failed. Steps run in
program order, so the first failure is the one raised. Checks run wherever they fuse best.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering

from . import host_code
from .buffers import HostStep, Join, Report
from .state import CPP, TRITON, State

CPU = torch.device("cpu")


class Timeline:
    def __init__(self, graph: GraphLowering, state: State) -> None:
        self._graph = graph
        self._state = state
        self._unreported = False
        self.unraised: dict[str, list[str]] = {}
        """For each record that may hold a failure, the nodes to run before it is read."""
        self.last_step: list[str] = []
        self.used = set(state.inherits)
        """The records that a gate reads. In `deferred(group)`, a call goes on after a stop."""
        self._written: list[tuple[int, str]] = []
        """The inputs that are written with no mask, each with the number of stops before."""
        self._stops = 0
        self._effects: list[str] = []
        self._reported_at = state.next_code
        if graph is not state.root and state.device:
            self.unraised[TRITON] = []  # A subgraph's caller reports, but does not stop.

    @property
    def started(self) -> bool:
        return bool(self.unraised or self.last_step)

    def add_check(self, record: str, check: ir.Buffer) -> None:
        # The CPU and the GPU each record only their own first failure. Settle the other's first.
        if record == TRITON:
            self.stop([CPP], self._state.next_code)
            self._unreported = True
        else:
            self.report(self._state.next_code)
        self.used.add(record)
        self.unraised.setdefault(record, []).append(check.get_name())

    def add_step(self, operation: ir.Operation, after: Iterable[str] = ()) -> None:
        self.run_after(operation, after)
        self.last_step = [operation.get_outputs()[0].get_name()]

    def run_after(self, operation: ir.Operation, names: Iterable[str] = ()) -> None:
        """Order the operation after the named nodes and after every step so far."""
        name, earlier = operation.get_operation_name(), [*names, *self.last_step]
        self._state.follows.setdefault(name, []).extend(earlier)
        self._graph.additional_buffer_deps[name].update(earlier)

    def join(self, record: str, node: Join | None = None) -> Join:
        """A node that follows all of the record's checks so far."""
        waiting = self.unraised.get(record, [])
        if node is None:
            last = self._graph.get_buffer(waiting[0]) if len(waiting) == 1 else None
            if isinstance(last, Join):
                return last
            node = Join(ir.NoneLayout(device=self._state.device))
        self.run_after(node, waiting)
        if record in self.unraised:
            self.unraised[record] = [node.get_name()]
        return node

    def report(self, code: int) -> None:
        """Report the device's checks before `code`, unless that has been done."""
        if self._unreported and (device := self._state.device):
            self._add_report(device, code, ends_call=False)
            self.add_step(HostStep(device, host_code.mark))

    def end_call(self, code: int) -> None:
        """The host may wait for the last check, and a last report makes the record reusable."""
        if (device := self._state.device) is None or not self._state.sites:
            return
        if self._unreported:
            self.add_step(HostStep(device, host_code.mark), self.unraised.get(TRITON, ()))
        self._add_report(device, code, ends_call=True)
        if self._graph.aot_mode:
            self.add_step(HostStep(CPU, partial(host_code.wait, code=code, written=list)))

    def _add_report(self, device: torch.device, code: int, ends_call: bool) -> None:
        report = Report.on(device, code, self._reported_at, ends_call)
        self.add_step(report, self.unraised.get(TRITON, ()))
        self._unreported, self._reported_at = False, code

    def add_effect(self, operation: ir.Operation) -> None:
        """Have the next stop follow the operation."""
        self._effects.append(operation.get_outputs()[0].get_name())

    def add_write(self, name: str) -> None:
        self._written.append((self._stops, name))

    def _written_after(self, stop: int) -> list[str]:
        return list(dict.fromkeys(name for stops, name in self._written if stops >= stop))

    def stop(self, records: Iterable[str], code: int) -> None:
        """Stop for those of the records that may hold a failure of a check before `code`."""
        for record in [record for record in records if record in self.unraised]:
            self._stops += 1
            written = partial(self._written_after, self._stops)
            if record == CPP:
                write: Any = partial(host_code.raise_if_failed, code=code, written=written)
            else:
                write = partial(host_code.wait, code=code, written=written)
                self.report(code)
                if self._graph is not self._state.root:  # Only the root is split around stops.
                    self._state.root.disable_cudagraphs_reason = "a subgraph waits for an assert"
            self.add_step(HostStep(CPU, write), [*self.unraised.pop(record), *self._effects])
            self._effects = []
