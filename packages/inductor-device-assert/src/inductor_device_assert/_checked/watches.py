"""Which ops `inductor_checked` watches for NaN and infinity: those on the way to a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._ir.conditions import is_pointwise, packet
from .._ir.fx import op_name
from .._ir.place import Place
from .._ir.site import Site
from .diagnosis import Watch
from .held_error import KINDS
from .results import Result, is_float, results, unshaped
from .selection import Selection

aten, prims = torch.ops.aten, torch.ops.prims

_INPUTS = "checked_inputs"
_CAST = prims.convert_element_type

_COPIES = {aten.cat, aten.clone, aten.copy, aten.embedding, aten.gather, aten.index, aten.neg}
_COPIES |= {aten.abs, aten.reshape, aten.repeat, aten.constant_pad_nd, prims.rev, aten.copy_}
_COPIES |= {aten.full, aten.scalar_tensor, aten.empty, aten.empty_strided, aten.empty_permuted}
_COPIES |= {aten.slice_scatter, aten.select_scatter, aten._unsafe_view, aten._unsafe_index}
# These give a NaN exactly where they are given one.
_KEEP_NAN = {aten.exp, aten.tanh, aten.sigmoid, aten.relu, aten.erf, aten.reciprocal, aten.amax}
_KEEP_NAN |= {aten.maximum, aten.minimum, aten.clamp_min, aten.clamp_max, _CAST}


def note_inputs(gm: GraphModule, static: Iterable[int], is_backward: bool) -> None:
    """Static inputs are parameters and buffers, or in backward what forward saved."""
    gm.meta[_INPUTS] = set(static), is_backward


class Watches:
    """For each watched node, the number of its watch of each kind. `watches` describes them."""

    def __init__(self, gm: GraphModule, selection: Selection) -> None:
        self.kinds = tuple(kind for kind in KINDS if kind in selection.checks)
        self.watches: list[Watch] = []
        self.numbers: dict[Node, dict[str, int]] = {}
        nodes = list(gm.graph.nodes)
        found = results(nodes, lambda node: selection.covers(node.meta), selection.is_partial)
        self.results = list(filter(self.kinds_of, found))
        self.carriers: dict[Node, tuple[Node, Node]] = {}
        """A pointwise op that reads all of a watched node and so can watch it, and its operand."""
        self._selection = selection
        self._static, is_backward = gm.meta[_INPUTS]
        self._phase = " in backward" if is_backward else ""
        self._sources: dict[Node, frozenset[int]] = {}

        wanted = self._worth_watching(nodes)
        for position, node in enumerate(nodes):
            sources = frozenset().union(*(self._sources[x] for x in node.all_input_nodes))
            if node in wanted and (new := self._new_watches(node, position, sources)):
                self.numbers[node] = {kind: len(self.watches) + n for n, kind in enumerate(new)}
                self.watches += new.values()
                sources = frozenset(self.numbers[node].values())
            self._sources[node] = sources if _may_be_nan(node.meta.get("val")) else frozenset()

    @classmethod
    def of(cls, gm: GraphModule, selection: Selection) -> Watches | None:
        if _INPUTS not in gm.meta or KINDS.keys().isdisjoint(selection.checks):
            return None
        is_backward = gm.meta[_INPUTS][1]
        return None if is_backward and selection.is_scaled else cls(gm, selection)

    def in_kernels(self) -> Iterator[tuple[Node, dict[str, int]]]:
        for node, numbers in self.numbers.items():
            if not self.watches[min(numbers.values())].parameter:
                yield node, numbers

    def kinds_of(self, result: Result) -> tuple[str, ...]:
        """Masking with an infinity is the usual way to rule out a choice."""
        return tuple(k for k in self.kinds if k == "nan" or result.role != "chosen from")

    def describe(self, result: Result) -> Watch:
        kinds = self.kinds_of(result)
        what = " or ".join(KINDS[kind][0] for kind in kinds)
        crosses = result.role == "returned" and self._selection.is_partial and not self._phase
        return Watch(
            Site((f"a result holds {what}{self._phase}",), Place.of(result.value.meta)),
            sources=tuple(sorted(self._sources[result.value])),
            crosses=kinds if crosses else (),
            inherited=bool(self._phase),
        )

    def _covers(self, node: Node) -> bool:
        return node.op == "call_function" and self._selection.covers(node.meta)

    def _worth_watching(self, nodes: list[Node]) -> set[Node]:
        """Ops that lead to a result. Of those that one op was decomposed into, only the last."""
        readers: dict[Node, set[Any]] = {result.value: {None} for result in self.results}
        wanted = set()
        for node in reversed(nodes):
            if (later := readers.get(node)) is None or not _may_be_nan(node.meta.get("val")):
                continue
            if self._phase and node.meta.get("partitioner_tag") == "is_forward":
                continue  # Computed again from what was saved, and watched the first time.
            is_outside = not self._covers(node)
            if is_outside or (is_float(node) and not self._is_transparent(node)):
                written_as = tuple(map(node.meta.get, ("stack_trace", "original_aten", "seq_nr")))
                if is_float(node) and (is_outside or later != {written_as}):
                    wanted.add(node)
                later = {written_as}
            for operand in () if is_outside else node.all_input_nodes:
                if is_pointwise(node) or packet(node) is _CAST:
                    self.carriers[unshaped(operand)] = node, operand
                readers.setdefault(operand, set()).update(later)
        return wanted

    def _is_transparent(self, node: Node) -> bool:
        """Whether the op neither makes a NaN nor, but for selecting elements, discards one."""
        op: Any = node.target
        if packet(node) in _COPIES or getattr(op, "is_view", False):
            return True
        if op.__name__ == "getitem":
            whole: Any = node.args[0]
            return getattr(whole.target, "is_view", False)
        if "inf" in self.kinds:
            return False
        has_number = len(node.args) == 2 and type(node.args[1]) in (int, float)
        number: Any = node.args[1] if has_number else 0
        is_ordinary = 1e-30 < abs(number) < 1e30
        if packet(node) is aten.pow:
            return is_ordinary and number == int(number)
        return packet(node) in _KEEP_NAN or (
            is_ordinary and packet(node) in (aten.add, aten.sub, aten.mul, aten.div)
        )

    def _new_watches(self, node: Node, position: int, sources: frozenset[int]) -> dict[str, Watch]:
        if node.op == "call_function":
            producer: Any = node.args[0] if node.target.__name__ == "getitem" else node  # type: ignore[union-attr]
            name = op_name(producer.meta, producer.target)
            text = f"{name} produced {{}}{self._phase}"
            if not self._covers(node):
                text = f"the result of {name} holds {{}}{self._phase}"
            watch = Watch(Site((), Place.of(node.meta | producer.meta)), tuple(sorted(sources)))
        elif node.op == "get_attr":
            text, watch = "a constant holds {}", Watch(Site(()))
        elif not self._phase:
            text = f"input {self._name(node)} holds {{}}"
            watch = Watch(Site(()), inherited=position not in self._static)
        elif "tangents" in node.name:
            text, watch = "the gradient that backward was given holds {}", Watch(Site(()))
        else:
            return {}
        is_parameter = node.op == "placeholder" and position in self._static and not self._phase
        return {
            kind: watch._replace(
                site=replace(watch.site, args=(text.replace("{}", KINDS[kind][0]),)),
                parameter=(position, kind) if is_parameter else None,
            )
            for kind in self.kinds
        }

    def _name(self, node: Node) -> str:
        description = node.meta.get("desc")
        while hasattr(description, "base"):  # A part of a DTensor, say.
            description = description.base  # type: ignore[union-attr]
        position: Any = getattr(description, "idx", None)
        names = self._selection.inputs
        is_known = position is not None and position < len(names)
        return f"`{names[position]}`" if is_known else node.name


def _may_be_nan(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_may_be_nan, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
