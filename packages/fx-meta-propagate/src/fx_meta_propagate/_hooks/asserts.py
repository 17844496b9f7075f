"""Give each runtime assert, and the nodes made for it, the place of the check that asked."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, canonicalize_bool_expr

from .. import _keys
from .._graphs import graphs, regenerate
from .._inherit import Meta, has_place, move_to
from .._message import compose, condition_of, headline_of, legend
from .._module_stacks import reseat
from .._origin import origin, source_line
from .._rewrite import Rewrite
from .checks import requests
from .edits import listening
from .tracing import current, drop_foreign_keys, replace_unprintable

ASSERT = torch.ops.aten._assert_scalar.default
_DTYPE_ASSERT = torch.ops.aten._assert_tensor_metadata.default
_CHECKS = (ASSERT, torch._check, torch._assert_scalar)
_OWN = "own_check"  # marks the checks in a graph, through the pass's copying of their meta


def insert(
    original: Callable[..., None],
    gm: GraphModule,
    shape_env: ShapeEnv,
    name: str,
    export: bool = False,
) -> None:
    graph = gm.graph
    # A retraced graph has its asserts already. The pass drops them and makes them again.
    in_graph: dict[Any, Meta] = {}
    for node in graph.nodes:
        if node.target in _CHECKS and source_line(node.meta):
            _keep_own_message(node)
            node.meta[_OWN] = True
            in_graph.setdefault(asserted(node), node.meta)
    in_graph.pop(None, None)

    rewrite = Rewrite(graph)
    with listening(graph, rewrite.created, rewrite.erasing):
        original(gm, shape_env, name, export)

    new = set(rewrite.new_nodes)
    recorded = requests(shape_env)
    position = {node: i for i, node in enumerate(graph.nodes)}
    hoisted: set[Node] = set()
    for_asserts: set[Node] = set()  # used by nothing else
    made_for_assert: set[Node] = set()  # used by one first
    for node in reversed(graph.nodes):  # so that a node's users have their place before it
        if node.target is ASSERT or (node.users and for_asserts.issuperset(node.users)):
            for_asserts.add(node)
        is_own_check = node.meta.pop(_OWN, False)
        if node in new and not is_own_check:
            hoisted.add(node)
            replaced = next(filter(origin, rewrite.predecessors.get(node, ())), None)
            user = min(node.users, key=position.__getitem__, default=None)
            if node.target is ASSERT:
                _place_assert(node, in_graph, recorded)
            elif user is not None and (user.target is ASSERT or user in made_for_assert):
                made_for_assert.add(node)
                _place_scalar(node, user, replaced)
            else:
                _place_scalar(node, replaced or user, replaced)
                if user is not None and replaced is None:
                    node.meta[_keys.INFERRED] = True
    if export and hoisted:
        reseat(graph, hoisted, for_asserts)
    if current.get() is None:
        # Under torch.compile. Inductor's cache keys cover this text, but not a node's metadata.
        for node in graph.find_nodes(op="call_function", target=ASSERT):
            if check := node.meta.get(_keys.CHECK):
                _write_message(node, legend(check))


def _write_message(node: Node, suffix: str = "") -> None:
    if len(node.args) == 2 and (place := origin(node)):
        node.update_arg(1, compose(text_of(node), node.meta.get(_keys.CHECK, {}), place) + suffix)


def asserted(check: Node) -> Any:
    operand = check.args[0] if check.args else None
    if isinstance(operand, Node):
        value = operand.meta.get("val", operand.meta.get("example_value"))
        if isinstance(value, torch.SymBool) and value.node.expr.free_symbols:
            return canonicalize_bool_expr(value.node.expr)
    return None


def text_of(check: Node) -> str:
    text = check.args[1] if len(check.args) > 1 else None
    return text if isinstance(text, str) else ""


def _keep_own_message(node: Node) -> None:
    check = node.meta.get(_keys.CHECK) or {}
    if "message" not in check and (headline := headline_of(text_of(node))):
        node.meta[_keys.CHECK] = {**check, "message": headline}


def _place_assert(node: Node, in_graph: Mapping[Any, Meta], recorded: Mapping[Any, Meta]) -> None:
    # Once the ShapeEnv has learnt that u0 == 5, the operand is plain True: only the text tells.
    condition = asserted(node)
    text = condition_of(text_of(node))
    asker = in_graph.get(condition) or recorded.get(text) or recorded.get(condition)
    if asker is None:  # torch's guess, the node that defines the symbol, has to do
        node.meta[_keys.INFERRED] = True
        return
    _move(node, asker)
    node.meta.update({key: asker[key] for key in (*_keys.LINEAGE, _keys.CHECK) if asker.get(key)})


def _place_scalar(node: Node, source: Node | None, replaced: Node | None) -> None:
    if source is not None and has_place(source):
        _move(node, source.meta)
    if replaced is not None:
        node.meta.update({key: replaced.meta[key] for key in _keys.LINEAGE if key in replaced.meta})


def _move(node: Node, meta: Meta) -> None:
    if "example_value" in node.meta:  # Dynamo leaves out the root module, whereas export needs it
        node.meta.pop("nn_module_stack", None)
    move_to(node, meta)


def insert_dtype_asserts(original: Callable[..., None], gm: GraphModule) -> None:
    old = set(gm.graph.find_nodes(op="call_function", target=_DTYPE_ASSERT))
    original(gm)
    for node in gm.graph.find_nodes(op="call_function", target=_DTYPE_ASSERT):
        if node not in old:
            move_to(node, node.next.meta)  # the conversion that relies on it


def finish_export(original: Callable[..., Any], *, mod: torch.nn.Module, **kwargs: Any) -> Any:
    """Write the messages last, when the modules have their final names."""
    artifact = original(mod=mod, **kwargs)
    drop_foreign_keys(mod)
    drop_foreign_keys(artifact.gm)
    replace_unprintable(artifact.gm)
    for graph in graphs(artifact.gm):
        asserts = graph.find_nodes(op="call_function", target=ASSERT)
        for node in asserts:
            _write_message(node)
        if asserts:
            regenerate(graph)
    return artifact
