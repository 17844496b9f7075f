"""Have an AOTInductor model test the sizes of its inputs.

Only what a result depends on is tested. Stock AOTInductor gets many inputs right that `module()`
refuses, such as one beyond the `max` of a `Dim`, and those must go on working.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import permutations
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy import functions
from torch.utils._sympy.printers import CppPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from .._requirements import NUMEL, RANK, Inputs, Requirement, printed, sizes_of
from . import aot_errors
from .generated import cpp_string

_compiling: ContextVar[Inputs | None] = ContextVar("inputs", default=None)

_INTEGER_DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod)
_DIVISIONS = (*_INTEGER_DIVISIONS, functions.IntTrueDiv, functions.FloatTrueDiv)
# What torch prints as C++ that has the same value.
_PRINTABLE = (
    *(sympy.Symbol, sympy.Integer, sympy.Float, sympy.Add, sympy.Mul, sympy.Pow, sympy.Rel),
    *(sympy.And, sympy.Or, sympy.Not, functions.Max, functions.Min, *_DIVISIONS),
    *(functions.ToFloat, functions.TruncToInt, functions.FloorToInt, functions.CeilToInt),
    *(functions.OpaqueUnaryFn_sqrt, functions.OpaqueUnaryFn_log2, functions.FloatPow),
    *(functions.BitwiseFn_bitwise_and, functions.BitwiseFn_bitwise_or, sympy.Abs),
    *(functions.BitwiseFn_bitwise_xor, functions.RoundToInt, functions.TruncToFloat),
)
# A model may have hundreds of tests, and one that builds its own message is slow to compile.
_REFUSE = r"""
[[maybe_unused]] auto refuse_input = [](const char* text, std::initializer_list<int64_t> values) {
    std::string message;
    for (auto value = values.begin(); *text; ++text) {
        message += *text == '\001' ? std::to_string(*value++) : std::string(1, *text);
    }
    throw std::runtime_error(message);
};
"""


def compile_model(
    original: Callable[..., Any], model_: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """The graph that reaches code generation has lost the names and guards of its inputs."""
    is_graph = isinstance(model_, GraphModule)
    token = _compiling.set(Inputs(model_.graph.find_nodes(op="placeholder")) if is_graph else None)
    try:
        return original(model_, *args, **kwargs)
    finally:
        _compiling.reset(token)


def size_blocks(original: Callable[..., None], kernel: Any, code: Any) -> None:
    """A persistent reduction reads one block, whose size Inductor takes from a `Dim`'s range."""
    original(kernel, code)
    is_one_block = kernel.persistent_reduction and not kernel.cooperative_reduction
    if is_one_block and (inputs := _compiling.get()):
        for size in (tree.numel for tree in kernel.range_trees if tree.is_reduction):
            inputs.relied_on.add(sympy.Le(size, kernel._get_persistent_RBLOCK(size)))


def _folded_by_ranges(graph: Graph) -> Iterator[Any]:
    """The upper bounds that decide some arithmetic, as `n // 32` is 0 for a small `max`."""
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            shape_env: Any = value.node.shape_env
            bounds = partial(bound_sympy, ranges=shape_env.var_to_range)
            for part in value.node.expr.atoms(*_INTEGER_DIVISIONS, functions.Min, functions.Max):
                pairs = permutations(part.args, 2)
                below = (a for a, b in pairs if bounds(a).upper <= bounds(b).lower)
                for expr in (part,) if bounds(part).is_singleton() else below:
                    limits = ((s, bounds(s).upper) for s in expr.free_symbols)
                    yield from (s <= limit for s, limit in limits if limit.is_Integer)


def test_inputs(original: Callable[..., None], wrapper: Any) -> None:
    inputs, graph = _compiling.get(), V.graph
    has_handles = graph.cpp_wrapper and not config.aot_inductor.use_minimal_arrayref_interface
    if inputs and inputs.recorded and has_handles and graph.aot_mode and not graph.is_const_graph:
        variables = [str(node.target) for node in graph.graph.find_nodes(op="placeholder")]
        if len(variables) == len(inputs.placeholders):  # A tensor subclass becomes several.
            names = dict(zip(inputs.placeholders, variables, strict=True))
            handles = {node: name for node, name in names.items() if _is_tensor(node)}
            wrapper.prefix.writelines(list(_tests(inputs, handles)))
    aot_errors.start_body(wrapper)
    original(wrapper)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_used(node: Node) -> bool:
    """Export keeps dead code, and asserts the dtype of what is cast."""
    users = (
        u for u in node.users if u.target is not torch.ops.aten._assert_tensor_metadata.default
    )
    return any(user.users or user.is_impure() for user in users)


def _tests(inputs: Inputs, handles: dict[Node, str]) -> Iterator[str]:
    yield from _REFUSE.strip().splitlines()
    for requirement in _essential(inputs):
        condition = requirement.condition
        sizes = {symbol: inputs.sizes[symbol] for symbol in sorted(condition.free_symbols, key=str)}
        parts = list(sympy.postorder_traversal(condition))
        if not all(node in handles for node, _ in sizes.values()):
            continue
        if not all(isinstance(part, _PRINTABLE) for part in parts):
            continue
        variables = {s: sympy.Symbol(f"size_{i}", integer=True) for i, s in enumerate(sizes)}
        yield "{"
        for symbol, (node, dim) in sizes.items():
            getter = {RANK: "dim({}", NUMEL: "numel({}"}.get(str(dim), f"size({{}}, {dim}")
            call = f"aoti_torch_get_{getter.format(handles[node])}, &{variables[symbol]})"
            yield f"    int64_t {variables[symbol]}; AOTI_TORCH_ERROR_CODE_CHECK({call});"
        # A division by an empty dimension would end the process.
        defined = [sympy.Ne(part.args[1], 0) for part in parts if isinstance(part, _DIVISIONS)]
        tests = [_cpp(test, variables) for test in defined if test is not sympy.true]
        tests.append(f"!({_cpp(condition, variables)})")
        pieces = [f"Guard failed: {printed(condition)}"]
        pieces += inputs.explain(requirement, variables, brief=True)
        text = "".join(cpp_string(p) if isinstance(p, str) else '"\\001"' for p in pieces)
        values = ", ".join(str(piece) for piece in pieces if not isinstance(piece, str))
        yield f"    if ({' && '.join(tests)}) refuse_input({text}, {{{values}}});"
        yield "}"


def _cpp(expr: Any, variables: dict[Any, Any]) -> str:
    return CppPrinter().doprint(expr.xreplace(variables))


def _essential(inputs: Inputs) -> Iterator[Requirement]:
    """Ranks come first, because the other tests read dimensions, and then what names a line."""
    # Any shape will do for an unused input, and any rank for one with a single element.
    exempt = {node for node in inputs.placeholders if not _is_used(node)}
    inputs.relied_on.update(_folded_by_ranges(inputs.placeholders[0].graph))
    for node in filter(_is_tensor, inputs.placeholders):
        if node not in exempt and all(
            type(size) is int and size == 1 for _, size in sizes_of(node)
        ):
            exempt.add(node)
            yield Requirement(sympy.Eq(inputs.symbol(node, NUMEL), 1))

    def matter(requirements: Iterator[Requirement]) -> Iterator[Requirement]:
        for each in requirements:
            if each.essential and each.condition.free_symbols:
                subjects = (inputs.sizes[symbol][0] for symbol in each.condition.lhs.free_symbols)
                if not exempt.issuperset(subjects):
                    yield each

    yield from matter(inputs.ranks())
    guards = [guard for guard in inputs.guards() if guard.essential]
    yield from guards
    tested = {guard.condition for guard in guards}
    for declared in matter(inputs.declared()):
        if tested.isdisjoint((declared.condition, declared.condition.reversed)):
            yield declared
