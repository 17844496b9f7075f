"""Carry metadata through torch's own transformations, one hook for each."""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch._higher_order_ops.utils import _maybe_run_with_interpreter
from torch.fx import Graph, GraphModule, Node
from torch.fx.proxy import _COPY_META_FIELDS

from .. import _keys
from .._folding import foldable, keep_folded
from .._graphs import bare_operations, called_graph, graphs, is_operation, nodes
from .._inherit import (
    STEERING,
    agreed,
    fill,
    fill_from_neighbours,
    has_place,
    move_to,
    place_like,
    same,
)
from .._module_stacks import seat
from .._origin import annotation_of, origin, source_line
from .._propagating import settle
from .._rewrite import watching
from .running import watch

Original = Callable[..., Any]

_FULL_STACK = "full_nn_module_stack"  # set aside while unflatten runs


def wrap_block(original: Original, node: Node, enter_block_node: Node, *args: Any) -> None:
    """A no_grad or autocast block becomes one node, which belongs to the `with` line."""
    body = called_graph(node)
    before, after = node.prev, node.next
    original(node, enter_block_node, *args)
    new = before.next
    while new is not after and new.op != "output":
        if new.op == "call_function" and not source_line(new.meta):
            if source_line(enter_block_node.meta):
                move_to(new, enter_block_node.meta)
            elif body and (first := next(filter(origin, body.nodes), None)):
                place_like(new, first)  # a decorator on the root's forward has no line
        new = new.next


def run_block(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Retrace such a block node by node, as torch does the body of a cond."""
    if fx_traceback.has_preserved_node_meta() and not kwargs:  # An Interpreter takes no keywords.
        args = tuple(map(_maybe_run_with_interpreter, args))
    return original(*args, **kwargs)


def collect_parameter_meta(original: Original, mod: GraphModule) -> Any:
    """torch copies every retraced key from an op to its weights. Ours describe the op alone."""
    copied = list(_COPY_META_FIELDS)
    _COPY_META_FIELDS[:] = [key for key in copied if key not in _keys.unknown_to_torch()]
    try:
        return original(mod)
    finally:
        _COPY_META_FIELDS[:] = copied


def _place_write_backs(graph: Graph) -> None:
    """The copy of a new value into a mutated input belongs to the op that made the value."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        value = node.args[1]
        if isinstance(value, Node) and has_place(value) and "nn_module_stack" not in node.meta:
            line = source_line(node.meta)
            if line is None or line == source_line(value.meta):
                place_like(node, value, STEERING)


def insert_copies(original: Original, gm: GraphModule, *args: Any, **kwargs: Any) -> None:
    original(gm, *args, **kwargs)
    _place_write_backs(gm.graph)


def aot_graph(original: Original, /, *args: Any, **kwargs: Any) -> GraphModule:
    gm = original(*args, **kwargs)
    _place_write_backs(gm.graph)
    return gm


def label_backward(original: Original, fx_g: GraphModule) -> None:
    """The sum of two gradients merges them, so it has the annotation on which they agree."""
    original(fx_g)
    for node in nodes(fx_g):
        if not node.meta.get("is_gradient_acc"):
            continue
        # An incoming gradient is a placeholder, and has no say.
        if addends := [n.meta for n in node.all_input_nodes if is_operation(n)]:
            fill(node, {"custom": agreed(map(annotation_of, addends))}, STEERING)
            # torch's trace for the sum is that of the gradient which arrived last.
            line = source_line(node.meta)
            last = next((meta for meta in addends if source_line(meta) == line), addends[-1])
            fill(node, {"fwd_nn_module_stack": last.get("fwd_nn_module_stack")})
            node.meta[_keys.INFERRED] = True


def _result_of(node: Any) -> Any:
    """What `node` returns if it calls a subgraph, and otherwise `node` itself."""
    while isinstance(node, Node) and (body := called_graph(node)):
        node = body.output_node().args[0]
    return node


def _place_subgraph_results(graph: Graph) -> None:
    """A getitem on the call of a subgraph belongs to the node that made that result."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if source_line(node.meta):
            continue
        call, index = node.args
        results = _result_of(call)
        if isinstance(results, tuple | list) and index in range(len(results)):
            move_to(node, getattr(_result_of(results[index]), "meta", {}))


def split_module(original: Original, /, *args: Any, **kwargs: Any) -> GraphModule:
    gm = original(*args, **kwargs)
    _place_subgraph_results(gm.graph)
    return gm


def fix_module_stacks(original: Original, graph: Graph) -> None:
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack")
        if stack and (short := seat(stack)) != stack:
            node.meta[_FULL_STACK], node.meta["nn_module_stack"] = stack, short
    original(graph)


def lift_annotation(original: Original, frame: Any) -> None:
    """torch moves an annotation that a whole module shares to its call. The nodes keep it too."""
    annotated = {n: n.meta["custom"] for n in frame.node_map.values() if "custom" in n.meta}
    # torch compares the annotations with `!=`, which raises if they hold tensors.
    if not all(same(a, b) for a, b in pairwise(annotated.values())):
        return
    original(frame)
    for node, annotation in annotated.items():
        node.meta["custom"] = annotation


def unflatten(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    for node in nodes(module):
        if _FULL_STACK in node.meta:
            node.meta["nn_module_stack"] = node.meta.pop(_FULL_STACK)
    for graph in reversed(graphs(module)):  # children first
        _place_subgraph_results(graph)
        # What remains packs and unpacks the arguments of modules with a preserved signature.
        packing = [n for n in bare_operations(graph) if "nn_module_stack" not in n.meta]
        fill_from_neighbours(packing)
    watch(module)


def replace_pattern(original: Original, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    with watching(gm.graph) as rewrites:
        matches = original(gm, *args, **kwargs)
    for match in matches:
        for node in match.replacements:
            # A traced replacement brings along the place of its own definition.
            if "torch_fn" in node.meta or not node.stack_trace:
                for key in ("stack_trace", "nn_module_stack", "from_node"):
                    node.meta.pop(key, None)
    settle(rewrites[0], STEERING)
    return matches


def _run_inductor_pass(graph: Any, run: Callable[[], Any]) -> Any:
    if not isinstance(graph, GraphModule | Graph):
        return run()
    with watching(graph) as rewrites:
        result = run()
    for rewrite in rewrites:
        if rewrite.edited:  # most passes find nothing to do
            settle(rewrite, STEERING, copied=True)
    return result


def match_patterns(original: Original, self: Any, gm: GraphModule | Graph) -> int:
    if not self.patterns:
        return original(self, gm)
    return _run_inductor_pass(gm, lambda: original(self, gm))


def inductor_pass(original: Original, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run_inductor_pass(self.gm, lambda: original(self, *args, **kwargs))


def quantize(original: Original, model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
    was_bare = {node.name for node in bare_operations(model.graph)}
    norms = foldable(model)
    with watching(model) as rewrites:
        result = original(model, *args, **kwargs)
    for rewrite in rewrites:
        settle(rewrite, STEERING)
    # Conversion goes on in a copy of the graph.
    bare = [node for node in bare_operations(result.graph) if node.name not in was_bare]
    fill_from_neighbours(bare, STEERING)
    keep_folded(norms, result)
    return result
