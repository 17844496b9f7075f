"""Inductor's scheduler: where a check may fuse, and running reports as soon as they can run."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from torch._inductor import ir
from torch._inductor.choices import InductorChoices
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    ForeachKernelSchedulerNode,
    Scheduler,
    SchedulerNode,
)
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from ..patches import Function, Patches
from .nodes import ORDERING, Check, Gate, RecordWriter, Report, Watch
from .plan import Plan, plan_of

_READERS = (Check, Watch)


def apply(patches: Patches) -> None:
    patches.wrap(BaseSchedulerNode, "has_side_effects", _has_side_effects)
    patches.wrap(Scheduler, "can_fuse", _can_fuse)
    patches.wrap(Scheduler, "shared_data_after_reordering_loop", _reorder_loops)
    patches.wrap(InductorChoices, "can_fuse", _worth_fusing)
    patches.wrap(InductorChoices, "can_fuse_horizontal", _worth_fusing)
    patches.wrap(BaseSchedulerNode, "decide_inplace_update", _decide_inplace_update)
    patches.wrap(SchedulerNode, "recompute_size_and_body", _recompute)
    patches.wrap(Scheduler, "compute_last_usage", _compute_last_usage)
    patches.wrap(ForeachKernelSchedulerNode, "combinable_nodes", _combinable_nodes)


def _has_side_effects(original: Function, node: Any) -> bool:
    return isinstance(node.node, ORDERING) or original(node)


def _holds(node: Any, kind: Any) -> bool:
    return any(isinstance(part.node, kind) for part in node.get_nodes())


def _is_only(node: Any, kind: Any) -> bool:
    return all(isinstance(part.node, kind) for part in node.get_nodes())


def _has_watch(node: Any) -> bool:
    body = getattr(node, "_body", None)
    return body is not None and body.has_op("device_assert_async")


def _uses_record(node: Any) -> bool:
    plan = plan_of(V.graph)
    return plan is not None and (
        _holds(node, RecordWriter)
        or any(_has_watch(part) for part in node.get_nodes())
        or not plan.masked_writes.keys().isdisjoint(node.get_buffer_names())
        or any(isinstance(V.graph.name_to_buffer.get(d.name), Gate) for d in node.read_writes.reads)
    )


def _can_fuse(
    original: Function, scheduler: Any, first: Any, second: Any, *a: Any, **k: Any
) -> bool:
    if plan_of(V.graph) and not _may_share_kernel(first, second):
        return False
    return original(scheduler, first, second, *a, **k)


def _may_share_kernel(first: Any, second: Any) -> bool:
    if _holds(first, Report) or _holds(second, Report):
        return False
    if first.is_foreach() or second.is_foreach():
        # Tuning reruns these in place, and doesn't know to give them a scratch record.
        return not (_holds(first, _READERS) or _holds(second, _READERS))
    are_reductions = first.is_reduction() and second.is_reduction()
    if are_reductions and first.is_split_scan() != second.is_split_scan():
        return False  # Some versions refuse this only in their log, and then crash.
    if second.is_template():  # A prologue sees each element many times, padding included.
        return not _uses_record(first)
    if first.is_extern() or (first.is_template() and not _is_triton_template(first)):
        return not _uses_record(second)
    return True


def _is_triton_template(node: Any) -> bool:
    return isinstance(node.get_template_node(), ir.TritonTemplateBuffer)


def _reorder_loops(original: Function, scheduler: Any, first: Any, second: Any) -> int:
    """Some versions crash on a foreach kernel that has fused, as an optimizer's with its writes."""
    if plan_of(V.graph) and (first.is_foreach() or second.is_foreach()):
        return -1
    return original(scheduler, first, second)


def _worth_fusing(original: Function, scheduler: Any, first: Any, second: Any, shared: int) -> bool:
    """Inductor overlooks shared reads if the loops are split differently, as around a view."""
    if not shared and plan_of(V.graph) and any(_is_only(n, _READERS) for n in (first, second)):
        common = _accesses(first) & _accesses(second)
        shared = sum(access.numbytes_hint() for access in common)
    return original(scheduler, first, second, shared)


def _accesses(node: Any) -> set[MemoryDep]:
    everything = node.read_writes.reads_and_writes()
    return {dep.normalize() for dep in everything if isinstance(dep, MemoryDep)}


def _decide_inplace_update(original: Function, node: Any) -> None:
    """A check earlier in the same kernel has read its input, which may now be overwritten."""
    ancestors = node.ancestors
    if plan_of(V.graph):
        earlier = takewhile(
            lambda other: other is not node, node.scheduler.get_fused_node(node).get_nodes()
        )
        node.ancestors = ancestors | OrderedSet(
            n.get_name() for n in earlier if _holds(n, _READERS)
        )
    original(node)
    node.ancestors = ancestors


def _combinable_nodes(original: Function, nodes: list[Any]) -> list[Any]:
    """A combo kernel is tuned with no scratch record, and in torch 2.16 may not take one at all."""
    return [node for node in original(nodes) if not _uses_record(node)]


def _recompute(original: Function, node: Any, *args: Any, **kwargs: Any) -> None:
    """When the C++ backend reshapes a loop to fuse it, some versions forget what it must follow."""
    ordering = [dep for dep in node.read_writes.reads if isinstance(dep, WeakDep)]
    original(node, *args, **kwargs)
    if plan_of(V.graph):
        for dep in ordering:
            node.add_fake_dep(dep)


def _compute_last_usage(original: Function, scheduler: Any) -> None:
    """The scheduler calls this once its order is final."""
    if plan := plan_of(V.graph):
        scheduler.nodes = _hoist_checks(scheduler.nodes, plan)
        _verify_order(scheduler.nodes, plan)
    original(scheduler)


def _hoist_checks(nodes: list[Any], plan: Plan) -> list[Any]:
    """Run the device's lone checks and reports as soon as they can, so the host waits least."""
    written_at: dict[str, int] = {}
    slots = {}
    # A report shuts every gate after it. If the call may go on, nothing must be left to do.
    may_go_on = any(site.crosses for site in plan.sites)
    for slot, node in enumerate(nodes):
        if node.get_device() == plan.device and _is_only(node, ORDERING):
            slot = max((written_at.get(d.name, -1) for d in node.unmet_dependencies), default=-1)
            if may_go_on and isinstance(node.node, Report) and node.node.ends_call:
                slot = len(nodes)
        slots[node] = slot
        written_at.update(dict.fromkeys(node.get_buffer_names(), slot))
    return sorted(nodes, key=slots.__getitem__)


def _verify_order(nodes: list[Any], plan: Plan) -> None:
    """A pass that drops an ordering edge would silently leave an op unprotected."""
    to_come = {name for node in nodes for name in node.get_buffer_names()}
    for node in nodes:
        for operation in node.get_operation_names():
            if early := to_come.intersection(plan.follows.get(operation, ())):
                raise RuntimeError(
                    f"inductor-device-assert: Inductor scheduled {operation} before {early}, "
                    "which it must follow. This is a bug; INDUCTOR_DEVICE_ASSERT=0 avoids it."
                )
        to_come.difference_update(node.get_buffer_names())
