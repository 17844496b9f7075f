"""AOTAutograd: an assert runs in the pass that it was written in, and only there."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from .._install.patches import Function
from .._ir.fx import bodies, call_before, calls, graphs
from .._ir.hazards import unsafe_devices
from .._ir.keep_alive import HAS_USERS
from .._ir.op import SHOWN, assert_nodes, library
from . import client
from .state import condition_device, generator, protected_kinds, triton_device

aten = torch.ops.aten

# After a failure inside `deferred()`, backward indexes with the same bad ids as forward, even if
# the error has been raised by then. So forward saves whether all had passed, for backward to read.
library.define("passed(Device device) -> Tensor")
library.define("inherit(Tensor passed) -> ()")
library.impl(
    "passed",
    lambda device: torch.ones((), dtype=torch.bool, device=device),
    "CompositeExplicitAutograd",
)
library.impl("inherit", lambda passed: None, "CompositeExplicitAutograd")
torch.library.register_fake("device_assert::inherit", lambda passed: None, lib=library)
PASSED = torch.ops.device_assert.passed.default
INHERIT: Any = torch.fx.node.has_side_effect(torch.ops.device_assert.inherit.default)

BACKWARD_INDEXES = "backward_indexes"
"""In a forward graph's output's `meta`: the devices on which backward's indices are exposed."""

_has_asserts = ContextVar("has_asserts", default=False)


def partition_fn(original: Function, joint: GraphModule, *args: object, **kwargs: Any) -> Any:
    client.current.get().before_partition(joint)
    # Untagged, a node with side effects is copied to every graph that has its inputs.
    pinned = assert_nodes(joint)
    for node in joint.graph.nodes:
        if any(map(assert_nodes, bodies(node))):
            if node.users:
                node.meta[HAS_USERS] = True
            else:
                pinned.append(node)
    for node in pinned:
        # Every forward node is tagged by now. One from a user's backward function may not be.
        phase = "forward" if "forward" in node.meta.get("partitioner_tag", "") else "backward"
        node.meta["partitioner_tag"] = f"must_be_in_{phase}"
    token = _has_asserts.set(bool(pinned))
    try:
        forward, backward = original(joint, *args, **kwargs)
    finally:
        _has_asserts.reset(token)
    devices = [condition_device(node) for gm in graphs(forward) for node in assert_nodes(gm)]
    unsafe, kinds = unsafe_devices(backward.graph), protected_kinds()
    devices += [device for device in unsafe if generator(device) in kinds]
    if devices and unsafe:
        device = triton_device(devices) or devices[0]
        _save_passed(forward, backward, device, kwargs["num_fwd_outputs"])
        unsafe = [other for other in unsafe if other != device]
    forward.graph.output_node().meta[BACKWARD_INDEXES] = unsafe
    forward.graph.output_node().meta[client.USER_OUTPUTS] = kwargs["num_fwd_outputs"]
    return forward, backward


def op_list(original: Function) -> Any:
    """The partitioner takes an op that is not listed to end a kernel, and saves its inputs."""
    op_types = original()
    if _has_asserts.get():
        tests = [aten.isnan, aten.isinf, aten.logical_not, aten._is_all_true]
        op_types.fusible_ops.update([*tests, aten._assert_async, SHOWN.overloadpacket])
    return op_types


def _save_passed(
    forward: GraphModule, backward: GraphModule, device: torch.device, position: int
) -> None:
    """Make the flag the first saved tensor. In backward's inputs, saved sizes come before it."""
    first = next(
        node for node in backward.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor)
    )
    with first.meta["val"].fake_mode:
        value = torch.empty((), dtype=torch.bool, device=device)

    output = forward.graph.output_node()
    passed = call_before(output, PASSED, device)
    results: Any = output.args[0]
    output.args = ((*results[:position], passed, *results[position:]),)

    with backward.graph.inserting_before(first):
        saved = backward.graph.placeholder(passed.name)
    with backward.graph.inserting_after(backward.graph.find_nodes(op="placeholder")[-1]):
        backward.graph.call_function(INHERIT, (saved,)).meta["val"] = None
    passed.meta["val"] = saved.meta["val"] = value
    forward.recompile()
    backward.recompile()


def reorder_backward(original: Function, backward: GraphModule) -> GraphModule:
    """The original drops what comes before the first use of a tangent, unless a result needs it."""
    nodes = assert_nodes(backward)
    tangents = [n for n in backward.graph.find_nodes(op="placeholder") if "tangents" in n.name]
    if not nodes or not tangents:
        return original(backward)
    call_before(nodes[0], _use, tangents[0])
    reordered = original(backward)
    for node in calls(reordered.graph, _use):
        reordered.graph.erase_node(node)
    reordered.recompile()
    return reordered


def _use(tangent: torch.Tensor) -> None:
    """Stands for an early use of a tangent."""
