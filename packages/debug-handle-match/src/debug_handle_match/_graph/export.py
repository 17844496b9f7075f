"""Export what the user has given, unless it is a program already."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from .._errors import blaming

Call = tuple[tuple[Any, ...], Mapping[str, Any]]


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def exported(model: Any, role: str, calls: Sequence[Call]) -> ExportedProgram:
    """The sizes in which the calls differ are dynamic."""
    if isinstance(model, ExportedProgram):
        return model
    with blaming(f"the {role} can't be exported"):
        module = model if isinstance(model, torch.nn.Module) else _Function(model)
        sizes = AdditionalInputs()
        for args, kwargs in calls:
            sizes.add(args, dict(kwargs))
        args, kwargs = calls[0]
        dynamic = sizes if len(calls) > 1 else None
        return torch.export.export(module, args, dict(kwargs), dynamic_shapes=dynamic)
