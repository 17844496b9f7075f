"""Where an assert was written and what it says, in a form that travels as an op's argument."""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote, unquote

import torch

from ._error import DeviceAssertionError

_PREFIX = "site:"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_FRAME = re.compile(r'^(?:  )?File "(.*)", line (\d+), in ', re.MULTILINE)
_CONTAINERS = re.compile(r"^[LG]\['\w+'\]|\._modules\b")


@dataclass(frozen=True)
class Site:
    args: tuple[Any, ...]
    """The exception's arguments: the message, or nothing."""
    waits: bool
    """False for `torch._assert_async`, which promises not to wait for the device."""
    filename: str | None = None
    lineno: int | None = None
    module: str | None = None
    annotation: dict[Any, Any] | None = None

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], args: tuple[Any, ...], waits: bool) -> Site:
        """Read the place from an FX node's metadata."""
        frames = _FRAME.findall(meta.get("stack_trace") or "")
        outside_torch = [frame for frame in frames if not frame[0].startswith(_TORCH)]
        filename, lineno = (outside_torch or frames or [(None, None)])[-1]
        modules = list((meta.get("nn_module_stack") or {}).values())
        annotation = {_literal(k): _literal(v) for k, v in (meta.get("custom") or {}).items()}
        return cls(
            args=tuple(map(_literal, args)),
            waits=waits,
            filename=filename,
            lineno=lineno and int(lineno),
            module=_module_path(modules[-1][0]) if modules else None,
            annotation=annotation or None,
        )

    def encode(self) -> str:
        """A string that is inert wherever Inductor prints it: in comments, quotes or C++."""
        return _PREFIX + quote(ascii(asdict(self)), safe=" /:,[]")

    @classmethod
    def decode(cls, text: str) -> Site | None:
        if not text.startswith(_PREFIX + "%7B%27args%27"):
            return None
        return cls(**ast.literal_eval(unquote(text.removeprefix(_PREFIX))))

    @property
    def place(self) -> str:
        line = f"{self.filename}:{self.lineno}" if self.filename else None
        return " in ".join(filter(None, (line, self.module)))

    @property
    def text(self) -> str:
        """The whole report as one C string, for code that has no Python to raise with."""
        message = "".join(map(str, self.args)) or "assertion failed"
        text = f"{message}\n  {self.place}" if self.place else message
        return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()

    @property
    def plain_text(self) -> str:
        """`text` for a string that Inductor pastes into Python or C++ without escaping it."""
        text = self.text.replace("\n  ", " at ").encode("ascii", "namereplace").decode()
        return re.sub(r"[^ -~]", " ", text).translate(str.maketrans("\"'\\", "``/"))

    def error(self) -> DeviceAssertionError:
        error = DeviceAssertionError(*self.args)
        error.filename, error.lineno, error.module = self.filename, self.lineno, self.module
        error.annotation = self.annotation and dict(self.annotation)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            error.rank = torch.distributed.get_rank()
        if self.place:
            source = linecache.getline(self.filename or "", self.lineno or 0).strip()
            error.add_note(f"  {self.place}\n    {source}".rstrip())
        return error


def _literal(value: Any) -> Any:
    """The value if Python can read it back from its repr, and otherwise its text."""
    try:
        return ast.literal_eval(ascii(value))
    except (ValueError, SyntaxError):
        return str(value)


def _module_path(source: str) -> str | None:
    """Turn Dynamo's `L['self']._modules['layers'][2]` into `layers.2`."""
    bare = _CONTAINERS.sub("", source.replace("getattr(", ""))
    return ".".join(re.findall(r"[^.\[\]'(), ]+", bare)) or None
