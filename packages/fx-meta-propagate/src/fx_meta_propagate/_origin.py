"""Read where a node came from out of its metadata."""

import functools
import os
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from . import _keys

_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
# A saved program names the files of another machine, so libraries are known by their folder too.
_LIBRARY = re.compile(
    r"-packages[\\/](torch|functorch|sympy|typing_extensions)(?:[\\/]|\.py)"
    r"|[\\/]inductor_device_assert[\\/]"  # a check belongs to its caller
)
_OWN_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# What torch writes where it has no trace, and the code that it generates from a graph.
_NO_SOURCE = ("torch/fx/passes/runtime_assert.py", "<eval_with_key>")


@dataclass(frozen=True)
class Origin:
    """Where a node came from."""

    filename: str
    lineno: int
    #: The innermost module's path, such as "layers.2.mlp". "" is the root, or no module at all.
    module: str
    #: What `torch.fx.traceback.annotate` said about this code.
    annotation: dict[str, Any]
    #: True if the node took this from a node it replaced or stands next to.
    inferred: bool = False
    #: The text of the line.
    source: str = ""
    #: The origins of other nodes that were merged into this one.
    merged: tuple["Origin", ...] = ()

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}" + (f" in {self.module}" if self.module else "")


def origin(node: Node) -> Origin | None:
    """The innermost line of the user's code that made `node`, or None if it has no trace.

    A line of torch's own is given only if there is no other, as when exporting a bare `nn.Linear`.
    """
    if not isinstance(node, Node):
        raise TypeError(f"origin() takes a torch.fx.Node, not {type(node).__name__}")
    return _read(node.meta, module_path(node.meta))


def as_place(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The origin in `meta` as plain data that belongs to no node. Empty if there is no line."""
    if not source_line(meta):
        return {}
    trace = meta["stack_trace"]
    return {"stack_trace": trace, "module": module_path(meta), "custom": meta.get("custom")}


def read_place(place: Mapping[str, Any]) -> Origin | None:
    """The reverse of `as_place`."""
    return _read(place, place.get("module", ""))


def _read(meta: Mapping[str, Any], module: str) -> Origin | None:
    line = source_line(meta)
    if line is None:
        return None
    filename, lineno, source = line
    merged = map(read_place, meta.get(_keys.MERGED, ()))
    return Origin(
        filename,
        lineno,
        module,
        dict(annotation_of(meta)),
        bool(meta.get(_keys.INFERRED)),
        source,
        tuple(filter(None, merged)),
    )


def annotation_of(meta: Mapping[str, Any]) -> dict[Any, Any]:
    """`meta["custom"]`, unless it is missing or a pass has put something else than a dict there."""
    annotation = meta.get("custom")
    return annotation if isinstance(annotation, dict) else {}


def base_name(filename: str) -> str:
    """The name without its folders. A saved program may come from another operating system."""
    return re.split(r"[\\/]", filename)[-1]


def source_line(meta: Mapping[str, Any]) -> tuple[str, int, str] | None:
    """The file, line number and text that `origin` reports."""
    return _innermost(meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=256)  # neighbouring nodes mostly share their trace
def _innermost(trace: str) -> tuple[str, int, str] | None:
    frames = [frame for frame in _FRAME.findall(trace) if not frame[0].startswith(_NO_SOURCE)]
    if not frames:
        return None
    file, lineno, source = next((f for f in reversed(frames) if is_user_file(f[0])), frames[-1])
    return file, int(lineno), source.strip()


@functools.lru_cache(maxsize=1024)
def is_user_file(filename: str) -> bool:
    """False for torch, what torch is built on, and this package."""
    if filename.startswith((*_OWN_FOLDERS, "<frozen ")) or _LIBRARY.search(filename):
        return False
    return not filename.startswith(_STANDARD_LIBRARY) or "-packages" in filename


def module_path(meta: Mapping[str, Any]) -> str:
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = str(next(reversed(stack.values()))[0])
    if path.startswith("_empty_nn_module_stack"):
        return ""
    # Dynamo names a module by the expression that reached it. The root is `self`, or `fn` where
    # torch.compile has wrapped it.
    return re.sub(r"^(?:L\['(?:self|fn)'\]\.?|[LG]\['(\w+)'\])", r"\1", path)
