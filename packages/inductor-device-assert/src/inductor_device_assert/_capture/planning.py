"""Add a check to Dynamo's graph, if its failure can be made to look as it does in eager.

There are three ways to raise the error, and the cheapest that is right is chosen here:

1. It is a constant, and the call has changed nothing. The compiled graph raises it.
2. Its message only formats the frame's arguments. The raising arm is run on those.
3. The frame runs a second time, in plain Python.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import VariableTracker
from torch._ops import OpOverload
from torch.fx import Node

from .._error import DeviceAssertionError
from .._ir.op import STATEMENT
from .arm import Arm
from .failure_path import Check, FailurePath
from .flow import is_branch, is_call, line_of
from .handlers import has_cleanup, may_catch
from .outline import Needs, Outline
from .recompute import evidence
from .scalars import call, truth
from .trace import caller_of, current, outwards, position
from .tripwire import Call, Spot
from .variables import Variables

_MAX_CAPTURES = 1024
"""A loop that only a failed check ends would be unrolled for ever."""
_NOT_IN_EAGER = (
    os.path.dirname(torch._dynamo.__file__),
    os.path.dirname(os.path.dirname(__file__)),
)


def assumed(tx: Translator, condition: Any) -> Any:
    """The condition, made true wherever eager would not have tested it.

    None stands for a check that fails whenever it is reached.
    """
    for assumption in current().assumptions:
        skipped = truth(tx, assumption.condition, not assumption.value)
        condition = skipped if condition is None else call(tx, torch.logical_or, condition, skipped)
    return condition


def add_branch(
    tx: Translator,
    holds: Callable[[], VariableTracker] | None,
    positions: Sequence[int],
    is_plain: bool = False,
) -> bool:
    """Check `holds()` in place of a raising arm. Returns False if Python has to do it.

    `is_plain` says that it is an `assert` which stock torch would put in the graph too.
    """
    trace = current()
    flow = trace.flow(tx)
    is_plain &= not (trace.departs and may_break(tx))  # Stock's graph would have ended by now.
    if _is_in_backward(tx) and may_break(tx) and not is_plain:
        return bool(_refuse("its failure would keep backward from computing other gradients"))
    arm = Arm(tx.f_code, flow, positions)
    is_apart = not trace.is_exporting and _runs_apart(tx)
    variables = Variables(tx, arm, guard=is_apart, trust_numbers=trace.is_exporting)
    outline = variables.outline
    if is_apart and outline.needs:
        return bool(_refuse("its error depends on a call that has ended, or is not this one"))
    if (check := _plan(tx, positions[0], outline, is_plain, arm, variables)) is None:
        return False

    condition = assumed(tx, holds and holds()).as_proxy()
    fields = _register(check)
    if check.recomputes:
        operands = (fields["number"], condition, *variables.computed)
        tx.output.create_proxy("call_function", evidence, operands, {})
    variables.computed.clear()  # They would keep Dynamo's graph alive.
    node = tx.output.create_proxy(
        "call_function", torch._assert_async, (condition, outline.message), {}
    ).node
    mark(tx, node, args=outline.args, kind=_builtin_base(outline.type), **fields)
    return True


def add_call(tx: Translator, op: OpOverload, condition: VariableTracker, *rest: object) -> Any:
    """The same for a call of `check`. Returns the call's result, or None."""
    outline = Outline(DeviceAssertionError, (), Needs.NOTHING)
    trace = current()
    if trace.is_enabled:
        is_plain = not may_break(tx) and not may_catch(tx, position(tx), outline.type)
        check = _plan(tx, position(tx), outline, is_plain)
    else:
        check = None if may_catch(tx, position(tx), outline.type) else Check(False, None)
    if check is None:
        return None
    result = call(tx, op, assumed(tx, condition), *rest)
    mark(tx, next(iter(reversed(tx.output.graph.nodes))), **_register(check))
    return result


def mark(tx: Translator, node: Node, **fields: object) -> None:
    """Note that the node is a statement of the program, with these fields for its `Site`."""
    current().conditional.add(node)
    if not current().is_exporting:
        node.meta[STATEMENT] = fields
    if tx.f_code.co_filename == "<string>":  # Dynamo leaves `exec` and `python -c` out.
        frame = f'  File "<string>", line {tx.lineno}, in {tx.f_code.co_name}\n'
        node.meta["stack_trace"] = (node.meta.get("stack_trace") or "") + frame


def as_in_stock(tx: Translator, trace_it: Callable[[], None]) -> None:
    """Let stock trace an `assert`. Its node would not say that it is a statement, which raises."""
    before = next(iter(reversed(tx.output.graph.nodes)), None)
    trace_it()
    node = None if tx.output.should_exit else next(iter(reversed(tx.output.graph.nodes)), None)
    if node is not None and node is not before and node.target is torch._assert_async:
        mark(tx, node, args=() if node.args[1:] == ("assertion error",) else node.args[1:])


def may_break(tx: Translator) -> bool:
    """Whether a graph break here is no error."""
    is_whole = _is_inside(tx, "cond", "while", "map", "scan", "invoke_subgraph", "flex")
    return not (tx.output.root_tx.one_graph or tx.error_on_graph_break or is_whole)


def _plan(
    tx: Translator,
    at: int,
    outline: Outline,
    is_plain: bool,
    arm: Arm | None = None,
    variables: Variables | None = None,
) -> Check | None:
    """How to raise the error, or None if there is no right way but a graph break."""
    trace, can_break = current(), may_break(tx)
    effects = trace.effects
    is_caught = may_catch(tx, at, outline.type)
    if is_caught and (can_break or not is_plain):
        return _refuse("a handler in the compiled code could catch its error")
    if not is_plain:
        trace.captures[id(tx.f_code), at] += 1
        if trace.captures[id(tx.f_code), at] > _MAX_CAPTURES * (1 if can_break else 16):
            trace.stand_aside("it may be all that ends a loop")
        trace.departs = True
    if trace.is_exporting or _is_in_backward(tx):
        return Check(False, None)

    # Eager can't branch on a tensor under `vmap`, nor in the ops whose bodies it compiles too.
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    trace.lacks_eager |= any(transform.key().name == "Vmap" for transform in transforms)
    trace.lacks_eager |= _is_inside(tx, "cond", "while", "map", "scan", "flex")
    is_reused = _is_inside(tx, "invoke_subgraph")
    lost = effects.pending() or ("a `try` or a `with`" if has_cleanup(tx, at) else "")
    if variables and not variables.is_complete:
        lost = lost or "a message that reads an object made in the call"
    writes = effects.writes()
    is_for_one_write = writes == 1 and not (
        lost or outline.needs or is_reused or effects.custom_op()
    )
    lost = lost or ("a write to a tensor" if writes else "")
    shows_tensors = outline.needs >= Needs.SIZES
    obstacle, runs_again = effects.obstacle(), bool(lost or shows_tensors or is_reused)
    if trace.lacks_eager:
        runs_again = False
    elif runs_again and (foreign := obstacle or effects.custom_op()):
        if not is_plain and (can_break or (obstacle and lost)):
            return _refuse(f"{lost or 'its message'} needs a second run, which {foreign} prevents")
        runs_again = not (obstacle or is_plain)
    shows_draws = variables and variables.computed and outline.needs >= Needs.CONTENTS
    if can_break and shows_draws and effects.draws():
        return _refuse("its error shows a tensor that a second run would draw anew")
    recomputes = bool(shows_tensors and variables and variables.computed and not obstacle)
    spot = _spot(tx, arm) if runs_again and not is_reused else None
    return Check(
        runs_again, spot, arm, variables, recomputes, bool(lost), is_for_one_write, is_reused
    )


def _refuse(reason: str) -> Check | None:
    current().refusal = reason
    return None


def _register(check: Check) -> dict[str, Any]:
    """Put the check on the frame's failure path, if it needs one. Returns fields for its `Site`."""
    if not (check.runs_again or check.needs):
        return {}
    trace = current()
    if trace.failure_path is None:
        trace.failure_path = FailurePath(trace.root.f_code, trace.root.f_globals)
    intact = "needed" if check.runs_again or check.recomputes else ""
    if check.is_for_one_write:
        intact = "wanted"
    if check.needs >= Needs.CONTENTS and trace.effects.reads_what_it_overwrites():
        intact = "untouched"
    number = trace.failure_path.add(check)
    return {"number": number, "is_outline": bool(check.needs), "intact_inputs": intact}


def _spot(innermost: Translator, arm: Arm | None) -> Spot | None:
    """The last branch or call before the check that eager reaches whatever the data is."""
    trace = current()
    first = trace.assumptions[0] if trace.assumptions else None
    start = trace.skipped_from[0].outer_frame if first else innermost
    for tx in outwards(start):
        if not tx.f_code.co_filename.startswith(_NOT_IN_EAGER):
            at = first.position if first and tx is first.tx else position(tx)
            flow = trace.flow(tx)
            if not (is_branch(name := flow.instructions[at].opname) or is_call(name)):
                return None
            path, visit = _path(tx, line_of(flow.instructions[at])), trace.frame(tx).visits[at]
            return Spot(path, flow.landmarks.index(at), visit, arm if tx is innermost else None)
    return None


def _path(tx: Translator, line: int) -> list[Call]:
    frame, caller = current().frame(tx), caller_of(tx)
    return [*(_path(caller, frame.line) if caller else ()), Call(tx.f_code, frame.entry, line)]


def _is_inside(tx: Translator, *words: str) -> bool:
    """Whether the code is in the body of a higher-order op with one of the words in its name."""
    targets = (tracer.source_target for tracer in tx.output.tracers[1:])
    return any(word in str(getattr(x, "__name__", x)) for x in targets for word in words)


def _is_in_backward(tx: Translator) -> bool:
    """Dynamo traces backward functions and gradient hooks, and nothing else, in its strict mode."""
    return any(frame.strict_checks_fn for frame in outwards(tx))


def _runs_apart(tx: Translator) -> bool:
    """Whether the check may run apart from this call: in backward, reused, or loaded from disk."""
    return _is_in_backward(tx) or _is_inside(tx, "invoke_subgraph") or tx.output.package is not None


def _builtin_base(kind: type[BaseException] | None) -> str:
    """The nearest builtin exception class that can be made from any arguments."""
    builtin = (base for base in (kind or AssertionError).__mro__ if base.__module__ == "builtins")
    return next(b.__name__ for b in builtin if not b.__name__.endswith(("codeError", "Group")))
