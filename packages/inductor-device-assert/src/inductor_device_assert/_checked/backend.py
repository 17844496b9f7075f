"""The `inductor_checked` backend: Inductor, with checks for NaN, bad indices and zero divisors."""

from __future__ import annotations

import gc
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import compile_fx
from torch.fx import GraphModule

from .._install import install, status
from .._ir.fx import all_nodes
from .._ir.place import Place, module_of, source_path
from .._lowering.client import Client
from .graph_breaks import is_partial
from .held_error import KINDS
from .instrument import NanInstrument
from .operands import add_operand_checks
from .selection import CHECKS, DEFAULT, Selection, matches, names
from .watches import Watches, note_inputs

_split: set[tuple[str, ...] | None] = set()
"""The `modules` options of models that have had a graph break."""


@dataclass
class _Checked(Client):
    selection: Selection

    @property
    def checks_writes(self) -> bool:  # type: ignore[override]
        return not KINDS.keys().isdisjoint(self.selection.checks)

    def before_partition(self, joint: GraphModule) -> None:
        add_operand_checks(joint, self.selection)

    def instrument(self, gm: GraphModule) -> NanInstrument | None:
        watches = Watches.of(gm, self.selection)
        return NanInstrument(watches) if watches else None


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
    options = dict(options or {})
    nodes = all_nodes(gm)
    places = (ascii(Place.of(node.meta)) for node in nodes)
    selection = Selection(
        checks=names("checks", options.pop("checks", DEFAULT), CHECKS),
        modules=names("modules", options.pop("modules")) if "modules" in options else None,
        inputs=tuple(map(_input_name, gm.graph.find_nodes(op="placeholder"))),
        places=hashlib.sha256("".join(places).encode()).hexdigest(),
        is_partial=is_partial(gm),
        is_scaled=any(getattr(x, "requires_grad", False) for x in example_inputs) and _has_scaler(),
    )
    _refuse_unknown_modules(selection, gm, {module_of(node.meta) for node in nodes})
    inductor = torch._TorchCompileInductorWrapper(options.pop("mode", mode), options, None)

    client = _Checked(selection)

    @client.active()  # Backward is compiled later, when it first runs.
    def compile_graph(graph: GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        add_operand_checks(graph, selection)
        note_inputs(graph, kwargs.get("static_input_idxs") or (), kwargs.get("is_backward", False))
        with _in_this_thread():
            return compile_fx.compile_fx_inner(graph, inputs, **kwargs)

    with client.active():
        return compile_fx.compile_fx(gm, example_inputs, compile_graph, inductor.config)


@contextmanager
def _in_this_thread() -> Iterator[None]:
    """A compile in another process or thread would not see the client, and check nothing."""
    modes = {"fx_compile_async": False, "fx_compile_progressive": False}
    changed = {"fx_compile_mode": compile_fx.FxCompileMode.NORMAL, **modes}
    before = {name: getattr(compile_fx, name) for name in changed}
    vars(compile_fx).update(changed)
    try:
        yield
    finally:
        vars(compile_fx).update(before)


def _reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


inductor_checked.reset = _reset  # type: ignore[attr-defined]


def _has_scaler() -> bool:
    """A scaler is made before the first step, but first used after forward has been compiled."""
    base = torch.amp.GradScaler
    found = gc.get_referrers(base, *base.__subclasses__())
    return any(issubclass(type(x), base) and x.is_enabled() for x in found)


def _input_name(node: torch.fx.Node) -> str:
    source = getattr(node, "_dynamo_source", None)
    return re.sub(r"^(self|fn|args\.0)\.", "", source_path(source.name)) if source else node.name


def _refuse_unknown_modules(selection: Selection, gm: GraphModule, paths: set[str | None]) -> None:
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
