"""Lower one graph's checks, and keep what follows a failed one from doing harm.

Harm is prevented in the cheapest way that works:

- An index, divisor or probability is swapped for a harmless one, through a `Gate`.
- A Triton kernel's write to an input is masked.
- For the rest, the host stops first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.fx import Node

from .. import _hazards as hazards
from .._site import Site
from .nodes import Check, Gate
from .ops import bodies
from .plan import CPP, TRITON, Plan
from .timeline import CPU, Timeline

BOTH = (CPP, TRITON)


class Protector:
    def __init__(self, graph: Any, plan: Plan) -> None:
        self.plan = plan
        self.inherited: Any = None
        """In backward: a scalar that says whether forward's checks passed."""
        self._graph = graph
        self._timeline = Timeline(graph, plan)
        self._flags: dict[tuple[torch.device, int], list[Any]] = {}
        self._from_data = hazards.data_dependent(graph.module.graph)

    def add_checks(self, site: Site, device: torch.device, tests: list[Any]) -> None:
        code, record = self.plan.next_code, self.plan.record_on(device)
        assert record is not None
        checks = [Check.create(device, test.get_size(), test.make_loader(), code) for test in tests]
        self._timeline.add_checks(record, checks)
        self.plan.sites.append(site)

    def add_unfused_check(self, site: Site, condition: Any) -> None:
        """Copy the condition to the host, where ATen's own op throws the site's text."""
        self._timeline.stop(BOTH, self.plan.next_code)
        throw = lowering.fallback_handler(torch.ops.aten._assert_async.msg, False)
        throw(lowering.to_device(condition, CPU), site.plain_text)
        self._timeline.add_step(self._graph.operations[-1])
        self.plan.throws_text = True
        self.plan.sites.append(site)

    def make_harmless(self, node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The op's lowered arguments, with those that could crash it behind a gate."""
        if not self._timeline.started and self.inherited is None:
            return args, kwargs
        args, kwargs = list(args), dict(kwargs)
        for (position, name), value in hazards.harmless_values(node).items():
            unsafe = hazards.unsafe_operands(node, (position, name), value, self._from_data)
            if unsafe:
                holder, key = (args, position) if position < len(args) else (kwargs, name)
                gated = {id(x): self._gated(x, value) for x in map(self._graph.env.get, unsafe)}
                holder[key] = torch.fx.node.map_aggregate(
                    holder[key],
                    lambda x, gated=gated: gated.get(id(x), x),  # type: ignore[misc]
                )
        return tuple(args), kwargs

    def _gated(self, x: Any, otherwise: float) -> Any:
        load, passed, dtype = x.make_loader(), self.passed(x.get_device()), x.get_dtype()
        return ir.Pointwise.create(
            device=x.get_device(),
            dtype=dtype,
            inner_fn=lambda i: ops.where(passed([]), load(i), ops.constant(otherwise, dtype)),
            ranges=list(x.get_size()),
        )

    def passed(self, device: torch.device) -> Callable[[Any], Any]:
        """A loader for a scalar on the device: has every check so far passed?"""
        code, timeline = self.plan.next_code, self._timeline
        if (flags := self._flags.get((device, code))) is None:
            flags = self._flags[device, code] = []
            record = self.plan.record_on(device)
            timeline.stop([other for other in BOTH if other != record], code)
            if record in timeline.unraised:
                flags.append(timeline.join(record, Gate(device, code)))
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

    def protect(self, node: Node, operation: Any, code: int) -> None:
        """Put an operation that `node` lowered to behind the checks before `code`, if need be."""
        timeline, is_extern = self._timeline, isinstance(operation, ir.ExternKernel)
        if not timeline.started:
            return
        after = []
        if self._writes_input(operation):
            is_store = isinstance(getattr(operation, "data", None), ir.Pointwise)
            if is_store and operation.get_device() == self.plan.device:
                timeline.stop([CPP], code)
                if TRITON in timeline.unraised:
                    self.plan.masked_writes[operation.get_name()] = code
                    after.append(timeline.join(TRITON).get_name())
            else:
                timeline.stop(BOTH, code)
        elif is_extern and hazards.must_not_run(node):
            timeline.stop(BOTH, code)
        elif runs_subgraph(node, operation):
            timeline.stop([CPP], code)
            timeline.report(code)
        elif isinstance(operation, ir.FallbackKernel) and operation.get_device() == CPU:
            timeline.stop([CPP], code)  # It is free, and the op's own error can't come first.
        else:
            return
        timeline.run_after(operation, after)

    def add_subgraph(self, operation: Any) -> None:
        """A subgraph with checks ends by stopping on the CPU, and by reporting on the device."""
        operation.has_side_effects = lambda: True
        self._timeline.add_step(operation)
        self._flags.clear()
        if self.plan.device:
            self._timeline.unraised.setdefault(TRITON, [])

    def finish(self, stop: bool) -> None:
        self._timeline.stop(BOTH if stop else [CPP], self.plan.next_code)
        self._timeline.report(self.plan.next_code)

    def _writes_input(self, operation: Any) -> bool:
        names = [name for out in operation.get_outputs() for name in out.get_mutation_names()]
        while names:
            name = names.pop()
            if name in self._graph.graph_inputs or name in self._graph.constants:
                return True
            if buffer := self._graph.name_to_buffer.get(name):
                names += [*buffer.get_inputs_that_alias_output(), *buffer.get_mutation_names()]
        return False


def runs_subgraph(node: Node, operation: Any) -> bool:
    is_call = isinstance(operation, ir.ExternKernel) and not isinstance(operation, ir.MultiOutput)
    return is_call and any(bodies(node))
