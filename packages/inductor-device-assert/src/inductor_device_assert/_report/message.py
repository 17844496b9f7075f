"""Fill in the `{name}` fields of a check's message."""

from __future__ import annotations

from collections.abc import Mapping
from string import Formatter
from typing import Any


class _Missing:
    def __format__(self, *_: str) -> str:
        return "?"

    __repr__: Any = __format__


def fill(message: str, values: Mapping[str, Any], texts: Mapping[str, str]) -> str:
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
