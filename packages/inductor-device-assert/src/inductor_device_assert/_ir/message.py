"""The text of a check: its message with the `{name}` fields filled in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import Formatter
from typing import Any

import torch

from .site import Site


class _Missing:
    def __format__(self, *_: str) -> str:
        return "?"

    __repr__: Any = __format__


def fields(
    values: Sequence[torch.Tensor], names: Sequence[str], texts: Sequence[str]
) -> dict[str, Any]:
    """The `Site` fields for the arguments of `check`. The values' names come before the texts'."""
    dtypes = [str(value.dtype).removeprefix("torch.") for value in values]
    return {
        "values": dict(zip(names, dtypes, strict=False)),
        "texts": dict(zip(names[len(values) :], texts, strict=True)),
    }


def fill(message: str, values: Mapping[str, object], texts: Mapping[str, str]) -> str:
    """A value of None shows as `?`. With nothing to show, braces are plain text."""
    if not values and not texts:
        return message
    shown = {name: _Missing() if value is None else value for name, value in values.items()}
    try:
        return Formatter().vformat(message, (), shown | dict(texts))
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise ValueError(
            f"check() can't fill in {message!r} from {', '.join([*values, *texts])}: {error!r}"
        ) from None


def compiled_text(site: Site) -> str:
    """The whole report as one C string, for code that has no Python to raise with.

    Such code is shipped to other machines, so it names the file without its folder.
    """
    message = "".join(map(str, site.args)) or "assertion failed"
    message = fill(message, dict.fromkeys(site.values), site.texts)
    place = str(replace(site.place, filename=re.split(r"[\\/]", site.place.filename or "")[-1]))
    text = f"{message}\n  {place}" if place else message
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def ascii_text(site: Site) -> str:
    """`compiled_text` for a string that Inductor pastes into Python or C++ without escaping it."""
    text = compiled_text(site).replace("\n  ", " at ").encode("ascii", "namereplace").decode()
    return re.sub(r"[^ -~]", " ", text).translate(str.maketrans("\"'\\", "``/"))
