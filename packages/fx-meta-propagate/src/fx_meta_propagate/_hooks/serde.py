"""Save and load the keys that torch's format has no field for.

They travel as one more string in a node's metadata, which torch alone ignores.
"""

import ast
import contextlib
import json
import operator
from collections.abc import Callable, Collection
from typing import Any

from torch._export.serde.serialize import SerializeError
from torch.fx import Graph, GraphModule, Node

from .. import _keys
from .._graphs import nodes
from .._inherit import STEERING, Meta, same, without
from .._origin import annotation_of, base_name, source_line
from .._plain import plain
from . import Refusal

_FIELD = "fx_meta_propagate"


class _UnsaveableKey(Refusal, SerializeError):
    """A key that the user registered holds a value that would not come back from the file."""


def _encode(value: Any) -> list[str] | None:
    """JSON, or a Python literal where JSON would turn tuples into lists or keys into strings."""
    for form, write, read in (("json", json.dumps, json.loads), ("python", repr, ast.literal_eval)):
        with contextlib.suppress(Exception):
            back = read(text := write(value))
            if same(back, value) or repr(back) == repr(value):  # nan equals nothing
                return [form, text]
    return None


def _decode(saved: dict[str, list[str]]) -> dict[str, Any]:
    read: dict[str, Callable[[str], Any]] = {"json": json.loads, "python": ast.literal_eval}
    return {key: read[form](text) for key, (form, text) in saved.items()}


def _extras(node: Node) -> dict[str, Any]:
    extras = {}
    for key in filter(node.meta.__contains__, (*_keys.unknown_to_torch(), _keys.GUARDS)):
        value = node.meta[key]
        if key == _keys.MERGED:
            value = [_shipped(other, [node]) for other in value]
        elif key == _keys.GUARDS:
            value = _shipped_guards(value, node.graph)
        if key not in _keys.registered:  # The user did not ask for it, so it must not fail a save.
            extras[key] = _encode(plain(value)) or ["json", json.dumps(plain(value, for_json=True))]
        elif encoded := _encode(value):
            extras[key] = encoded
        else:
            raise _UnsaveableKey(
                f"can't save meta[{key!r}] of node {node.name!r}: its value, of type"
                f" {type(value).__name__}, is not made of numbers, strings, lists, tuples and dicts"
                " alone"
            )
    annotation = _encode(plain(_annotation(node)))
    if annotation and annotation[0] != "json":  # Otherwise torch's own field has all there is.
        extras["custom"] = annotation
    return extras


def _shipped(place: Meta, witnesses: Collection[Node]) -> Meta:
    """Users clean only `stack_trace`, so a place shows no more than that of a witness does."""
    filename, lineno, source = source_line(place) or ("", 0, "")
    traces = (node.meta for node in witnesses if f'"{filename}"' in (node.stack_trace or ""))
    if not any(line[2] for line in map(source_line, traces) if line):
        filename, source = base_name(filename), ""
    trace = f'  File "{filename}", line {lineno}, in forward\n    {source}'
    return {**place, "stack_trace": trace.rstrip()}


def _shipped_guards(recorded: Meta, graph: Graph) -> Meta:
    witnesses = {node.stack_trace: node for node in graph.nodes}.values()

    def ship(holder: Meta) -> Meta:
        place = holder.get("place")
        return {**holder, "place": _shipped(place, witnesses)} if place else holder

    return {**ship(recorded), "guards": list(map(ship, recorded["guards"]))}


def _annotation(node: Node) -> Any:
    """`meta["custom"]`, less any setting of torch's that text can't stand in for."""
    annotation = annotation_of(node.meta)
    lost = [key for key in STEERING & annotation.keys() if not _is_json(annotation[key])]
    return without(annotation, lost) if lost else node.meta.get("custom")


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except Exception:
        return False
    return True


def _torch_fields(original: Callable[..., dict[str, str]], self: Any, node: Node) -> dict[str, str]:
    """torch refuses an annotation that is not JSON, but stock export would have dropped most."""
    annotation = node.meta.get("custom")
    if _is_json(annotation):
        return original(self, node)
    node.meta["custom"] = plain(_annotation(node), for_json=True)
    try:
        return original(self, node)
    finally:
        node.meta["custom"] = annotation


def save_node(original: Callable[..., dict[str, str]], self: Any, node: Node) -> dict[str, str]:
    fields = _torch_fields(original, self, node)
    saved: dict[str, Any] = {"own": _extras(node), "results": {}}
    # A getitem isn't saved. It is made again on loading, with the metadata of its input.
    for user in node.users:
        if user.target is operator.getitem and isinstance(user.args[1], int):
            try:
                theirs = _torch_fields(original, self, user)
            except Exception:  # Stock torch never looks at this metadata, so it may be malformed.
                continue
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
