"""Write each assert's `Site` into its message argument.

Inductor's and AOTAutograd's caches hash a graph's arguments and ignore `node.meta`. Once the site
is an argument, moving an assert misses both caches, and moving other code misses neither.
"""

from __future__ import annotations

import functools
import inspect
import re
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import decompositions
from torch._inductor import compile_fx
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx import Graph, GraphModule, Node

from ..._capture.selection import selected
from ..._fingerprint import fingerprint
from ..._report.eager import fields
from ..._report.site import Site
from ..graphs import all_nodes, call_before, calls, graphs, name_of
from ..ops import CHECK, FUNCTIONAL, SHOWN, STATEMENT, assert_nodes
from ..patches import Function, Patches

aten = torch.ops.aten

_KEY = "inductor_device_assert"
_NO_MESSAGE = "Expected Tensor with single nonzero value, but got zero"
_STATEMENT_LINE = re.compile(r"\s*(assert|if|elif|[\w.]*(_assert|check\w*)(?=\())\b")

_implied_sites: ContextVar[tuple[str, ...]] = ContextVar("implied_sites", default=())


class _CacheKey(CustomGraphModulePass):
    """Registered for a device that doesn't exist, so it is hashed and never run."""

    def __call__(self, gm: GraphModule) -> None:
        return None

    def uuid(self) -> Any:
        return fingerprint(), _implied_sites.get(), repr(selected.get())


def apply(patches: Patches) -> None:
    patches.wrap(compile_fx, "_compile_fx_main", _before_autograd)
    patches.wrap(compile_fx, "_compile_fx_inner", _after_autograd)
    custom_backend_passes[_KEY] = _CacheKey()
    patches.on_undo(lambda: custom_backend_passes.pop(_KEY))


def asserts(graph: Graph) -> dict[Node, Site]:
    """The stamped asserts of one graph, without its subgraphs'."""
    nodes = calls(graph, aten._assert_async.msg)
    return {node: Site.decode(node.args[1]) for node in nodes if Site.is_encoded(node.args[1])}


def _before_autograd(original: Function, gm: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(gm, GraphModule):
        return original(gm, *args, **kwargs)
    _stamp(gm)
    # Asserts that a decomposition will add don't exist yet, but their lines must be in the key.
    implied = tuple(
        Site.from_meta(node.meta, (), waits=False).encode()
        for node in all_nodes(gm)
        if name_of(node).partition(".")[0] in _asserting_ops()
    )
    token = _implied_sites.set(implied)
    try:
        return original(gm, *args, **kwargs)
    finally:
        _implied_sites.reset(token)


def _after_autograd(original: Function, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    _stamp(gm)
    return original(gm, *args, **kwargs)


@functools.cache
def _asserting_ops() -> set[str]:
    """The names of the ops whose decompositions assert, such as `one_hot`."""
    names = set()
    for name, function in vars(decompositions).items():
        is_python = inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))
        if is_python and "_assert_async" in inspect.unwrap(function).__code__.co_names:
            names.add(name)
    return names


def _stamp(gm: GraphModule) -> None:
    for module in graphs(gm):
        if sum(map(_stamp_node, assert_nodes(module))):
            module.recompile()


def _stamp_node(node: Node) -> bool:
    if node.target is CHECK:
        _stamp_check(node, *node.args)  # type: ignore[arg-type]
        return True
    given: Any = (*node.args, *node.kwargs.values())
    condition = node.args[0] if node.args else node.kwargs.get("self", node.kwargs.get("input"))
    message = next((arg for arg in given if isinstance(arg, str)), _NO_MESSAGE)
    if node.target is aten._assert_async.msg and Site.is_encoded(message):
        return False
    value: Any = condition.meta.get("example_value") if isinstance(condition, Node) else None
    if getattr(value, "constant", None) is not None:  # Tracing would run the assert for real.
        true = call_before(node, torch.ones, (), dtype=torch.bool, device=value.device)
        condition = call_before(node, torch.logical_and, condition, true)
    # Export keeps no mark of a statement, but it does keep the line.
    line = (node.meta.get("stack_trace") or "").rpartition(", in ")[2].partition("\n")[2]
    exported = {"args": (message,), "waits": bool(_STATEMENT_LINE.match(line))}
    site = Site.from_meta(node.meta, **node.meta.get(STATEMENT, exported))
    if node.target in FUNCTIONAL:
        # The functional form returns a copy of its token, which this node goes on to provide.
        token = node.kwargs.get("dep_token", given[-1])
        check = call_before(node, aten._assert_async.msg, condition, site.encode())
        check.meta = {k: v for k, v in node.meta.items() if k not in ("val", "example_value")}
        _retarget(node, aten.clone.default, (token,))
    else:
        _retarget(node, aten._assert_async.msg, (condition, site.encode()))
    return True


def _stamp_check(node: Node, condition: Node, values: list[Node], message: str, *rest: Any) -> None:
    key = "val" if "val" in condition.meta else "example_value"
    shown_fields = fields([x.meta[key] for x in values], *rest)
    site = Site.from_meta(node.meta, (message,), **shown_fields, **node.meta.get(STATEMENT, {}))
    shown = call_before(node, SHOWN, condition, values)
    everywhere = call_before(node, aten._is_all_true.default if key == "val" else torch.all, shown)
    shown.meta = {**node.meta, key: condition.meta[key]}
    everywhere.meta = dict(node.meta)
    if key == "val":
        everywhere.meta[key] = condition.meta[key].new_empty(())
    _retarget(node, aten._assert_async.msg, (everywhere, site.encode()))


def _retarget(node: Node, target: Any, args: tuple[Any, ...]) -> None:
    """Replace the node. Assigning to `target` would leave `find_nodes` looking at the old one."""
    node.replace_all_uses_with(call_before(node, target, *args), propagate_meta=True)
    node.graph.erase_node(node)
