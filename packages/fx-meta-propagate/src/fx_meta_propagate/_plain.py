"""Reduce any value to data that can be saved and printed, without running the value's own code.

An object's `repr` is no substitute: it may raise, trace an op, or hold a path of this machine.
"""

from enum import Enum
from typing import Any

import torch

_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)
_MAX_DEPTH = 50  # Python's parser, which reads saved literals, gives up at 200.
_MAX_BITS = 10_000  # Python refuses to print an integer of more than 4,300 digits.


def plain(value: Any, for_json: bool = False, within: tuple[int, ...] = ()) -> Any:
    """`value` as Python literals, or as what JSON can hold. Text stands in for everything else.

    `within` has the ids of the enclosing containers, by which a cycle is found.
    """
    kind = type(value)  # isinstance() would read `__class__`, which a proxy object computes.
    if value is None or kind is bool:
        return value
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, int) and int.bit_length(value) < _MAX_BITS:
        return int.__int__(value)
    if kind in (bytes, complex):
        return repr(value) if for_json else value
    if kind in _NAMED:
        return str(value)
    if issubclass(kind, Enum):
        return f"{kind.__qualname__}.{value._name_}"
    if not issubclass(kind, dict | list | tuple | set | frozenset):
        return f"<{kind.__qualname__}>"
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "..."
    within = (*within, id(value))
    if issubclass(kind, dict):
        return {_key(k, for_json): plain(v, for_json, within) for k, v in dict.items(value)}
    if issubclass(kind, set | frozenset):
        members = {_key(member, for_json) for member in value}
        return sorted(members, key=repr) if for_json else members
    items = [plain(item, for_json, within) for item in value]
    return tuple(items) if issubclass(kind, tuple) else items


def _key(key: Any, for_json: bool) -> Any:
    key = plain(key)
    if for_json and not isinstance(key, str | int | float | None):
        return repr(key)
    try:
        hash(key)
    except TypeError:  # A frozenset has become a set.
        return repr(key)
    return key
