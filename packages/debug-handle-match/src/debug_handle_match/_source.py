"""Where a node came from, read from torch's own keys of `node.meta`."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*(?:\n    (?P<code>.*))?')
# A saved program has the paths of the machine that exported it.
_TORCH = re.compile(r"-packages[\\/]torch[\\/]|^" + re.escape(torch.__path__[0]) + r"[\\/]")
_OURS = os.path.dirname(__file__)
_STDLIB = os.path.join(os.path.dirname(functools.__file__), "contextlib.py")
_GENERATED = ("<eval_with_key>", "torch/fx/passes/runtime_assert.py")


@dataclass(frozen=True)
class Place:
    """A line of the model's code. What the program does not record is empty."""

    filename: str = ""
    lineno: int = 0
    #: The text of the line.
    code: str = ""
    #: The innermost module's path, such as "layers.2.mlp".
    module: str = ""
    #: What `torch.fx.traceback.annotate` said about the line.
    annotation: dict[str, Any] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        line = f"{PurePath(self.filename).name}:{self.lineno}" if self.filename else ""
        return " in ".join(filter(None, (line, self.module)))


def is_library(filename: str) -> bool:
    """Whether the file is torch's or ours, or has been generated."""
    return bool(_TORCH.search(filename)) or filename.startswith(
        (_OURS, "<eval_with", "<frozen", _STDLIB)
    )


def place(node: Node) -> Place:
    modules = [str(entry[0]) for entry in (node.meta.get("nn_module_stack") or {}).values()]
    module = (
        re.sub(r"^(L\['self'\]\.?|_empty_nn_module_stack.*)", "", modules[-1]) if modules else ""
    )
    line = _innermost(node.meta.get("stack_trace") or "")
    custom = (node.meta.get("custom") or {}).items()
    return Place(*line, module, {k: v for k, v in custom if not str(k).startswith("_torchdynamo")})


@functools.lru_cache(maxsize=4096)
def _innermost(trace: str) -> tuple[str, int, str]:
    """The deepest frame outside torch, or else torch's own."""
    frames = [m for m in _FRAME.finditer(trace) if not m["file"].startswith((*_GENERATED, _OURS))]
    frames = [m for m in frames if not _TORCH.search(m["file"])] or frames
    if not frames:
        return "", 0, ""
    return frames[-1]["file"], int(frames[-1]["line"]), (frames[-1]["code"] or "").strip()
