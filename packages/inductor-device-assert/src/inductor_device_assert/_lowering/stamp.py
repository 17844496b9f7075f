"""Turn each assert, in whatever form, into the check op, whose argument is its `Site`.

Once the site is an argument, moving an assert misses the compile caches, and moving other code
does not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._install.patches import Function
from .._ir.encoding import encode, is_encoded
from .._ir.fx import call_before, graphs
from .._ir.message import fields
from .._ir.op import ASYNC, CHECK, FUNCTIONAL, STATEMENT, add_check, assert_nodes
from .._ir.place import Place
from .._ir.site import Site
from .cache_key import asserting_ops, covering_decompositions

aten = torch.ops.aten

_NO_MESSAGE = "Expected Tensor with single nonzero value, but got zero"


def before_autograd(original: Function, gm: object, *args: object, **kwargs: object) -> object:
    if not isinstance(gm, GraphModule):
        return original(gm, *args, **kwargs)
    _stamp(gm, is_traced=False)
    with covering_decompositions(gm):
        return original(gm, *args, **kwargs)


def after_autograd(original: Function, gm: GraphModule, *args: object, **kwargs: object) -> object:
    _stamp(gm, is_traced=True)
    return original(gm, *args, **kwargs)


def _stamp(gm: GraphModule, is_traced: bool) -> None:
    for module in graphs(gm):
        nodes = [node for node in assert_nodes(module) if not any(map(is_encoded, node.args))]
        for node in nodes:
            if node.target is CHECK:
                _stamp_check(node, *node.args)
            else:
                _stamp_assert(node, is_traced)
        if nodes:
            module.recompile()


def _stamp_assert(node: Node, is_traced: bool) -> None:
    given = (*node.args, *node.kwargs.values())
    condition = node.args[0] if node.args else node.kwargs.get("self", node.kwargs.get("input"))
    message = next((arg for arg in given if isinstance(arg, str)), _NO_MESSAGE)
    value = condition.meta.get("example_value") if isinstance(condition, Node) else None
    if value is not None and getattr(value, "constant", None) is not None:
        # Tracing would run an assert on a constant for real.
        true = call_before(node, torch.ones, (), dtype=torch.bool, device=value.device)
        condition = call_before(node, torch.logical_and, condition, true)
    unmarked = {"args": (message,), "waits": not is_traced and _is_exported(node)}
    site = encode(Site(place=Place.of(node.meta), **node.meta.get(STATEMENT, unmarked)))
    if node.target in FUNCTIONAL:
        # The functional form returns a copy of its token, which this node goes on to provide.
        token = node.kwargs.get("dep_token", given[-1])
        check = call_before(node, aten._assert_async.msg, condition, site)
        check.meta = {k: v for k, v in node.meta.items() if k not in ("val", "example_value")}
        _replace(node, call_before(node, aten.clone.default, token))
    else:
        _replace(node, call_before(node, aten._assert_async.msg, condition, site))


def _is_exported(node: Node) -> bool:
    """Each of an exported program's asserts is taken for a statement, unless it is known not to be.

    A decomposed op keeps its own name.
    """
    written_as = (node.meta.get("torch_fn") or ("", ""))[1]
    is_statement = written_as != ASYNC and asserting_ops().isdisjoint(written_as.split("."))
    return node.target is aten._assert_async.msg and is_statement


def _stamp_check(node: Node, *args: Any) -> None:
    condition, values, message, names, texts = args
    examples = [x.meta["val" if "val" in x.meta else "example_value"] for x in values]
    given = fields(examples, names, texts) | node.meta.get(STATEMENT, {})
    site = Site((message,), Place.of(node.meta), **given)
    _replace(node, add_check(node, condition, values, site, like=node))


def _replace(node: Node, new: Node) -> None:
    """Assigning to `target` instead would leave `Graph.find_nodes` looking at the old one."""
    node.replace_all_uses_with(new, propagate_meta=not new.meta)
    node.graph.erase_node(node)
