"""Give the symbols of a condition the names that the user's code has for them."""

import linecache
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from .._message import Check, symbol_order


def _statement(filename: str, lineno: int) -> str:
    """A line, and those over which its brackets stay open."""
    text = linecache.getline(filename, lineno)
    while text.count("(") > text.count(")") and (more := linecache.getline(filename, lineno + 1)):
        text, lineno = text + more, lineno + 1
    return text


def name_symbols(condition: Any, values: Mapping[str, Any], filename: str, lineno: int) -> Check:
    """Find the symbols of `condition` among local `values`, preferring the names on that line."""
    words = set(re.findall(r"\w+", _statement(filename, lineno)))
    scalars: list[tuple[str, Any]] = []
    sizes: list[tuple[str, Any]] = []
    for name, value in values.items():
        kind = type(value)  # isinstance() would wake a lazy object, and fail on a dead weak proxy.
        if issubclass(kind, torch.SymInt | torch.SymFloat):
            scalars.append((name, value.node._expr))
        elif issubclass(kind, torch.Tensor) and name in words and not value.is_nested:
            dims: list[Any] = [
                (i, d) for i, d in enumerate(value.shape) if isinstance(d, torch.SymInt)
            ]
            sizes += [(f"{name}.shape[{i}]", dim.node._expr) for i, dim in dims]
    named: dict[Any, str] = {}
    written = [(name, expr) for name, expr in scalars if name in words]
    elsewhere = [(name, expr) for name, expr in scalars if isinstance(expr, sympy.Symbol)]
    for name, expr in (*written, *sizes, *elsewhere):
        if expr.free_symbols and expr.free_symbols <= condition.free_symbols:
            named.setdefault(expr, name)
    return {
        "symbols": sorted(map(str, condition.free_symbols), key=symbol_order),
        "variables": {name: str(expr) for expr, name in named.items()},
    }
