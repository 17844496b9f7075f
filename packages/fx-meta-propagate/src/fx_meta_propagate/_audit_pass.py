"""Test whether a pass keeps metadata: stamp each node, run the pass, and read the stamps back."""

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg
from torch.nn import Module

from . import _keys
from ._graphs import Program, graphs, is_operation, nodes, qualified_name, target_name
from ._inherit import same
from ._origin import annotation_of, module_path, source_line
from ._rewrite import watching
from ._table import table

_FILE = "<audit_pass>"  # a stamp is a line of this file
_SHARED = "audit_pass"  # an annotation key that no merge may drop
_OWN = "audit_pass_node"  # and one that no two nodes agree on


@dataclass(frozen=True)
class Finding:
    """One fault in the metadata of a node that the pass returned."""

    node: Node
    kind: Literal["lost", "mislabelled"]
    #: The keys of `node.meta` that are missing or wrong.
    keys: tuple[str, ...]
    detail: str = ""


class PassAudit(list[Finding]):
    """What a pass lost or falsified. It prints as a table, and is empty if all is well."""

    def __init__(self, findings: list[Finding], result: Program) -> None:
        super().__init__(findings)
        self._paths = graphs(result)
        #: The number of operations after the pass.
        self.total = sum(map(is_operation, nodes(result)))

    @property
    def lost(self) -> list[Node]:
        return [finding.node for finding in self if finding.kind == "lost"]

    @property
    def mislabelled(self) -> list[Node]:
        return [finding.node for finding in self if finding.kind == "mislabelled"]

    def __repr__(self) -> str:
        summary = (
            f"of {self.total} nodes, {len(self.lost)} lost metadata"
            f" and {len(self.mislabelled)} are mislabelled"
        )
        rows = [
            (
                qualified_name(f.node, self._paths[f.node.graph]),
                target_name(f.node),
                f.kind,
                ", ".join(f.keys),
                f.detail,
            )
            for f in self
        ]
        header = ("node", "target", "fault", "keys", "detail")
        return f"{table(header, rows)}\n\n{summary}" if self else summary


@dataclass
class _Stamped:
    """A node as it was before the pass."""

    name: str
    target: Any
    meta: dict[str, Any]
    inputs: list[int]


def audit_pass(graph_pass: Callable[[Any], Any], program: Program) -> PassAudit:
    """Run `graph_pass` on a stamped copy of `program`, and report what it lost or falsified.

    The pass may edit its argument, or return a new module, graph, program or `PassResult`.
    `program` needs no metadata of its own, and is left as it is.
    """
    if not callable(graph_pass):
        raise TypeError(f"the pass must be callable, not {type(graph_pass).__name__}")
    graphs(program)  # reject a wrong argument before copying it
    result = copy.deepcopy(program)
    judge = _Judge(result)
    with watching(result) as rewrites:
        returned = graph_pass(result)
    if not isinstance(returned, ExportedProgram | Module | Graph):
        returned = getattr(returned, "graph_module", None)
    if returned is not None:
        result = returned
    for rewrite in rewrites:
        for group, replaced in rewrite.replacements():
            judge.expect(group, replaced)
    return PassAudit(judge.findings(result), result)


def _stamp_of(node: Node) -> int | None:
    line = source_line(node.meta)
    return line[1] if line and line[0] == _FILE else None


def _serves(node: Node, stamp: int | None, source: _Stamped) -> bool:
    """A getitem may bear the stamp of the op that it unpacks, and a scalar that of its use."""
    if node.target is operator.getitem:
        return stamp in map(_stamp_of, node.all_input_nodes)
    is_scalar = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    is_assert = source.target is torch.ops.aten._assert_scalar.default
    return is_scalar and (is_assert or stamp in map(_stamp_of, node.users))


class _Judge:
    """Knows the program as it was, and which stamps each node of the result may bear."""

    def __init__(self, program: Program) -> None:
        operations = filter(is_operation, nodes(program))
        self.identity = {node: stamp for stamp, node in enumerate(operations, 1)}
        self.old = {stamp: self._stamp(node, stamp) for node, stamp in self.identity.items()}
        self.alike: dict[str, list[int]] = {}
        for node, stamp in self.identity.items():
            self.alike.setdefault(self._computation(node), []).append(stamp)
        self.allowed: dict[Node, set[int]] = {}

    def _stamp(self, node: Node, stamp: int) -> _Stamped:
        meta = node.meta
        meta["stack_trace"] = f'  File "{_FILE}", line {stamp}, in {node.name}\n'
        meta["custom"] = {**annotation_of(meta), _SHARED: True, _OWN: stamp}
        meta["nn_module_stack"] = dict(meta.get("nn_module_stack") or {"root": ("", "Module")})
        meta.pop(_keys.MERGED, None)
        inputs = [self.identity[n] for n in node.all_input_nodes if n in self.identity]
        before = {**meta, "nn_module_stack": dict(meta["nn_module_stack"])}
        return _Stamped(node.name, node.target, before, inputs)

    def _computation(self, node: Node) -> str:
        """What `node` computes, in terms that hold in a rebuilt graph."""

        def name(arg: Node) -> Any:
            return [self.identity.get(arg, _stamp_of(arg)) if is_operation(arg) else arg.target]

        return repr((node.op, target_name(node), map_arg((node.args, node.kwargs), name)))

    def expect(self, group: list[Node], replaced: list[Node]) -> None:
        stamps = {self.identity[node] for node in replaced if node in self.identity}
        if stamps:
            self.allowed.update(dict.fromkeys(group, stamps))

    def findings(self, result: Program) -> list[Finding]:
        operations = list(filter(is_operation, nodes(result)))
        self._recognize(operations)
        self._expect_from_users(operations)
        return [finding for node in operations for finding in self._examine(node)]

    def _recognize(self, operations: list[Node]) -> None:
        """Find the old nodes among `operations`, also where the pass rebuilt the graph."""
        taken = {self.identity[node] for node in operations if node in self.identity}
        for node in operations:
            if node in self.identity or node in self.allowed:
                continue
            stamp, alike = _stamp_of(node), self.alike.get(self._computation(node), [])
            same_op = stamp in self.old and self.old[stamp].target == node.target
            free = [other for other in alike if other not in taken]
            if stamp not in alike and free and not (same_op and self._rewired(stamp, taken)):
                stamp = free[0]
            elif not same_op or stamp in taken:
                continue
            assert stamp is not None
            self.identity[node] = stamp
            taken.add(stamp)

    def _rewired(self, stamp: int | None, taken: set[int]) -> bool:
        """Whether that node lost an input, so that it may now look like another."""
        return stamp is not None and not taken.issuperset(self.old[stamp].inputs)

    def _expect_from_users(self, operations: list[Node]) -> None:
        """Where a new node feeds an old one in place of inputs that are gone, it replaces those."""
        kept = {self.identity[node] for node in operations if node in self.identity}
        inferred: dict[Node, set[int]] = {}
        for node in reversed(operations):
            new = [n for n in node.all_input_nodes if is_operation(n) and n not in self.identity]
            if node not in self.identity:
                stamps = inferred.get(node, set())
            else:
                gone = [s for s in self.old[self.identity[node]].inputs if s not in kept]
                stamps = self._behind(gone, kept) if 0 < len(new) <= len(gone) else set()
            for each in new if stamps else ():
                inferred[each] = inferred[each] | stamps if each in inferred else stamps
        self.allowed = inferred | self.allowed

    def _behind(self, gone: list[int], kept: set[int]) -> set[int]:
        found = set(gone)
        for stamp in gone:
            earlier = set(self.old[stamp].inputs) - kept - found
            found |= earlier
            gone += earlier
        return found

    def _examine(self, node: Node) -> list[Finding]:
        meta, stamp = node.meta, _stamp_of(node)
        annotation = meta.get("custom") or {}
        allowed = {self.identity[node]} if node in self.identity else self.allowed.get(node)
        source = self.old.get(stamp or 0)
        lost = [key for key in _keys.PLACE if not meta.get(key)]
        if annotation and _SHARED not in annotation:
            lost.append("custom")
        if source and _OWN in annotation:  # else it is a merge, which may drop what is disputed
            lost += [
                k for k in ("debug_handle", *_keys.registered) if k in source.meta.keys() - meta
            ]

        wrong, detail = [], ""
        if source is None and meta.get("stack_trace"):
            wrong, detail = ["stack_trace"], "no node had this trace"
        elif source and allowed and stamp not in allowed and not _serves(node, stamp, source):
            expected = " or ".join(self.old[other].name for other in sorted(allowed)[-3:])
            wrong, detail = ["stack_trace"], f"labelled as {source.name}, but stands for {expected}"
        elif source:
            wrong = self._contradictions(meta, source.meta)
            detail = f"differs from {source.name}, whose trace it has"
        findings = [Finding(node, "lost", tuple(lost))] if lost else []
        return findings + ([Finding(node, "mislabelled", tuple(wrong), detail)] if wrong else [])

    @staticmethod
    def _contradictions(meta: dict[str, Any], source: dict[str, Any]) -> list[str]:
        wrong = []
        annotation = meta.get("custom") or {}
        if any(not same(annotation.get(key, was), was) for key, was in source["custom"].items()):
            wrong.append("custom")
        module, was = module_path(meta), module_path(source)
        if module and not f"{was}.".startswith(f"{module}."):  # an enclosing module is true too
            wrong.append("nn_module_stack")
        keys = [k for k in ("debug_handle", *_keys.registered) if k in meta and k in source]
        return wrong + [key for key in keys if not same(meta[key], source[key])]
