"""All that is known about the checks of one Inductor compile, its subgraphs included."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node

from .._ir.site import Site
from .._runtime.deferred_block import current_block
from .._runtime.layout import MAX_CHECKS, Layout, code

CPP, TRITON = "cpp", "triton"

Part = TypeVar("Part")


@dataclass
class State:
    root: GraphLowering
    """The outermost graph."""
    device: torch.device | None
    """Where Triton kernels keep their record."""
    inherits: set[str]
    """The records that know of earlier calls' failures, and so count from the graph's start."""
    sites: list[Site] = field(default_factory=list)
    """The checks lowered so far, in program order."""
    tests_on_host: bool = False
    """Whether there is an unfused check, whose error the guard has to raise."""
    masked_writes: dict[str, int] = field(default_factory=dict)
    """The buffers that are written only if the checks before the code have passed."""
    unmasked_on: set[torch.device] = field(default_factory=set)
    """The devices of the inputs that are written with no mask."""
    ungated_on: set[torch.device] = field(default_factory=set)
    """The devices of the indices that an earlier call's failure does not make harmless."""
    reads_cpu_record: bool = False
    has_checked_subgraph: bool = False
    """If so, a check may run again, and only a report keeps it from replacing a later one."""
    follows: dict[str, list[str]] = field(default_factory=dict)
    """For an operation, the buffers that must be finished before it starts."""
    _parts: dict[tuple[object, int], tuple[object, object]] = field(default_factory=dict)

    def part(self, kind: Callable[..., Part], owner: object, *args: object) -> Part:
        """The one `kind(*args)` that belongs to a graph, kernel or other object of Inductor's."""
        if (key := (kind, id(owner))) not in self._parts:
            self._parts[key] = owner, kind(*args)  # Holding the owner keeps its id unique.
        return cast(Part, self._parts[key][1])

    def attach(self, graph: GraphLowering) -> None:
        """This is the only attribute that the lowering adds to an object of torch's."""
        vars(graph)["assert_state"] = self

    @property
    def layout(self) -> Layout:
        return Layout(self.sites)

    @property
    def next_code(self) -> int:
        if len(self.sites) >= MAX_CHECKS:
            raise RuntimeError(f"inductor-device-assert: a graph can hold {MAX_CHECKS} checks")
        return code(len(self.sites))

    def record_on(self, device: torch.device) -> str | None:
        """Which record the device's kernels can reach. With none, checks there are unfused."""
        if device == self.device:
            return TRITON
        return CPP if generator(device) == CPP else None


def state_of(graph: object) -> State | None:
    """None for a graph that must compile as in stock torch."""
    return getattr(graph, "assert_state", None)


def current() -> State:
    """For code that runs only in a graph that has a state."""
    return cast(State, state_of(V.graph))


def condition_device(node: Node) -> torch.device:
    return node.all_input_nodes[0].meta["val"].device


def triton_device(devices: Iterable[torch.device]) -> torch.device | None:
    """The one device on which a graph with checks on these keeps a record for Triton kernels."""
    return next((device for device in devices if generator(device) == TRITON), None)


def protected_kinds() -> set[str]:
    """The kinds of kernel that may run after a failure here. Most blocks raise at once on a CPU."""
    if (block := current_block()) is None:
        return set()
    return {TRITON, CPP} if block.holds else {TRITON}


def written_after_the_graph() -> tuple[int, ...]:
    """The inputs whose writes autograd has to see. AOTAutograd makes those in eager."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return tuple(metadata.mutated_inp_runtime_indices) if metadata else ()


def generator(device: torch.device) -> str | None:
    backends = {"cpu": config.cpu_backend, "cuda": config.cuda_backend}
    return None if config.fx_wrapper else backends.get(device.type)
