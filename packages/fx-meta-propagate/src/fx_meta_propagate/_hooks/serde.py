"""Save and load the keys that torch's format has no field for.

They travel as one more string in a node's metadata, which torch alone ignores.
"""

import ast
import contextlib
import json
import operator
from collections.abc import Callable
from typing import Any

from torch._export.serde.serialize import SerializeError
from torch.fx import GraphModule, Node

from .. import _keys
from .._graphs import nodes
from .._inherit import same

_FIELD = "fx_meta_propagate"


def _encode(value: Any, what: str, node: Node) -> list[Any]:
    """JSON, or a Python literal where JSON would turn tuples into lists or keys into strings."""
    for form, write, read in (("json", json.dumps, json.loads), ("python", repr, ast.literal_eval)):
        try:
            back = read(text := write(value))
            if same(back, value) or repr(back) == repr(value):  # nan equals nothing
                return [form, text]
        except (TypeError, ValueError, SyntaxError):
            continue
    raise _unsaveable(what, node, value)


def _unsaveable(what: str, node: Node, value: Any) -> SerializeError:
    return SerializeError(
        f"can't save {what} of node {node.name!r}: its value, of type {type(value).__name__}, is"
        " not made of numbers, strings, lists, tuples and dicts alone"
    )


def _decode(saved: dict[str, list[str]]) -> dict[str, Any]:
    read: dict[str, Callable[[str], Any]] = {"json": json.loads, "python": ast.literal_eval}
    return {key: read[form](text) for key, (form, text) in saved.items()}


def _extras(node: Node) -> dict[str, Any]:
    keys = [key for key in _keys.unknown_to_torch() if key in node.meta]
    extras = {key: _encode(node.meta[key], f"meta[{key!r}]", node) for key in keys}
    with contextlib.suppress(SerializeError):  # then torch's own JSON has to do
        if (annotation := _encode(node.meta.get("custom"), "custom", node))[0] != "json":
            extras["custom"] = annotation
    return extras


def _check_annotation(node: Node) -> None:
    for key, value in (node.meta.get("custom") or {}).items():
        try:
            json.dumps({key: value})
        except (TypeError, ValueError):
            raise _unsaveable(f"the annotation {key!r}", node, value) from None


def save_node(original: Callable[..., dict[str, str]], self: Any, node: Node) -> dict[str, str]:
    _check_annotation(node)
    fields = original(self, node)
    saved: dict[str, Any] = {"own": _extras(node), "results": {}}
    # A getitem isn't saved. It is made again on loading, with the metadata of its input.
    for user in node.users:
        if user.target is operator.getitem and isinstance(user.args[1], int):
            _check_annotation(user)
            theirs = original(self, user)
            if (extras := _extras(user)) != saved["own"] or theirs != fields:
                saved["results"][user.args[1]] = {"own": extras, "fields": theirs}
    if saved["own"] or saved["results"]:
        fields[_FIELD] = json.dumps(saved)
    return fields


def save_inputs(original: Callable[..., Any], self: Any, graph_module: GraphModule) -> Any:
    serialized = original(self, graph_module)
    inputs = {node.name: _extras(node) for node in graph_module.graph.find_nodes(op="placeholder")}
    if any(inputs.values()):
        serialized.metadata[_FIELD] = json.dumps(inputs)
    return serialized


def load_node(original: Callable[..., Any], self: Any, metadata: dict[str, str]) -> dict[str, Any]:
    meta = original(self, metadata)
    if _FIELD in metadata:
        saved = json.loads(metadata[_FIELD])
        results = {
            int(index): original(self, result["fields"]) | _decode(result["own"])
            for index, result in saved["results"].items()
        }
        meta |= _decode(saved["own"])
        meta[_FIELD] = (list(meta), results)  # for `load`, once the getitems exist
    return meta


def load(
    original: Callable[..., Any], self: Any, serialized_graph_module: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(self, serialized_graph_module, *args, **kwargs)
    inputs = json.loads((serialized_graph_module.metadata or {}).get(_FIELD, "{}"))
    for node in result.graph_module.graph.find_nodes(op="placeholder"):
        node.meta |= _decode(inputs.get(node.name, {}))
    for node in nodes(result.graph_module):
        inherited, results = node.meta.pop(_FIELD, ((), {}))
        direct = node.target is operator.getitem and node.args[0].target is not operator.getitem  # type: ignore[union-attr]
        if direct and node.args[1] in results:
            for key in inherited:
                node.meta.pop(key, None)
            node.meta |= results[node.args[1]]
    return result
