"""Keep the origin of a batch norm that a pass folds into the layer before it.

Such passes edit a copy or retrace their result, so the two graphs are compared by origin.
"""

import re
from typing import Any, NamedTuple

from torch.fx import Node

from . import _keys
from ._graphs import Program, nodes
from ._inherit import Meta, other_places
from ._origin import module_path

_NORM = re.compile("batch_norm")
_LAYER = re.compile(r"\b(conv(?!ert)|(linear|addmm|mm)\b)")
_ROUNDING = re.compile("quantize|activation_post_process")


class Foldable(NamedTuple):
    norm: Meta
    layer: Meta


def foldable(program: Program) -> list[Foldable]:
    """Each batch norm whose result is used, with the convolution or linear layer that feeds it."""
    found = []
    for node in nodes(program):
        if _is(_NORM, node) and node.users and node.stack_trace and (layer := _layer_before(node)):
            found.append(Foldable(dict(node.meta), dict(layer.meta)))
    return found


def _layer_before(norm: Node) -> Node | None:
    node = norm
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if _is(_LAYER, node):
            return node
        # Quantization-aware training puts arithmetic of its own between the two.
        if not (_is(_ROUNDING, node) or node.meta.get(_keys.INFERRED)):
            break
    return None


def keep_folded(before: list[Foldable], program: Program) -> None:
    """Add each of those batch norms that has left no trace in `program` to its layer's merges."""
    if not before:
        return
    by_place: dict[Any, list[Node]] = {}
    for node in nodes(program):
        if node.op == "call_function" and node.users:
            by_place.setdefault(_place(node.meta), []).append(node)
    for norm, layer in before:
        if all(_is(_ROUNDING, node) for node in by_place.get(_place(norm), ())):
            for node in by_place.get(_place(layer), ()):
                if _is(_LAYER, node):
                    node.meta[_keys.MERGED] = other_places(node.meta, [node.meta, norm])


def _place(meta: Meta) -> tuple[Any, str]:
    return meta.get("stack_trace"), module_path(meta)


def _is(kind: re.Pattern[str], node: Node) -> bool:
    name = node.target if node.op == "call_module" else getattr(node.target, "__name__", "")
    return bool(kind.search(str(name)))
