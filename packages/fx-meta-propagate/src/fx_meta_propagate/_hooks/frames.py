"""Read the user's lines off the Python stack.

torch keeps only the frames called `forward`, which blames a helper's ops on the helper's caller.
It also formats the whole stack before filtering it, so this walk is the cheaper one.
"""

import functools
import linecache
import os
import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from torch.fx import Graph, Interpreter, Node, Tracer

from .._origin import is_user_file

_INTERPRETER = Interpreter.run_node.__code__
_TRACER = Tracer.trace.__code__
_GENERATED = "<eval_with_key>"
_DYNAMO = os.path.join("_dynamo", "convert_frame.py")
DISPATCH = ("__torch_dispatch__", "__torch_function__")
# The parts of torch whose `forward` functions are wrappers, not layers.
_WRAPPERS = re.compile(r"torch[\\/](fx|export|_dynamo|_functorch|_higher_order_ops)[\\/]")


class Stack(NamedTuple):
    """The user's frames, outermost first, on either side of any graph that is being run."""

    outside: list[FrameType]
    #: The frame that runs a graph's generated code, if no Interpreter is closer to the op.
    generated: FrameType | None
    inside: list[FrameType]


def walk(stop: CodeType | None) -> Stack:
    """Walk up to the frame that runs `stop`."""
    frames: list[FrameType] = []
    inside: list[FrameType] | None = None
    generated = None
    kept = 0  # the frames of an inner trace, which no dispatch further out implements
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not stop:
        role = _role(code.co_filename, code.co_name)
        if role == "user":
            frames.append(frame)
        elif role == "implementation":
            del frames[kept:]
        elif role == "generated" or code is _INTERPRETER:
            if inside is None:
                inside, generated = frames[::-1], frame if role else None
            frames, kept = [], 0
        elif code is _TRACER:
            kept = len(frames)
        frame = frame.f_back
    return Stack(frames[::-1], generated, inside or [])


@functools.lru_cache(maxsize=4096)
def _role(filename: str, function: str) -> str | None:
    if filename.startswith(_GENERATED):
        return "generated"
    if runs_guards(filename, function) or (filename, function) == ("<string>", "<lambda>"):  # glue
        return None
    if function in DISPATCH or filename.endswith(_DYNAMO):
        return "implementation"
    if is_user_file(filename) or (function == "forward" and not _WRAPPERS.search(filename)):
        return "user"
    return None


def runs_guards(filename: str, function: str) -> bool:
    """Whether this is the code that export or Dynamo writes for the guards of a trace."""
    return filename == "<string>" and function in ("_", "guard")


def format_frame(filename: str, lineno: int, function: str) -> str:
    source = linecache.getline(filename, lineno).strip()
    return f'  File "{filename}", line {lineno}, in {function}\n' + (source and f"    {source}\n")


def format_frames(frames: list[FrameType]) -> str:
    return "".join(format_frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames)


def running_node(frame: FrameType, lineno: int, index: dict[Graph, dict[str, Node]]) -> Node | None:
    """The node on that line of `frame`, if it runs generated code. `index` is a cache."""
    if not frame.f_code.co_filename.startswith(_GENERATED):
        return None
    graph = getattr(frame.f_locals.get("self"), "graph", None)
    line = linecache.getline(frame.f_code.co_filename, lineno, frame.f_globals)
    assigned = re.match(r"\s*(\w+)", line)
    if not isinstance(graph, Graph) or assigned is None:
        return None
    if graph not in index:
        index[graph] = {node.name: node for node in graph.nodes}
    return index[graph].get(assigned[1])
