"""See the errors of an exported program that runs in Python, at no cost to a call that passes.

A graph is *watched* if its CodeGen has the attribute `_KEPT`. A deep copy inherits that, and a
pickle of the module or a new program does not.
"""

import ast
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from torch.fx import GraphModule, Interpreter

from .._graphs import graphs
from . import failure, tracing
from .frames import running_node

# The names of the nodes whose values an assert shows. They must outlive their last use.
_KEPT = "_values_kept_for_asserts"

# Dynamo can't resume after a graph break inside `try`, so it gets the body without one.
_FORWARD = """
if torch.compiler.is_dynamo_compiling():
    ...
try:
    ...
except Exception:
    __explain__()
    raise
"""


def watch(program: nn.Module) -> None:
    if tracing.current.get() is None:  # Otherwise torch has made the module only to retrace it.
        for graph in graphs(program):
            if not hasattr(graph._codegen, _KEPT):
                setattr(graph._codegen, _KEPT, failure.shown_by_asserts(graph))
                if isinstance(graph.owning_module, GraphModule):
                    _add_handler(graph.owning_module)


def module(original: Callable[..., GraphModule], /, *args: Any, **kwargs: Any) -> GraphModule:
    gm = original(*args, **kwargs)
    watch(gm)
    return gm


def recompile(original: Callable[..., Any], gm: GraphModule) -> Any:
    code = original(gm)
    if hasattr(gm.graph._codegen, _KEPT):
        _add_handler(gm)
    return code


def _add_handler(gm: GraphModule) -> None:
    """Compile `forward` with a handler around its body. Its text and line numbers stay.

    A wrapper would not do: Dynamo finds a GraphModule's metadata by the code of its `forward`.
    """
    tree: Any = ast.parse(gm.code)
    forward, kept = type(gm).forward, getattr(gm.graph._codegen, _KEPT)
    function = tree.body[-1]
    for statement in function.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            statement.targets = [t for t in statement.targets if getattr(t, "id", "") not in kept]
    body = [statement for statement in function.body if getattr(statement, "targets", True)]
    template: Any = ast.parse(_FORWARD)
    for node in ast.walk(template):
        ast.copy_location(node, function)
    function.body = traced, guarded = template.body
    traced.body = guarded.body = body
    constants = compile(tree, forward.__code__.co_filename, "exec", dont_inherit=True).co_consts
    codes = (each for each in constants if isinstance(each, CodeType))
    forward.__code__ = next(code for code in codes if code.co_name == function.name)
    forward.__globals__["__explain__"] = _explain_running_line


def _explain_running_line() -> None:
    error: Any = sys.exception()
    frame = error.__traceback__.tb_frame
    if node := running_node(frame, error.__traceback__.tb_lineno, {}):
        failure.explain(error, node, frame.f_locals)


def interpret(original: Callable[..., Any], self: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    """An unflattened module runs each of its graphs in an Interpreter."""
    kept = getattr(self.graph._codegen, _KEPT, None) if type(self) is Interpreter else None
    if kept is None:
        return original(self, *args, **kwargs)
    if kept and self.garbage_collect_values:
        for freed in self.user_to_last_uses.values():
            freed[:] = [node for node in freed if node.name not in kept]
    try:
        return original(self, *args, **kwargs)
    except Exception as error:
        trace = error.__traceback__
        while trace is not None and "node" not in trace.tb_frame.f_locals:
            trace = trace.tb_next
        if trace is not None:  # This is the frame of `run`, which loops over the nodes.
            values = {node.name: value for node, value in self.env.items()}
            failure.explain(error, trace.tb_frame.f_locals["node"], values)
        raise


def check_inputs(
    original: Callable[..., None], input_placeholders: Any, flat_args_with_path: Any, *args: Any
) -> None:
    """This test stands in for the guards in an unflattened module, or one made without them."""
    try:
        original(input_placeholders, flat_args_with_path, *args)
    except RuntimeError as error:
        failure.explain_refusal(error, input_placeholders, [arg for _, arg in flat_args_with_path])
        raise
