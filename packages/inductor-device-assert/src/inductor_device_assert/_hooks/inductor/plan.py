"""What is known about the asserts of the graph being compiled, subgraphs included."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from ..._report.site import Site
from ..._runtime.layout import MAX_CHECKS, Layout, code

CPP, TRITON = "cpp", "triton"


@dataclass
class Plan:
    root: Any
    """The outermost `GraphLowering`."""
    device: torch.device | None
    """Where Triton kernels keep their record."""
    sites: list[Site] = field(default_factory=list)
    """The asserts lowered so far, in program order."""
    watches: list[Site] = field(default_factory=list)
    tests_on_host: bool = False
    """Whether there is an unfused check, whose error the guard has to raise."""
    masked_writes: dict[str, int] = field(default_factory=dict)
    """The buffers that are written only if the checks before the code have passed."""
    follows: dict[str, list[str]] = field(default_factory=dict)
    """For an operation, the nodes that must be over before it starts."""

    @property
    def layout(self) -> Layout:
        return Layout(self.sites, self.watches)

    @property
    def next_code(self) -> int:
        if len(self.sites) >= MAX_CHECKS:
            raise RuntimeError(f"inductor-device-assert: a graph can hold {MAX_CHECKS} checks")
        return code(len(self.sites))

    def record_on(self, device: torch.device) -> str | None:
        """Which record the device's kernels can reach. With none, checks there are unfused."""
        if device == self.device:
            return TRITON
        return CPP if _generator(device) == CPP else None


def protector_of(graph: Any) -> Any:
    """The `Protector` of a `GraphLowering`, or None if it has no asserts."""
    return getattr(graph, "assert_protector", None)


def plan_of(graph: Any) -> Plan | None:
    protector = protector_of(graph)
    return None if protector is None else protector.plan


def condition_device(node: Node) -> torch.device:
    condition: Any = node.args[0]
    return condition.meta["val"].device


def triton_device(devices: Iterable[torch.device]) -> torch.device | None:
    """The one device on which a graph with checks on these keeps a record for Triton kernels."""
    return next((device for device in devices if _generator(device) == TRITON), None)


def _generator(device: torch.device) -> str | None:
    backends = {"cpu": config.cpu_backend, "cuda": config.cuda_backend}
    return None if config.fx_wrapper else backends.get(device.type)
