"""Where an assert was written and what it says, in a form that travels as an op's argument."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch

from .message import fill

_PREFIX = "site:"
_FOLDERS = (torch.__path__[0] + os.sep, str(Path(__file__).parents[1]) + os.sep)
# A saved program has the paths of the machine that exported it.
_INSTALLED = re.compile(r"-packages[\\/](torch|inductor_device_assert)[\\/]")
_FRAME = re.compile(r'^(?:  )?File "(.*)", line (\d+), in ', re.MULTILINE)
_CONTAINERS = re.compile(r"^[LG]\[|\._(?:modules|parameters|buffers)\b")


@dataclass(frozen=True)
class Site:
    args: tuple[Any, ...]
    """The exception's arguments: the message, or nothing."""
    waits: bool = True
    """False for `torch._assert_async`, which promises not to wait for the device."""
    filename: str | None = None
    lineno: int | None = None
    module: str | None = None
    annotation: dict[Any, Any] | None = None
    kind: str = "AssertionError"
    """The builtin exception to raise."""
    number: int | None = None
    """Set if Dynamo's frame takes the failure over: the check's number on its failure path."""
    is_outline: bool = False
    """Whether the real error depends on the call, so that `kind` and `args` only outline it."""
    intact_inputs: str = ""
    """Whether the failure path has "needed" or only "wanted" the inputs as before the call."""
    values: dict[str, str] = field(default_factory=dict)
    """The dtypes, by name, of the values that a failure records for the message's fields."""
    texts: dict[str, str] = field(default_factory=dict)
    """The message's other fields."""
    shape: tuple[int | None, ...] | None = None
    """Of an elementwise test. A failure records each size that is None, after the values."""
    sources: tuple[int, ...] | None = None
    """For a NaN: the watches through which it could have come."""
    parameter: tuple[int, str] | None = None
    """For a watch that the host does: the input's position, and "nan" or "inf"."""
    crosses: tuple[str, ...] = ()
    """For a value that crosses a graph break: which of those two it is tested for."""
    inherited: bool = False
    """Whether a NaN here may have come from an earlier graph."""

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], args: tuple[Any, ...], **fields: Any) -> Site:
        """Read the place from an FX node's metadata."""
        frames = _FRAME.findall(meta.get("stack_trace") or "")
        outside = [frame for frame in frames if not is_library(frame[0])]
        filename, lineno = (outside or frames or [(None, None)])[-1]
        annotation = {_literal(k): _literal(v) for k, v in (meta.get("custom") or {}).items()}
        return cls(
            args=tuple(map(_literal, args)),
            filename=filename,
            lineno=lineno and int(lineno),
            module=module_of(meta),
            annotation=annotation or None,
            **fields,
        )

    def encode(self) -> str:
        """A string that is inert wherever Inductor prints it: in comments, quotes or C++."""
        default = asdict(Site(()))
        given = {k: v for k, v in asdict(self).items() if k == "args" or v != default[k]}
        return _PREFIX + quote(ascii(given), safe=" /:,[]")

    @staticmethod
    def is_encoded(text: str) -> bool:
        return text.startswith(_PREFIX + quote("{'args'"))

    @classmethod
    def decode(cls, text: Any) -> Site:
        return cls(**ast.literal_eval(unquote(text.removeprefix(_PREFIX))))

    @property
    def place(self) -> str:
        if self.filename:
            place = " in ".join(filter(None, (f"{self.filename}:{self.lineno}", self.module)))
        else:
            place = f"in module {self.module}" if self.module else ""
        return f"{place} {self.annotation}".lstrip() if self.annotation else place

    @property
    def text(self) -> str:
        """The whole report as one C string, for code that has no Python to raise with.

        Such code is shipped to other machines, so it names the file without its folder.
        """
        message = "".join(map(str, self.args)) or "assertion failed"
        message = fill(message, dict.fromkeys(self.values), self.texts)
        place = replace(self, filename=re.split(r"[\\/]", self.filename or "")[-1]).place
        text = f"{message}\n  {place}" if place else message
        return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()

    @property
    def plain_text(self) -> str:
        """`text` for a string that Inductor pastes into Python or C++ without escaping it."""
        text = self.text.replace("\n  ", " at ").encode("ascii", "namereplace").decode()
        return re.sub(r"[^ -~]", " ", text).translate(str.maketrans("\"'\\", "``/"))


def is_library(filename: str) -> bool:
    """A check in torch or in this package belongs to the line that called it."""
    return filename.startswith(_FOLDERS) or bool(_INSTALLED.search(filename))


def builtin_base(kind: type[BaseException] | None) -> str:
    """The nearest builtin exception class that can be made from any arguments."""
    builtin = (base for base in (kind or AssertionError).__mro__ if base.__module__ == "builtins")
    return next(b.__name__ for b in builtin if not b.__name__.endswith(("codeError", "Group")))


def _literal(value: Any) -> Any:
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
        path = re.sub(r"^(args\.\d+|\w+)\.?", "", path)
    return path or None


def op_name(meta: Mapping[str, Any], target: Any) -> str:
    """The ATen op that a node is, or is a part of."""
    op = meta.get("original_aten") or target
    return str(getattr(op, "__name__", op)).partition(".")[0]
