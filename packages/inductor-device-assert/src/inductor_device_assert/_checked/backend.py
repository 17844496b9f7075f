"""The `inductor_checked` backend: Inductor, with automatic checks that its options select."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import compile_fx  # This comes first, as its import has ours imported.
from torch.fx import GraphModule

from .._install import install, status
from .._ir.fx import all_nodes
from .._ir.place import module_of
from .compiling import asked
from .selection import CHECKS, DEFAULT, Selection, names, refuse_unknown_modules

_split: set[tuple[str, ...] | None] = set()
"""The `modules` options of models that have had a graph break."""


def inductor_checked(
    gm: GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Any:
    """`options` are Inductor's, and `checks`, `modules` and `mode`.

    `mode` is among them because `torch.compile` does not take a mode and options together.
    """
    install()
    if (state := status()["lowering"]) != "active":
        raise RuntimeError(f"inductor_checked can't check anything: {state}")
    options, option = dict(options or {}), "inductor_checked: options[{!r}]".format
    selection = Selection(
        checks=names(option("checks"), options.pop("checks", DEFAULT), CHECKS),
        modules=names(option("modules"), options.pop("modules")) if "modules" in options else None,
    )
    # A misspelt name would check nothing. Only a graph that is the whole model can tell.
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or reason.graph_break:
        _split.add(selection.modules)
    if selection.modules not in _split:
        paths = {module_of(node.meta) for node in all_nodes(gm)}
        refuse_unknown_modules("inductor_checked", selection, paths)
    inductor = torch._TorchCompileInductorWrapper(options.pop("mode", mode), options, None)
    token = asked.set(selection)
    try:
        return compile_fx.compile_fx(gm, example_inputs, config_patches=inductor.config)
    finally:
        asked.reset(token)


def _reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


inductor_checked.reset = _reset  # type: ignore[attr-defined]
