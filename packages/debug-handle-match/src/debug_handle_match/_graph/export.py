"""Export what the user has given, unless it is a program already."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from .._errors import InputError, blaming
from .._hooks.programs import leaves

Call = tuple[tuple[Any, ...], Mapping[str, Any]]
_NO_CACHE = (
    "Pass use_cache=False among its keywords. To check a decoding step, pass the program from"
    " transformers' TorchExportableModuleForDecoderOnlyLM(model).export(...)"
)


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
        # Export takes a size of 1 for a constant, so it is shown the call with the fewest.
        calls = sorted(
            calls, key=lambda call: sum(getattr(x, "shape", ()).count(1) for x in leaves(call))
        )
        sizes = AdditionalInputs()
        for args, kwargs in calls:
            sizes.add(args, dict(kwargs))
        args, kwargs = calls[0]
        shapes = {tuple(getattr(x, "shape", None) for x in leaves(call)) for call in calls}
        dynamic = sizes if len(shapes) > 1 else None
        try:
            return torch.export.export(module, args, dict(kwargs), dynamic_shapes=dynamic)
        except Exception as error:
            if "transformers.cache_utils" not in str(error):
                raise
            raise InputError(f"the {role} can't be exported with its cache. {_NO_CACHE}") from error
