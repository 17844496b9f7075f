"""What an exported program requires of the sizes of its inputs, and who asked for it.

The example inputs and `dynamic_shapes` declare some requirements, which the placeholders' values
show. The others are guards, which the model's code added while it was traced.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from . import _keys
from ._graphs import called_graph
from ._message import Pieces, describe, describe_briefly, substitute
from ._origin import Origin, origin, read_place

#: Stands in the place of a dimension, for the number of dimensions or of elements.
RANK, NUMEL = "dim()", "numel()"


class Guard(TypedDict):
    """A condition on input sizes. Plain data, so that it can be saved."""

    #: The `sympy.srepr` of the condition.
    condition: str
    #: For each of its symbols, a placeholder's target and a dimension, or None for an int input.
    sizes: dict[str, tuple[str, int | None]]
    #: False if it only chose a memory layout or a kernel, so that no result depends on it.
    essential: bool
    #: The line that asked for it, in the form of a merged origin.
    place: dict[str, Any]
    message: NotRequired[str]


class Guards(TypedDict, total=False):
    """What a program's first input holds under `_keys.GUARDS`."""

    #: How the user writes each input, by its placeholder's target: {"batch_ids": "batch['ids']"}.
    names: dict[str, str]
    #: The call of `export`.
    place: dict[str, Any]
    guards: list[Guard]


@dataclass(frozen=True)
class Requirement:
    condition: Any
    essential: bool = True
    #: The guard that asked for it, or None if it was declared.
    guard: Guard | None = None


def guards_of(placeholders: Sequence[Node]) -> Guards:
    return next((n.meta[_keys.GUARDS] for n in placeholders if _keys.GUARDS in n.meta), Guards())


class Inputs:
    """The placeholders of a program's user inputs, with a symbol for each of their sizes."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        self.placeholders = placeholders
        self.recorded = guards_of(placeholders)
        self.sizes: dict[sympy.Symbol, tuple[Node, int | str | None]] = {}
        #: What a compiler has concluded from the ranges, in the program's own symbols.
        self.relied_on: set[Any] = set()

    def name(self, node: Node) -> str:
        return self.recorded.get("names", {}).get(str(node.target), str(node.target))

    def symbol(self, node: Node, dim: int | str | None) -> sympy.Symbol:
        suffix = "" if dim is None else f".{dim}" if isinstance(dim, str) else f".shape[{dim}]"
        symbol = sympy.Symbol(self.name(node) + suffix, integer=True)
        self.sizes[symbol] = node, dim
        return symbol

    def ranks(self) -> Iterator[Requirement]:
        for node in self.placeholders:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                yield Requirement(sympy.Eq(self.symbol(node, RANK), value.dim()))

    def declared(self) -> Iterator[Requirement]:
        """Fixed sizes, sizes that follow from others, and ranges, in the order of torch's tests."""
        sizes = [(self.symbol(n, d), size) for n in self.placeholders for d, size in sizes_of(n)]
        exprs = [(symbol, s.node.expr) for symbol, s in sizes if isinstance(s, torch.SymInt)]
        known: dict[Any, Any] = {}
        for symbol, expr in sorted(exprs, key=lambda pair: not pair[1].is_Symbol):
            if len(unknown := expr.free_symbols - known.keys()) == 1:
                offset, term = expr.as_coeff_Add()
                factor, root = term.as_coeff_Mul()
                if root in unknown:  # A derived Dim has the form `factor * root + offset`.
                    known[root] = functions.FloorDiv(symbol - offset, factor)
        for symbol, size in sizes:
            expr = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
            if expr.free_symbols <= known.keys():
                yield Requirement(sympy.Eq(symbol, expr.xreplace(known)))
            if expr.free_symbols:
                # Where code depends on a range, there is a guard for that as well.
                bounds = bound_sympy(expr, size.node.shape_env.var_to_range)
                if bounds.lower > 2:  # torch lets the sizes 0 and 1 pass.
                    yield Requirement(symbol >= bounds.lower, essential=False)
                if isinstance(bounds.upper, sympy.Integer):
                    yield Requirement(symbol <= bounds.upper, essential=False)
        for condition in sorted(self.relied_on, key=str):
            if condition.free_symbols <= known.keys():
                yield Requirement(condition.xreplace(known))

    def guards(self) -> Iterator[Requirement]:
        for guard in self.recorded.get("guards", ()):
            if symbols := self._symbols_in(guard):
                condition = sympy.sympify(guard["condition"], locals=dict(vars(functions)))
                renaming = {old: symbols[old.name] for old in condition.free_symbols}
                yield Requirement(condition.xreplace(renaming), guard["essential"], guard)

    def _symbols_in(self, guard: Guard) -> dict[str, sympy.Symbol]:
        """Empty if a pass has since removed one of the guard's inputs or dimensions."""
        symbols = {}
        for name, (target, dim) in guard["sizes"].items():
            node = self._by_target.get(target)
            if node is None or dim not in dict(sizes_of(node)):
                return {}
            symbols[name] = self.symbol(node, dim)
        return symbols

    @functools.cached_property
    def _by_target(self) -> dict[Any, Node]:
        return {node.target: node for node in self.placeholders}

    def explain(self, requirement: Requirement, values: Mapping[Any, Any], brief: bool) -> Pieces:
        """The lines that follow a failed guard. `values` has what to show for each symbol."""
        symbols = sorted(requirement.condition.free_symbols, key=str)
        pieces: Pieces = []
        if requirement.guard and "message" in requirement.guard:
            named = {name: values[s] for name, s in self._symbols_in(requirement.guard).items()}
            pieces += ["\n  ", *substitute(requirement.guard["message"], named)]
        for i, symbol in enumerate(symbols):
            pieces += [", " if i else "\n  ", f"{symbol} = ", values[symbol]]
        condition = printed(requirement.condition)
        if not requirement.guard:
            return [*pieces, self.exported_for(condition, self.sizes[symbols[-1]][0], brief)]
        place = read_place(requirement.guard["place"])
        return [*pieces, f", but this line needs {condition}{_describe(place, brief)}"]

    def exported_for(self, condition: str, node: Node, brief: bool) -> str:
        """No line of the model asked for `condition`, so name the export and the input's user."""
        text = f", but the program was exported for {condition}"
        text += _describe(read_place(self.recorded.get("place", {})), brief)
        if first := next(_uses(node), None):
            text += f"\n  {self.name(node)} is first used{_describe(first, brief)}"
        return text

    def explain_refusal(self, arguments: Sequence[Any]) -> str:
        """The lines to add to torch's error when it has refused these flattened inputs."""
        given = dict(zip(self.placeholders, arguments, strict=True))
        for node, value in given.items():
            if isinstance(fixed := node.meta.get("val"), torch.Tensor):
                if not isinstance(value, torch.Tensor):
                    found = f"\n  {self.name(node)} is a {type(value).__name__}"
                    return found + self.exported_for("a tensor", node, brief=False)
            elif isinstance(fixed, int | float | str) and value != fixed and fixed == fixed:
                name = self.name(node)
                wanted = self.exported_for(f"{name} == {fixed!r}", node, brief=False)
                return f"\n  {name} = {value!r}{wanted}"
        ranks, declared, guards = list(self.ranks()), list(self.declared()), list(self.guards())
        values = _Measured(self.sizes, given)
        failed = next(filter(values.break_, (*ranks, *declared, *guards)), None)
        if failed is None:  # The program was exported without this package.
            tensors = {n: v for n, v in given.items() if isinstance(v, torch.Tensor)}
            shapes = (f"{self.name(n)}.shape = {list(v.shape)}" for n, v in tensors.items())
            return f"\n  {', '.join(shapes)}"
        if failed in declared:
            failed = next(filter(values.break_, _possible_causes(failed, guards)), failed)
        return "".join(map(str, self.explain(failed, values, brief=False)))


class _Measured(dict[Any, int]):
    """The sizes of actual inputs, by symbol. One is read only once its rank has been tested."""

    def __init__(self, sizes: Mapping[Any, tuple[Node, Any]], given: Mapping[Node, Any]) -> None:
        self.sizes, self.given = sizes, given

    def __missing__(self, symbol: Any) -> int:
        node, dim = self.sizes[symbol]
        value = self.given[node]
        return value if dim is None else value.dim() if dim == RANK else value.shape[dim]

    def break_(self, requirement: Requirement) -> bool:
        return is_false(requirement.condition, self)


def is_false(condition: Any, values: Mapping[Any, int]) -> bool:
    numbers = {symbol: sympy.Integer(values[symbol]) for symbol in condition.free_symbols}
    try:
        return condition.xreplace(numbers) == sympy.false
    except ZeroDivisionError:
        return False


def _possible_causes(declared: Requirement, guards: list[Requirement]) -> Iterator[Requirement]:
    """A guard such as `n > 5` or `n == m` also narrows a range or ties two sizes together."""
    for guard in guards:
        shares_a_size = guard.condition.free_symbols & declared.condition.free_symbols
        is_same_kind = isinstance(guard.condition, sympy.Eq) == isinstance(
            declared.condition, sympy.Eq
        )
        remainders = guard.condition.has(functions.Mod, functions.PythonMod)
        if shares_a_size and is_same_kind and not remainders:
            yield guard


def _uses(node: Node) -> Iterator[Origin]:
    """The origins of the ops that use `node`, followed into the modules that `unflatten` made."""
    for user in sorted(node.users):
        if body := called_graph(user):
            for argument, inner in zip(user.args, body.find_nodes(op="placeholder"), strict=False):
                yield from _uses(inner) if argument is node else ()
        elif place := origin(user):
            yield place


def sizes_of(node: Node) -> list[tuple[int | None, Any]]:
    """Each dimension of a tensor input with its size, or None with a dynamic int input."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return list(enumerate(value.shape))
    return [(None, value)] if isinstance(value, torch.SymInt) else []


def printed(condition: Any) -> str:
    return re.sub(r"^\(([^()]*)\)(?= [=!<>])", r"\1", PythonPrinter().doprint(condition))


def _describe(place: Origin | None, brief: bool) -> str:
    return "" if place is None else describe_briefly(place) if brief else describe(place)
