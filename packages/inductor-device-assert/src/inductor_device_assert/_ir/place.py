"""Where an FX node was written, read from its metadata."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_FOLDERS = (torch.__path__[0] + os.sep, str(Path(__file__).parents[1]) + os.sep)
# A saved program has the paths of the machine that exported it.
_INSTALLED = re.compile(r"-packages[\\/](torch|inductor_device_assert)[\\/]")
_FRAME = re.compile(r'^(?:  )?File "(.*)", line (\d+), in ', re.MULTILINE)
_CONTAINERS = re.compile(r"^[LG]\[|(?:\.|\[')(?:_modules|_parameters|_buffers|__dict__)\b")


@dataclass(frozen=True)
class Place:
    filename: str | None = None
    lineno: int | None = None
    module: str | None = None
    annotation: dict[object, object] | None = None

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> Place:
        frames = _FRAME.findall(meta.get("stack_trace") or "")
        outside = [frame for frame in frames if not is_library(frame[0])]
        filename, lineno = (outside or frames or [(None, None)])[-1]
        annotation = {literal(k): literal(v) for k, v in (meta.get("custom") or {}).items()}
        return cls(filename, lineno and int(lineno), module_of(meta), annotation or None)

    def __str__(self) -> str:
        if self.filename:
            text = " in ".join(filter(None, (f"{self.filename}:{self.lineno}", self.module)))
        else:
            text = f"in module {self.module}" if self.module else ""
        return f"{text} {self.annotation}".lstrip() if self.annotation else text


def is_library(filename: str) -> bool:
    """A check in torch or in this package belongs to the line that called it."""
    return filename.startswith(_FOLDERS) or bool(_INSTALLED.search(filename))


def literal(value: object) -> object:
    """The value if Python can read it back from its repr, and otherwise its text."""
    try:
        return ast.literal_eval(ascii(value))
    except (ValueError, SyntaxError):
        return str(value)


def source_path(source: str) -> str:
    """Turn Dynamo's `L['self']._modules['layers'][2]` into `self.layers.2`."""
    bare = _CONTAINERS.sub("", source.replace("getattr(", ""))
    return ".".join(re.findall(r"[^.\[\]'(), ]+", bare))


def module_of(meta: Mapping[str, Any]) -> str | None:
    """The path of the innermost module, from the variable that holds the model."""
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    source = list(stack.values())[-1][0] if stack else ""
    path = source_path(source)
    if re.match(r"(getattr\()*[LG]\[", source):  # A decorator holds the model in `args[0]`.
        path = re.sub(r"^(args\.\d+|\w+)\.?(__self__\.?)?", "", path)
    return path or None
