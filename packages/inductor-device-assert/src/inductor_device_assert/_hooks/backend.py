"""The `inductor_checked` backend: Inductor, with checks for NaN, bad indices and zero divisors."""

from __future__ import annotations

import gc
import hashlib
import re
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import compile_fx
from torch.fx import GraphModule

from .._capture.selection import CHECKS, DEFAULT, Selection, matches, names
from .._install import install, status
from .._report.site import Site, module_of, source_path
from .graphs import all_nodes
from .inductor.implied import add_operand_checks
from .inductor.watch import note_inputs
from .pieces import is_piece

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
    if (state := status()["inductor.lower"]) != "active":
        raise RuntimeError(f"inductor_checked can't check anything: {state}")
    options = dict(options or {})
    nodes = all_nodes(gm)
    places = (Site.from_meta(node.meta, ()).encode() for node in nodes)
    selection = Selection(
        checks=names("checks", options.pop("checks", DEFAULT), CHECKS),
        modules=names("modules", options.pop("modules")) if "modules" in options else None,
        inputs=tuple(map(_input_name, gm.graph.find_nodes(op="placeholder"))),
        places=hashlib.sha256("".join(places).encode()).hexdigest(),
        is_piece=is_piece(gm),
        is_scaled=any(getattr(x, "requires_grad", False) for x in example_inputs) and _has_scaler(),
    )
    _refuse_unknown_modules(selection, gm, {module_of(node.meta) for node in nodes})
    inductor = torch._TorchCompileInductorWrapper(options.pop("mode", mode), options, None)

    @selection.active()  # Backward is compiled later, when it first runs.
    def compile_graph(graph: GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        add_operand_checks(graph)
        note_inputs(graph, kwargs.get("static_input_idxs") or (), kwargs.get("is_backward", False))
        # Another process or thread would know nothing of the selection, and check nothing.
        with patch.multiple(
            compile_fx,
            fx_compile_mode=compile_fx.FxCompileMode.NORMAL,
            fx_compile_async=False,
            fx_compile_progressive=False,
        ):
            return compile_fx.compile_fx_inner(graph, inputs, **kwargs)

    with selection.active():
        return compile_fx.compile_fx(gm, example_inputs, compile_graph, inductor.config)


def _reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


inductor_checked.reset = _reset  # type: ignore[attr-defined]


def _has_scaler() -> bool:
    """A scaler is made before the first step, but first used after forward has been compiled."""
    base = torch.amp.GradScaler
    found = gc.get_referrers(base, *base.__subclasses__())
    return any(issubclass(type(x), base) and x.is_enabled() for x in found)


def _input_name(node: Any) -> str:
    source = getattr(node, "_dynamo_source", None)
    return re.sub(r"^(self|fn|args\.0)\.", "", source_path(source.name)) if source else node.name


def _refuse_unknown_modules(selection: Selection, gm: Any, paths: set[str | None]) -> None:
    """A misspelt name would check nothing. Only a graph that is the whole model can tell."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or reason.graph_break:
        _split.add(selection.modules)
    for pattern in () if selection.modules in _split else selection.modules or ():
        if not any(matches(pattern, path) for path in paths):
            known = ", ".join(sorted(filter(None, paths), key=len)[:12]) or "none"
            raise ValueError(
                f"inductor_checked: no module matches {pattern!r}. Some that run: {known}"
            )
