"""Code for Inductor's wrappers that raises an error with text and values, and needs no package."""

import re
from collections.abc import Callable
from typing import Any

from .._message import Pieces


def cpp_string(text: str) -> str:
    """A literal that survives Inductor's edits. Byte 0 would end it, and 1 stands for a value."""
    data = text.replace("\0", "\\x00").replace("\1", "\\x01").encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,:<=>-]", lambda c: b"\\%03o" % ord(c[0]), data).decode() + '"'


def triton_string(text: str) -> str:
    """Inductor pastes a kernel into a Python string, so this has no escapes."""
    return '"' + re.sub(r"[^\w.,:<=>{}-]+", " ", text, flags=re.A) + '"'


def cpp_throw(pieces: Pieces, print_value: Callable[[Any], str]) -> str:
    terms = [
        cpp_string(piece) if isinstance(piece, str) else f"std::to_string({print_value(piece)})"
        for piece in pieces
    ]
    return f"throw std::runtime_error({' + '.join(['std::string()', *terms])});"


def python_raise(pieces: Pieces, print_value: Callable[[Any], str]) -> str:
    terms = [
        _python_string(piece) if isinstance(piece, str) else f"str({print_value(piece)})"
        for piece in pieces
    ]
    return f"raise RuntimeError({' + '.join(terms)})"


def _python_string(text: str) -> str:
    """Inductor may put a wrapper inside triple quotes, so the text has no quotes of its own."""
    return "'" + re.sub(r"[^\w .,:<=>-]", lambda c: f"\\U{ord(c[0]):08x}", text, flags=re.A) + "'"
