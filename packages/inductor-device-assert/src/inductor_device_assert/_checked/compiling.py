"""Add automatic checks under the `inductor_checked` backend, and to Inductor inside `checked()`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.guards import GuardBuilder
from torch._guards import CompileContext, Guard
from torch._inductor import compile_fx
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from .._install.patches import Function
from .._ir.fx import all_nodes
from .._ir.place import Place
from .._lowering import exposure
from .._lowering.client import Client
from . import modules, scaler, watcher
from .calls import this_thread
from .graph_breaks import ends_in_break, is_partial
from .graph_calls import Traced, input_names
from .operands import add_operand_checks, add_probability_checks
from .results import add_result_checks
from .seeds import random_devices, seed_counts
from .selection import Selection

_IS_BACKWARD, _RANDOM = "checked_backward", "checked_random"

asked: ContextVar[Selection | None] = ContextVar("selection", default=None)
"""What the backend's options select, while it compiles."""
_compiled_with: WeakKeyDictionary[CompileContext, Selection | None] = WeakKeyDictionary()
"""For a frame that Dynamo is compiling with plain Inductor, what a block has selected."""


class _Checked(Client):
    call_finder = "from inductor_device_assert._checked.graph_calls import find_call"

    def __init__(self, selection: Selection, traced: Traced | None) -> None:
        self._selection, self._traced = selection, traced
        self.checks_writes = bool(selection.kinds)

    def __repr__(self) -> str:
        return repr(self._selection)

    def before_partition(self, joint: GraphModule) -> None:
        add_operand_checks(joint, self._selection)

    def before_lowering(self, gm: GraphModule) -> None:
        if _IS_BACKWARD in gm.meta:
            add_result_checks(gm, self._selection, gm.meta[_IS_BACKWARD])

    def after_lowering(self, compiled: CompiledFxGraph, gm: GraphModule) -> None:
        vars(compiled)[_RANDOM] = seed_counts(gm), random_devices(gm)

    def loaded(self, compiled: CompiledFxGraph) -> None:
        if self._traced and not compiled.fx_kwargs.get("is_backward"):
            self._traced.seeds, self._traced.random_on = vars(compiled)[_RANDOM]


def compile_graph(
    original: Function, gm: Any, inputs: Any, inner: Function, *args: object, **kwargs: object
) -> Any:
    if V.aot_compilation is True:  # Its model will run with no block, and no second run.
        return original(gm, inputs, inner, *args, **kwargs)
    if (selection := asked.get()) is None:
        selection = _selected_by_block()
        if context := CompileContext.try_get():
            _compiled_with[context] = selection
    if selection is None:
        return original(gm, inputs, inner, *args, **kwargs)

    traced = None
    if isinstance(gm, GraphModule):
        selection = _for_graph(selection, gm)
        traced = Traced(gm, selection)
        add_probability_checks(gm, selection)
    client = _Checked(selection, traced)
    scaler.is_needed |= selection.tests_gradients

    @client.active()  # Backward is compiled later, when it first runs.
    def with_checks(graph: GraphModule, graph_inputs: Any, **options: Any) -> Any:
        add_operand_checks(graph, selection)
        graph.meta[_IS_BACKWARD] = options.get("is_backward", False)
        with _in_this_thread():
            return inner(graph, graph_inputs, **options)

    with client.active():
        compiled = original(gm, inputs, with_checks, *args, **kwargs)
    return traced.wrap(compiled) if traced else compiled


def _for_graph(selection: Selection, gm: GraphModule) -> Selection:
    places = "".join(ascii(Place.of(node.meta)) for node in all_nodes(gm))
    returned = gm.graph.output_node().args[0]
    examples = [getattr(x, "meta", {}).get("example_value") for x in returned or ()]  # type: ignore[union-attr]
    has_gradient = [getattr(x, "requires_grad", False) for x in examples]
    crosses = is_partial(gm)
    # A result with no gradient, such as a metric, does no harm to training. Inside a block, nor
    # does one that goes on to the rest of the model, unless it reaches the gradients.
    untested = [n for n, has in enumerate(has_gradient) if not has and any(has_gradient)]
    goes_on = crosses or (any(has_gradient) and _is_one_layer(selection))
    if goes_on and selection.by_block and (any(has_gradient) or _is_in_training()):
        untested = list(range(len(examples)))
    return replace(
        selection,
        inputs=input_names(gm),
        places=hashlib.sha256(places.encode()).hexdigest(),
        is_partial=crosses,
        ends_in_break=ends_in_break(gm),
        untested=tuple(untested),
    )


def _is_one_layer(selection: Selection) -> bool:
    """Whether the graph is a part of a model whose second run would find a NaN's layer."""
    model = getattr(this_thread.call, "module", None)
    if model is None or not this_thread.call.may_run_again:
        return False
    is_inner = any(modules.unwrapped(module) is not model for module in modules.running())
    return is_inner and selection.kinds == ("nan",)


def _is_in_training() -> bool:
    active = watcher.current()
    return torch.is_grad_enabled() and active is not None and active.step.has_started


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


def _selected_by_block() -> Selection | None:
    return active.selection if watcher.open_watchers and (active := watcher.current()) else None


def add_guard(original: Function, builder: GuardBuilder, guard: Guard) -> None:
    original(builder, guard)
    if (context := CompileContext.try_get()) is not None and context in _compiled_with:
        reason = "inductor_device_assert.checked() is as it was"
        selection = _compiled_with[context]
        exposure.guard_on(builder, guard, partial(_is_stale, selection), reason, bool(selection))


def _is_stale(selection: Selection | None) -> bool:
    now = _selected_by_block()
    return now is not selection and now != selection and exposure.may_compile_here()
