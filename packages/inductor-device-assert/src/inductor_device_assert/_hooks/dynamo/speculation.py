"""Try something that stock Dynamo would not, and trace the frame again if it does not work out."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import pairwise, takewhile
from typing import Any, NoReturn

import sympy
import torch
from torch._dynamo import config, exc
from torch._dynamo.symbolic_convert import ReturnValueOp
from torch._dynamo.utils import run_node
from torch._dynamo.variables import VariableTracker
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from ..._capture.flow import Flow
from ..hazards import can_run_unasked
from ..ops import ASSUMES, evidence


class _Restart(exc.RestartAnalysis):
    pass


def flow_of(tx: Any) -> Flow:
    if "flow" not in vars(tx):
        tx.flow = Flow(tx.instructions)
    return tx.flow


def is_exporting(tx: Any) -> bool:
    return tx.export or torch.compiler.is_exporting()


def is_enabled(tx: Any) -> bool:
    """Other backends would fail as `_assert_async` does, which is worse than a graph break."""
    backend = tx.output.compiler_fn
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP
    is_inductor = getattr(backend, "_compiler_name", None) in ("inductor", "inductor_checked")
    return (is_inductor or is_exporting(tx)) and config.rewrite_assert_with_torch_assert


def is_undecided(symbol: Any) -> bool:
    """Whether the truth of a symbolic number depends on a tensor's contents."""
    if not free_unbacked_symbols(symbol):
        return False
    node = symbol.node
    holds = node.expr if isinstance(symbol, torch.SymBool) else sympy.Ne(node.expr, 0)
    return node.shape_env._maybe_evaluate_static(holds) is None


def may_reach_check(tx: Any) -> bool:
    """Whether a value made here might decide a check. Trying in vain costs a second trace."""
    while tx is not None:
        rest = _rest_of_line(tx)
        is_argument = any(a.startswith("CALL") and b == "POP_TOP" for a, b in pairwise(rest))
        if is_argument or flow_of(tx).last_check >= tx.instruction_pointer - 1:
            return True
        tx = tx.parent if "RETURN_VALUE" in rest or "YIELD_VALUE" in rest else None
    return False


def _rest_of_line(tx: Any) -> list[str]:
    def line(instruction: Any) -> int:
        return (instruction.positions and instruction.positions.lineno) or 0

    following = tx.instructions[tx.instruction_pointer :]
    return [
        i.opname for i in takewhile(lambda i: line(i) <= line(tx.current_instruction), following)
    ]


class Attempt:
    """One instruction's attempt. It is not made again once it has been given up."""

    def __init__(self, tx: Any) -> None:
        self._log = tx.speculation_log  # The one thing that outlives a restart.
        self._given_up: set[Hashable] = vars(self._log).setdefault("given_up", set())
        self._key = tx.f_code, tx.instruction_pointer
        self.is_integer = False
        """Whether it is an `.item()` that stock would make an integer symbol."""

    @property
    def is_open(self) -> bool:
        return self._key not in self._given_up

    def give_up(self) -> NoReturn:
        self._given_up.add(self._key)
        self._log.clear()
        raise _Restart(restart_reason="a value or a branch is more than a check")

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except (_Restart, exc.UnspecializeRestartAnalysis, ReturnValueOp):
            raise
        except Exception:
            self.give_up()

    @contextmanager
    def unasked(self, tx: Any) -> Iterator[None]:
        """Trace code that eager might skip. The graph always runs it, so it must do no harm."""
        graph, effects = tx.output.graph, tx.output.side_effects
        before = next(iter(reversed(graph.nodes)))
        outer = vars(effects).get("check_allowed_side_effect")
        effects.check_allowed_side_effect = lambda item: _is_private(tx, item) or self.give_up()
        with self.trying():
            yield
            for node in reversed(graph.nodes):
                if node is before:
                    break
                if tx.output.should_exit or not _is_harmless(tx, node):
                    self.give_up()
        del effects.check_allowed_side_effect
        if outer:
            effects.check_allowed_side_effect = outer


def _is_private(tx: Any, item: Any) -> bool:
    """Whether a change to the item is out of sight of the code around the branch."""
    if item.source is not None:
        return False
    if "Iterator" in type(item).__name__:
        return True
    visible: list[Any] = [list(tx.output.side_effects.store_attr_mutations.values())]
    while tx is not None:
        visible += [tx.symbolic_locals, getattr(tx, "symbolic_cellvars", {}), tx.stack]
        tx = tx.parent
    found: list[Any] = []
    VariableTracker.visit(found.append, visible)
    return not any(variable is item for variable in found)


class OnlyHarmless(TorchDispatchMode):
    """Around one call. The ops that it is made of may write to their own temporaries."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        writes_own = "out" not in kwargs and any(made is args[0] for made in self._made if args)
        if not can_run_unasked(op, args, kwargs) or (op._schema.is_mutable and not writes_own):
            raise NotImplementedError(f"{op} can't be traced in an operand that eager may skip")
        result = op(*args, **kwargs)
        if not op.is_view:
            self._made.append(result)
        return result


def _is_harmless(tx: Any, node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target is evidence or ASSUMES in node.meta:
        return True
    if "example_value" not in node.meta or node.meta.get("unbacked_bindings"):
        return False
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["example_value"])
    with tx.output.fake_mode, OnlyHarmless():
        run_node(tx.output, node, args, kwargs, None)
    return True
