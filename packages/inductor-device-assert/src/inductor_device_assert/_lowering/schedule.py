"""Inductor's scheduler: where a check may fuse, and running checks as soon as they can run."""

from __future__ import annotations

from itertools import takewhile

from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    Scheduler,
)
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from .._install.patches import Function
from .buffers import ORDERING, Check, Gate, RecordWriter, Report
from .state import State, state_of


def has_side_effects(original: Function, node: BaseSchedulerNode) -> bool:
    return isinstance(node.node, ORDERING) or original(node)


def _holds(node: BaseSchedulerNode, kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(part.node, kind) for part in node.get_nodes())


def _is_only(node: BaseSchedulerNode, kind: type | tuple[type, ...]) -> bool:
    return all(isinstance(part.node, kind) for part in node.get_nodes())


def _uses_record(node: BaseSchedulerNode) -> bool:
    state = state_of(V.graph)
    return state is not None and (
        _holds(node, RecordWriter)
        or not state.masked_writes.keys().isdisjoint(node.get_buffer_names())
        or any(isinstance(V.graph.name_to_buffer.get(d.name), Gate) for d in node.read_writes.reads)
    )


def can_fuse(
    original: Function,
    scheduler: Scheduler,
    first: BaseSchedulerNode,
    second: BaseSchedulerNode,
    *a: object,
    **k: object,
) -> bool:
    if state_of(V.graph) and not _may_share_kernel(first, second):
        return False
    return original(scheduler, first, second, *a, **k)


def _may_share_kernel(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    if _holds(first, Report) or _holds(second, Report):
        return False
    if first.is_foreach() or second.is_foreach():
        # Tuning reruns these in place, and doesn't know to give them a scratch record.
        return not (_holds(first, Check) or _holds(second, Check))
    are_reductions = first.is_reduction() and second.is_reduction()
    if are_reductions and first.is_split_scan() != second.is_split_scan():
        return False  # torch 2.11 and 2.12 refuse this only in their log, and then crash.
    if second.is_template():  # A prologue sees each element many times, padding included.
        return not _uses_record(first)
    if first.is_extern() or (first.is_template() and not _is_triton_template(first)):
        return not _uses_record(second)
    return True


def _is_triton_template(node: BaseSchedulerNode) -> bool:
    return isinstance(node.get_template_node(), ir.TritonTemplateBuffer)


def reorder_loops(
    original: Function, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode
) -> int:
    """torch 2.11 crashes here on a fused foreach kernel, and up to 2.16 has no guard for one."""
    if state_of(V.graph) and (first.is_foreach() or second.is_foreach()):
        return -1
    return original(scheduler, first, second)


def worth_fusing(
    original: Function,
    scheduler: Scheduler,
    first: BaseSchedulerNode,
    second: BaseSchedulerNode,
    shared: int,
) -> bool:
    """Inductor overlooks shared reads if the loops are split differently, as around a view."""
    if not shared and state_of(V.graph) and any(_is_only(n, Check) for n in (first, second)):
        common = _accesses(first) & _accesses(second)
        shared = sum(access.numbytes_hint() for access in common)
    return original(scheduler, first, second, shared)


def _accesses(node: BaseSchedulerNode) -> set[MemoryDep]:
    everything = node.read_writes.reads_and_writes()
    return {dep.normalize() for dep in everything if isinstance(dep, MemoryDep)}


def decide_inplace_update(original: Function, node: BaseSchedulerNode) -> None:
    """A check earlier in the same kernel has read its input, which may now be overwritten."""
    ancestors = node.ancestors
    if state_of(V.graph):
        earlier = takewhile(
            lambda other: other is not node, node.scheduler.get_fused_node(node).get_nodes()
        )
        node.ancestors = ancestors | OrderedSet(n.get_name() for n in earlier if _holds(n, Check))
    original(node)
    node.ancestors = ancestors


def combinable_nodes(original: Function, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """A combo kernel is tuned with no scratch record, and in torch 2.16 may not take one at all."""
    return [node for node in original(nodes) if not _uses_record(node)]


def recompute(original: Function, node: BaseSchedulerNode, *args: object, **kwargs: object) -> None:
    """torch 2.11 drops a node's ordering edges when the C++ backend reshapes its loop."""
    ordering = [dep for dep in node.read_writes.reads if isinstance(dep, WeakDep)]
    original(node, *args, **kwargs)
    if state_of(V.graph):
        for dep in ordering:
            node.add_fake_dep(dep)


def compute_last_usage(original: Function, scheduler: Scheduler) -> None:
    """The scheduler calls this once its order is final."""
    if state := state_of(V.graph):
        scheduler.nodes = _hoist_checks(scheduler.nodes, state)
        _verify_order(scheduler.nodes, state)
    original(scheduler)


def _hoist_checks(nodes: list[BaseSchedulerNode], state: State) -> list[BaseSchedulerNode]:
    """Run the device's lone checks and its steps as soon as they can, so the host waits least."""
    written_at: dict[str, float] = {}
    slots = {}
    on_device = [slot for slot, node in enumerate(nodes) if node.get_device() == state.device]
    last_kernel = max(
        (slot for slot in on_device if not _is_only(nodes[slot], ORDERING)), default=-1
    )
    slot: float
    for slot, node in enumerate(nodes):
        earliest = max((written_at.get(d.name, -1) for d in node.unmet_dependencies), default=-1)
        if isinstance(node.node, Report) and node.node.ends_call:
            slot = last_kernel + 0.5
        elif node.get_device() == state.device and _is_only(node, ORDERING):
            slot = earliest
        slots[node] = max(slot, earliest)
        written_at.update(dict.fromkeys(node.get_buffer_names(), slots[node]))
    return sorted(nodes, key=slots.__getitem__)


def _verify_order(nodes: list[BaseSchedulerNode], state: State) -> None:
    """A pass that drops an ordering edge would silently leave an op unprotected."""
    to_come = {name for node in nodes for name in node.get_buffer_names()}
    for node in nodes:
        for operation in node.get_operation_names():
            if early := to_come.intersection(state.follows.get(operation, ())):
                raise RuntimeError(
                    f"inductor-device-assert: Inductor scheduled {operation} before {early}, "
                    "which it must follow. This is a bug; INDUCTOR_DEVICE_ASSERT=0 avoids it."
                )
        to_come.difference_update(node.get_buffer_names())
