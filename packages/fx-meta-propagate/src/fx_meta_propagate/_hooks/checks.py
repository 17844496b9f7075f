"""Remember who asked for each condition that the ShapeEnv will assert at run time."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv, canonicalize_bool_expr

from .._inherit import Meta
from .._origin import source_line
from . import askers, tracing

# torch.compile has no end at which to drop these. The values hold no node or tensor, which would
# lead back to the ShapeEnv and keep it alive.
_compiling: weakref.WeakKeyDictionary[ShapeEnv, dict[Any, Meta]] = weakref.WeakKeyDictionary()


def requests(shape_env: ShapeEnv) -> dict[Any, Meta]:
    """The metadata of whoever first asked for a condition, by canonical expression and by text."""
    state = tracing.current.get()
    return (_compiling if state is None else state.requests).setdefault(shape_env, {})


def defer(
    original: Callable[..., bool], self: ShapeEnv, orig_expr: Any, *args: Any, **kwargs: Any
) -> bool:
    before = self.num_deferred_runtime_asserts
    result = original(self, orig_expr, *args, **kwargs)
    if self.num_deferred_runtime_asserts != before:
        _record(self, canonicalize_bool_expr(orig_expr))
    return result


def narrow(
    original: Callable[..., None], self: ShapeEnv, symbol: Any, *args: Any, **kwargs: Any
) -> None:
    """torch asserts the final range of a data-dependent symbol, whichever checks led to it."""
    old = self.var_to_range.get(symbol)
    original(self, symbol, *args, **kwargs)
    if old is not None and self.is_unbacked_symint(symbol):
        new = self.var_to_range[symbol]
        if new.lower != old.lower:
            _record(self, symbol >= new.lower)
        if new.upper != old.upper:
            _record(self, symbol <= new.upper)


def _record(shape_env: ShapeEnv, condition: Any) -> None:
    table = requests(shape_env)
    canonical = canonicalize_bool_expr(condition)
    request = table.get(canonical) or askers.place_and_check(shape_env, condition)
    if source_line(request):
        table[canonical] = table[str(condition)] = request
