"""Lower one graph's checks, and keep what follows a failed one from doing harm.

Harm is prevented in the cheapest way that works:

- An index, divisor or probability is swapped for a harmless one. A `Gate` tells the kernel when.
- A Triton kernel's write to an input is masked.
- For the rest, the host *stops* first: it waits for the checks so far, and raises if one failed.

Gates and masks also read the status, so they act on a failure in an earlier call too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import ops
from torch.fx import Node

from .._ir import hazards
from .._ir.fx import bodies
from .._ir.message import ascii_text
from .._ir.site import Site
from .._runtime.wrapper_calls import TEST_ON_HOST
from .buffers import Check, Gate, elementwise
from .state import CPP, TRITON, State, state_of
from .timeline import CPU, Timeline

aten = torch.ops.aten

BOTH = (CPP, TRITON)


class Protector:
    def __init__(self, graph: GraphLowering, state: State) -> None:
        self.state = state
        self.inherited: Any = None
        """In backward: a scalar that says whether forward's checks passed."""
        self._graph = graph
        self._timeline = Timeline(graph, state)
        self._flags: dict[tuple[torch.device, int], list[Any]] = {}
        self._from_data = hazards.data_dependent(graph.graph)

    def add_check(
        self, site: Site, device: torch.device, ok: ir.TensorBox, shown: list[Any]
    ) -> None:
        code, record = self.state.next_code, self.state.record_on(device)
        assert record is not None
        check = Check.create(device, ok.get_size(), ok.make_loader(), code)
        check.shown = shown
        self._timeline.add_check(record, check)
        self.state.sites.append(site)

    def add_unfused_check(self, site: Site, condition: ir.TensorBox) -> None:
        """The host tests it. With no Python, ATen's op throws its text, or on a GPU traps."""
        self._timeline.stop(BOTH, self.state.next_code)
        call = partial(lowering.fallback_handler, add_to_fallback_set=False)
        if self._graph.aot_mode or config.fx_wrapper:
            call(aten._assert_async.msg)(condition, ascii_text(site))
        else:
            call(TEST_ON_HOST)(condition, len(self.state.sites))
            self.state.tests_on_host = True
            self.state.root.add_device_info(CPU)  # So no CUDA graph is made of the whole.
        operation = self._graph.operations[-1]
        # It defines no symbol, and the FX wrapper fails when it looks for one in a missing result.
        vars(operation)["codegen_unbacked_symbol_defs"] = lambda wrapper: None
        self._timeline.add_step(operation)
        self.state.sites.append(site)

    def harmless_operands(self, node: Node) -> dict[Node, Any]:
        """Replacements for those of the node's lowered operands that could do harm."""
        replacements = {}
        for operand, value in hazards.unsafe_operands(node, self._from_data).items():
            x = self._graph.env[operand]
            device = x.get_device()
            if hazards.is_division(node) and device.type != "cpu":
                # A GPU survives a zero divisor, but its compiler takes the division as proof that
                # there is none, and drops a check for one: even a check that comes later.
                replacements[operand] = _unless(x, value, lambda v: ops.to_dtype(v, torch.bool))
                continue
            record, timeline = self.state.record_on(device), self._timeline
            is_inherited = self.inherited is not None and self.inherited.get_device() == device
            if timeline.started or is_inherited or record in timeline.used:
                passed = self.passed(device)
                replacements[operand] = _unless(x, value, lambda v, load=passed: load([]))
                if any(bodies(node)):  # `flex_attention`'s mods can read only what is in memory.
                    replacements[operand].realize()
            is_cpu_gated = record == CPP and CPP in timeline.used and not self._graph.cpp_wrapper
            if not (is_inherited or is_cpu_gated or record in self.state.inherits):
                self.state.ungated_on.add(device)
        return replacements

    def passed(self, device: torch.device) -> Callable[[Any], Any]:
        """A loader for a scalar on the device: has every check so far passed?"""
        code, timeline = self.state.next_code, self._timeline
        if (flags := self._flags.get((device, code))) is None:
            flags = self._flags[device, code] = []
            record = self.state.record_on(device)
            timeline.stop([other for other in BOTH if other != record], code)
            if record in timeline.unraised or record in timeline.used:
                flags.append(timeline.join(record, Gate(device, code)))
                self.state.reads_cpu_record |= record == CPP
            elif timeline.last_step:  # The host has raised by now. Only the order matters.
                flags.append(lowering.tensor(True, dtype=torch.bool, device=device))
                flags[0].realize()
                timeline.run_after(self._graph.operations[-1])
            if self.inherited is not None and self.inherited.get_device() == device:
                flags.append(self.inherited)
        loaders = [flag.make_loader() for flag in flags]
        if not loaders:
            return lambda index: ops.constant(True, torch.bool)
        return lambda index: reduce(ops.logical_and, [load(index) for load in loaders])

    def protect(self, node: Node, operations: list[ir.Operation], code: int) -> None:
        """Put the harmful operations among those of `node` behind the checks before `code`."""
        timeline = self._timeline
        for operation in operations:
            if written := self._written_inputs(operation):
                after = self._guard_write(operation, written, code)
                # Its new value waits too. Fused with a check, it would need a buffer of its own.
                for source in [*_sources(operation, operations), operation]:
                    timeline.run_after(source, after)
            elif self._stop_before(node, operation, code):
                timeline.run_after(operation)
        # A later check must not raise before an earlier effect, as it could if nothing read this.
        for operation in operations:
            if isinstance(operation, ir.FallbackKernel) and (
                hazards.acts_on_the_world(node) or self._written_inputs(operation)
            ):
                timeline.add_effect(operation)

    def _stop_before(self, node: Node, operation: ir.Operation, code: int) -> bool:
        if isinstance(operation, ir.ExternKernel) and hazards.must_not_run(node):
            self._timeline.stop(BOTH, code)
        elif runs_subgraph(node, operation):
            self._timeline.stop([CPP], code)
            self._timeline.report(code)
        elif isinstance(operation, ir.FallbackKernel) and operation.get_device() == CPU:
            # A stop costs nothing on the CPU, and puts the check's error before the op's own.
            self._timeline.stop([CPP], code)
        else:
            return False
        return True

    def _guard_write(self, operation: ir.Operation, written: list[str], code: int) -> list[str]:
        """Mask the write or stop before it. Returns what it must follow, besides the steps."""
        timeline = self._timeline
        is_store = isinstance(getattr(operation, "data", None), ir.Pointwise)
        can_mask = is_store and operation.get_device() == self.state.device
        timeline.stop([CPP] if can_mask else BOTH, code)
        follows_check = TRITON in timeline.unraised
        if not (can_mask and (follows_check or TRITON in self.state.inherits)):
            for name in written:
                timeline.add_write(name)
            self.state.unmasked_on.add(operation.get_device() or CPU)
            return []
        self.state.masked_writes[operation.get_outputs()[0].get_name()] = code
        return [timeline.join(TRITON).get_name()] if follows_check else []

    def add_subgraph(self, operation: ir.Operation) -> None:
        """A subgraph with checks ends by stopping on the CPU, and by reporting on the device."""
        vars(operation)["has_side_effects"] = lambda: True
        self._timeline.add_step(operation)
        self._flags.clear()
        self.state.has_checked_subgraph = True
        if self.state.device:
            self._timeline.unraised.setdefault(TRITON, [])

    def finish(self, stop: bool) -> None:
        self._timeline.stop(BOTH if stop else [CPP], self.state.next_code)
        if self._graph is self.state.root:
            self._timeline.end_call(self.state.next_code)
        else:
            self._timeline.report(self.state.next_code)

    def _written_inputs(self, operation: ir.Operation) -> list[str]:
        names = [name for out in operation.get_outputs() for name in out.get_mutation_names()]
        written = []
        while names:
            name = names.pop()
            if name in self._graph.graph_inputs or name in self._graph.constants:
                written.append(name)
            elif buffer := self._graph.name_to_buffer.get(name):
                names += [*buffer.get_inputs_that_alias_output(), *buffer.get_mutation_names()]
        return written


def protector_of(graph: GraphLowering) -> Protector:
    state = state_of(graph)
    assert state is not None
    return state.part(Protector, graph, graph, state)


def _sources(operation: ir.Operation, among: list[ir.Operation]) -> list[ir.ComputedBuffer]:
    buffers = (x for x in among if isinstance(x, ir.ComputedBuffer) and x is not operation)
    return [buffer for buffer in buffers if buffer.get_name() in operation.get_read_names()]


def _unless(x: ir.TensorBox, otherwise: float, keep: Callable[..., Any]) -> ir.TensorBox:
    """Each element of `x` if `keep(element)`, and otherwise the constant."""
    dtype = x.get_dtype()
    return elementwise(x, dtype, lambda v: ops.where(keep(v), v, ops.constant(otherwise, dtype)))


def runs_subgraph(node: Node, operation: ir.Operation) -> bool:
    is_call = isinstance(operation, ir.ExternKernel) and not isinstance(operation, ir.MultiOutput)
    return is_call and any(bodies(node))
