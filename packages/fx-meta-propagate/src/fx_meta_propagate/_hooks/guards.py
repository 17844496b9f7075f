"""Remember the line that asked for each guard on the sizes of a program's inputs."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .. import _keys
from .._graphs import target_name
from .._inherit import without
from .._origin import annotation_of, as_place, is_user_file
from .._plain import plain
from .._requirements import Guard, Guards, guards_of, sizes_of
from . import askers, dynamo, frames, tracing

_TORCH = os.path.dirname(torch.__file__) + os.sep
# The files through which Python code reaches the ShapeEnv, and those where Dynamo stands in for it.
_SYMBOLIC = re.compile(r"__init__\.py|fx.experimental.(sym_node|symbolic_shapes|recording)\.py")
_DYNAMO = re.compile(r"_dynamo.(symbolic_convert|variables.(?!builder)\w+)\.py")
# The ops that compare sizes in order to clamp, or to refuse an index or a window.
_BOUNDING = re.compile(r"[gs]etitem|slice|select|narrow|split|chunk|pad|unfold|im2col|topk")
# The steps by which a reshape avoids a copy. They check strides, and no result depends on those.
_VIEW_STEPS = re.compile(r"collapse_view|split_dim")
_ANY_SIZE = ValueRanges(2, int_oo)  # torch traces as if no dynamic size were 0 or 1.


def evaluate(
    original: Callable[..., Any], self: ShapeEnv, sym_node: Any, *args: Any, **kwargs: Any
) -> Any:
    """Record that tracing went on from the value of an expression of sizes.

    An essential answer counts even if it adds no guard, because compiled code does not test the
    range or the other guard from which it followed.
    """
    state = tracing.current.get()
    if state is None:
        return original(self, sym_node, *args, **kwargs)
    expr, before = sym_node.expr, len(self.guards)
    value = original(self, sym_node, *args, **kwargs)
    if not expr.free_symbols or any(map(self.is_unbacked_symint, expr.free_symbols)):
        return value
    known = state.guards.get((expr, value))
    if (known and known.essential and not known.replayed) or self._suppress_guards_tls():
        return value
    asker = _asker()
    op = "" if asker == "model" else _op()
    essential = _decides_a_shape(expr, value, op) if asker == "op" else not _VIEW_STEPS.search(op)
    if not (essential or len(self.guards) > before or (known and known.replayed)):
        return value
    if not _replays_guards():
        place = askers.place()
        check = askers.own_message(place, self) if asker == "check" else {}
        clamps = asker == "op" and "slice" in op
        state.guards[expr, value] = tracing.Asked(
            place, essential, check.get("message"), clamps, by_model=asker == "model"
        )
    elif not known:
        essential = _decides_a_shape(expr, value, op="")
        state.guards[expr, value] = tracing.Asked(askers.place(), essential, replayed=True)
    return value


def _decides_a_shape(expr: Any, value: Any, op: str) -> bool:
    """Whether an op's result depends on it. Ops also compare sizes to pick a layout or a kernel."""
    if isinstance(expr, sympy.Expr):  # The op took a size as a plain number.
        return True
    if "pool" in op and any(frame.f_code.co_name == "div_rtn" for frame in _callers()):
        return False  # torch 2.11 asks about a remainder that matters only for a negative size.
    if isinstance(expr, sympy.Eq if value else sympy.Ne):
        # An equation with one size on both sides compares strides. A broadcast's is a check.
        return expr.lhs.free_symbols.isdisjoint(expr.rhs.free_symbols)
    if not isinstance(expr, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return bool(re.search(r"\bsqueeze", op))
    # A test for contiguity asks of each size whether it is below 2.
    return not (isinstance(expr, sympy.Lt) and expr.rhs == 2) and bool(_BOUNDING.search(op))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not tracing.export.__code__:
        yield frame
        frame = frame.f_back


def _asker() -> Literal["model", "check", "op"]:
    """Who is asking: a branch or a loop of the model's, a check that must hold, or else an op."""
    for frame in _callers():
        if frame.f_code.co_name == "expect_true":
            return "check"
        if (is_model := _stands_for_model(frame.f_code.co_filename)) is not None:
            return "model" if is_model else "op"
    return "op"


@functools.lru_cache(maxsize=1024)
def _stands_for_model(filename: str) -> bool | None:
    """None for a file that only passes the question on."""
    if not filename.startswith(_TORCH):
        return is_user_file(filename) or None
    inside = filename.removeprefix(_TORCH)
    return None if _SYMBOLIC.fullmatch(inside) else bool(_DYNAMO.fullmatch(inside))


def _op() -> str:
    """The name of the innermost op that is being traced."""
    for frame in _callers():
        if frame.f_code.co_name in frames.DISPATCH:
            return getattr(frame.f_locals.get("func"), "__name__", "")
        if frame.f_code.co_name == "run_node":  # Dynamo's or an Interpreter's
            node = frame.f_locals.get("node") or frame.f_locals.get("n")
            return target_name(node) if isinstance(node, Node) else ""
    return ""


def _replays_guards() -> bool:
    """Whether these are the guards of a `module()` or a cond body, essential or not, run again."""
    codes = (*(frame.f_code for frame in _callers()), *(tx.f_code for tx in dynamo.translators()))
    return any(frames.runs_guards(code.co_filename, code.co_name) for code in codes)


def export(original: Callable[..., Any], /, **options: Any) -> Any:
    model = options["mod"]
    is_guarded = isinstance(model, GraphModule) and model.graph.find_nodes(
        op="call_module", target="_guards_fn"
    )
    earlier = model.graph.find_nodes(op="placeholder") if is_guarded else ()
    artifact, state = tracing.export(original, **options)
    inputs = _user_inputs(artifact.aten.gm, artifact.aten.sig)
    names = _names(model, options["args"], options["kwargs"] or {})
    recorded: Guards = {
        "names": {str(node.target): name for node, name in zip(inputs, names, strict=False)},
        "guards": guards_of(earlier).get("guards", []),
    }
    if callers := frames.walk(None).outside:
        recorded["place"] = as_place({"stack_trace": frames.format_frames(callers[-1:])})
    _attach(inputs, recorded, state)
    return artifact


def decompose(original: Callable[..., Any], program: Any, /, **options: Any) -> Any:
    result, state = tracing.export(original, program, **options)
    earlier = guards_of(program.graph.find_nodes(op="placeholder"))
    _attach(_user_inputs(result.graph_module, result.graph_signature), earlier, state)
    return result


def _user_inputs(gm: GraphModule, signature: Any) -> list[Node]:
    pairs = zip(gm.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _names(model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """How `forward` would write each of the flattened inputs."""
    roots: list[str] = []
    for each in inspect.signature(model.forward).parameters.values():
        if each.kind is each.VAR_POSITIONAL:
            roots += [f"{each.name}[{i}]" for i in range(len(args))]
        roots.append(each.name)
    arguments = (*zip(roots, args, strict=False), *kwargs.items())
    paths = ((root, pytree.tree_leaves_with_path(value)) for root, value in arguments)
    return [root + pytree.keystr(path) for root, leaves in paths for path, _ in leaves]


def _attach(inputs: list[Node], earlier: Guards, state: tracing.Export) -> None:
    """Put the `earlier` guards and those of this trace on the program's first input."""
    sizes: dict[Any, tuple[str, int | None]] = {}
    for node in inputs:
        for dim, size in sizes_of(node):
            if isinstance(size, torch.SymInt):  # `expr` has lost a symbol that a guard replaced.
                sizes.setdefault(size.node._expr, (str(node.target), dim))
    guards = {_identity(guard): guard for guard in earlier.get("guards", ())}
    for condition, essential, found in _conditions(state):
        symbols, place = condition.free_symbols, as_place(found.place)
        if not (place and symbols and symbols <= sizes.keys()):
            continue
        if bound_sympy(condition, dict.fromkeys(symbols, _ANY_SIZE)).lower is sympy.true:
            continue
        if found.by_model and _rules_out_0_or_1(condition, inputs[0].graph):
            essential = False
        custom = annotation_of(place)
        guard: Guard = {
            "condition": sympy.srepr(condition),
            "sizes": {symbol.name: sizes[symbol] for symbol in sorted(symbols, key=str)},
            "essential": essential,
            "place": {**place, "custom": plain(without(custom, tracing.foreign_keys(custom)))},
        }
        if found.message:
            guard["message"] = found.message
        if not guards.setdefault(_identity(guard), guard)["essential"] and essential:
            guards[_identity(guard)] = guard
    if inputs:
        inputs[0].meta[_keys.GUARDS] = {**earlier, "guards": list(guards.values())}


def _rules_out_0_or_1(condition: Any, graph: Graph) -> bool:
    """As `length > 1` does in attention. torch assumes that of every size, with or without it."""
    if not (condition.is_Relational and condition.rhs.is_Integer):
        return False
    size = sympy.Dummy(integer=True)
    is_implied = bound_sympy(condition.func(size, condition.rhs), {size: _ANY_SIZE}).lower
    sizes = (s for node in graph.nodes for dim, s in sizes_of(node) if dim is not None)
    exprs = (s.node.expr for s in sizes if isinstance(s, torch.SymInt))
    return is_implied is sympy.true and condition.lhs in exprs


def _conditions(state: tracing.Export) -> Iterator[tuple[Any, bool, tracing.Asked]]:
    """What must hold for each recorded answer to be the same again, and whether it is essential."""
    for (expr, value), found in state.guards.items():
        is_number = isinstance(expr, sympy.Expr)
        condition = sympy.Eq(expr, value) if is_number else expr if value else ~expr
        if found.clamps and isinstance(condition, sympy.Lt | sympy.Gt):
            yield condition.weak, found.essential, found
            yield condition, False, found
        else:
            yield condition, found.essential, found


def _identity(guard: Guard) -> tuple[Any, ...]:
    return guard["condition"], *map(tuple, guard["sizes"].values())
