"""Say which call in the user's code each ATen op of a run comes from, in backward too."""

import bisect
import linecache
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.fx import Node

from .._hooks import dispatch
from .._source import Place, is_library, place

_ROOT = re.compile(r"[LG]\['(\w+)'\]")


@dataclass(frozen=True)
class Origin:
    #: The same for all the ops of one call: its node, or else where Python is.
    call: Hashable
    places: tuple[Place, ...]
    #: The node of the outermost graph that was running, if one was.
    outer: Node | None = None
    phase: str = "forward"


class Locator(dispatch.Watcher):
    """Calls `look(origin, op, arguments, result)` after each op. `modules` has paths by id."""

    def __init__(self, modules: Mapping[int, str], look: Callable[..., None]) -> None:
        super().__init__()
        self._modules, self._look = modules, look
        self._forward: list[tuple[int, Origin]] = []

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        here = self._here(sys._getframe())
        if (running := dispatch.running_grad_fn()) is None:
            if not self._forward or dispatch.newest_grad_fn() > self._forward[-1][0]:
                self._forward.append((dispatch.newest_grad_fn(), here))
        elif self._forward:
            index = bisect.bisect(self._forward, running, key=lambda entry: entry[0])
            forward = self._forward[max(index - 1, 0)][1]
            places = tuple(dict.fromkeys(forward.places + here.places))
            # An `autograd.Function` has one backward, however many ops its forward has.
            is_custom = forward.outer and "autograd_function" in str(forward.outer.target)
            call = forward.outer if is_custom else forward.call
            here = Origin(call, places, forward.outer, "backward")
        result = op(*args, **kwargs)
        self._look(here, op, args, result)
        return result

    def _here(self, frame: FrameType | None) -> Origin:
        nodes: list[Node] = []
        line, module = None, None
        while frame and not frame.f_code.co_filename.endswith(EDGES):
            if node := dispatch.running_node(frame):
                nodes += [node] * node.op.startswith("call")
            elif line is None and not is_library(frame.f_code.co_filename):
                line = frame
            if module is None and frame.f_code.co_name == "forward":
                module = self._modules.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        if nodes:
            places = dict.fromkeys(map(place, nodes))
            return Origin(nodes[0], tuple(where for where in places if str(where)), nodes[-1])
        if line is None:
            return Origin(module, (Place(module=module),) if module else ())
        file, number = line.f_code.co_filename, line.f_lineno
        where = Place(file, number, linecache.getline(file, number).strip(), module or "")
        return Origin((where, line.f_lasti), (where,))


#: The user's frames are all inside these files' frames. Those outside called us, or backward.
EDGES = ("_whole/program.py", "_whole\\program.py", "autograd/graph.py", "autograd\\graph.py")


def module_stacks(nodes: Iterator[Node], modules: Mapping[int, str]) -> dict[Node, Any]:
    """Dynamo names a module by a variable of the frame that it traced, which is on the stack now.

    After a graph break that is an inner frame, so its `self` is not the model.
    """
    roots: dict[str, str | None] = {}
    stacks = {}
    for node in nodes:
        stack = dict(node.meta.setdefault("traced_stack", node.meta.get("nn_module_stack") or {}))
        for key, (path, kind) in stack.items():
            if found := _ROOT.match(path):
                if found[1] not in roots:
                    roots[found[1]] = _path_of(found[1], modules)
                rest = re.sub(r"\._modules\['(.*?)'\]|\[(\d+)\]", r".\1\2", path[found.end() :])
                stack[key] = ((roots[found[1]] or "") + rest).lstrip("."), kind
        if not stack and "self" not in roots:
            roots["self"] = _path_of("self", modules)
        stacks[node] = stack or {"self": (roots["self"] or "", None)}
    return stacks


def _path_of(variable: str, modules: Mapping[int, str]) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(EDGES):
        value = frame.f_locals.get(variable, frame.f_globals.get(variable))
        if isinstance(value, torch.nn.Module) and id(value) in modules:
            return modules[id(value)]
        frame = frame.f_back
    return None
