"""`check`, where it runs op by op: in eager, and under backends other than Inductor."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx.traceback

from .._ir.message import fields, fill
from .._ir.op import library
from .._ir.place import Place, is_library
from .._ir.site import Site
from .failure import Failure


def validate(
    values: Sequence[torch.Tensor], message: str, names: Sequence[str], texts: Sequence[str]
) -> None:
    """Find a mistake in the message now, rather than on the day that the check fails."""
    examples = [0.0 if value.is_floating_point() else 0 for value in values]
    _fill_once(message, tuple(names), *examples, *texts)


@functools.lru_cache(maxsize=1024, typed=True)
def _fill_once(message: str, names: tuple[str, ...], *examples: object) -> None:
    fill(message, dict(zip(names, examples, strict=True)), {})


def check_now(
    cond: torch.Tensor,
    values: Sequence[torch.Tensor],
    message: str,
    names: Sequence[str],
    texts: Sequence[str],
) -> None:
    validate(values, message, names, texts)
    if cond.all():
        return
    flat = cond.reshape(-1).to(torch.uint8).argmin()
    index = tuple(map(int, torch.unravel_index(flat, cond.shape))) if cond.ndim else ()
    shown = {name: value[index].item() for name, value in zip(names, values, strict=False)}
    site = _caller(message, **fields(values, names, texts))
    raise Failure(site, index if index or shown else None, shown).error()


def _caller(message: str, **shown: Any) -> Site:
    frames = [frame for frame in inspect.stack(0) if not is_library(frame.filename)]
    owners = [frame.frame.f_locals.get("self") for frame in frames]
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    paths = {id(child): path for path, child in modules[-1].named_modules()} if modules else {}
    path = next((paths[id(module)] for module in modules if id(module) in paths), "")
    meta = {
        "stack_trace": "".join(f'File "{f.filename}", line {f.lineno}, in ' for f in frames[:1]),
        "nn_module_stack": {path: (path, None)},
        "custom": torch.fx.traceback.get_current_meta().get("custom"),
    }
    return Site((message,), Place.of(meta), **shown)


library.impl("check", check_now, "CompositeExplicitAutograd")
library.impl("check", lambda cond, *rest: validate(*rest), "Meta")
