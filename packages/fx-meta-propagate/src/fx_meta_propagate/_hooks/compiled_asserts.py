"""Have Inductor's runtime asserts and AOTInductor's index checks say what failed, and where."""

import functools
import re
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import canonicalize_bool_expr

from .. import _keys
from .._graphs import target_name
from .._message import PLACE, condition_of, describe_briefly, legend, with_values
from .._origin import origin
from .asserts import ASSERT, asserted, text_of
from .generated import cpp_string, cpp_throw, python_raise, triton_string

_INDEXING = re.compile(r"aten\._?(unsafe_)?(masked_)?(embedding|index|gather|scatter|take)")


def scalar_assert(original: Callable[..., None], self: Any, wrapper: Any) -> None:
    """Inductor makes its asserts anew from the ShapeEnv, which does not know their messages."""
    first = len(wrapper.lines)
    original(self, wrapper)
    node = _assert_node(self)
    if node is None or len(wrapper.lines) == first or V.graph.fx_wrapper:
        return
    check = node.meta.get(_keys.CHECK, {})
    text = text_of(node).removesuffix(legend(check))
    if not V.graph.aot_mode and text == text_of(node):
        check = {}  # Cached code may hold only what its key does, and that is the node's text.
    operands = {symbol.name: (symbol.name, symbol) for symbol in self.scalar.free_symbols}
    pieces = with_values(text, check, operands, _is_plain_arithmetic)
    del wrapper.lines[first:]
    if V.graph.cpp_wrapper:
        cpp = functools.partial(wrapper.codegen_cpp_sizevar, simplify=False)
        for symbol in list(self.get_free_symbol_uses(unbacked_only=False))[:1]:
            pieces += [f"\n  Expected {self.msg} but received ", symbol]  # torch's own text
        wrapper.writeline(f"if (!({cpp(self.scalar)})) {{ {cpp_throw(pieces, cpp)} }}")
    else:
        python = functools.partial(wrapper.codegen_python_sizevar, simplify=False)
        if self.msg not in text:
            pieces.append(f"\n  {self.msg}")
        wrapper.writeline(f"if not ({python(self.scalar)}):")
        wrapper.writeline(f"    {python_raise(pieces, python)}")
        wrapper.writeline(f"{self.get_name()} = None")


def _assert_node(check: Any) -> Node | None:
    """The node that asserts what `check` does, if its text names a line."""
    index = vars(V.graph).setdefault("_asserts_by_condition", {})
    if not index:
        for each in V.graph.graph.find_nodes(op="call_function", target=ASSERT):
            # Once the ShapeEnv has learnt that u0 == 5, the operand is True: only the text tells.
            for key in (asserted(each), condition_of(text_of(each))):
                index.setdefault(key, each)
    condition = canonicalize_bool_expr(check.scalar)
    own = (node for node in check.origins if node.target is ASSERT)
    matches = map(index.get, (condition, str(check.scalar), str(condition)))
    node = next(filter(None, (*own, *matches)), None)
    return node if node is not None and PLACE in text_of(node) else None


def _is_plain_arithmetic(expr: Any) -> bool:
    """Whether Python and C++ agree on its value."""
    return all(
        isinstance(part, sympy.Add | sympy.Mul | sympy.Integer | sympy.Symbol)
        for part in sympy.preorder_traversal(expr)
    )


def check_bounds(
    original: Callable[..., None], kernel: Any, expr: Any, size: Any, lower: bool, upper: bool
) -> None:
    """A kernel's message is a constant, so a longer one costs a passing call nothing."""
    places = _indexing_places(kernel.current_node, size) if V.graph.aot_mode else ""
    if not places:
        return original(kernel, expr, size, lower, upper)
    write = kernel.indirect_assert
    literal = triton_string if kernel.assert_function.startswith("tl.") else cpp_string
    kernel.indirect_assert = lambda *args: f"{write(*args)[:-1]} {literal(places)})"
    try:
        return original(kernel, expr, size, lower, upper)
    finally:
        del kernel.indirect_assert


def _indexing_places(step: Any, size: Any) -> str:
    """One loop may hold several lookups, and nothing but the size tells them apart."""
    origins = step.node.get_origins() if step is not None else ()
    lookups = sorted(node for node in origins if _INDEXING.match(target_name(node)))
    fitting = [node for node in lookups if V.graph.sizevars.simplify(size) in _sizes(node)]
    places = filter(None, map(origin, fitting or lookups))
    return "\n  or".join(dict.fromkeys(map(describe_briefly, places)))


def _sizes(lookup: Node) -> list[Any]:
    table = lookup.all_input_nodes[0].meta.get("val")
    shape = table.shape if isinstance(table, torch.Tensor) else ()
    sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in shape]
    return sizes[:1] if lookup.target is torch.ops.aten.embedding.default else sizes
