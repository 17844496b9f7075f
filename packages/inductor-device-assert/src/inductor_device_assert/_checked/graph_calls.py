"""Calls of a graph that has automatic checks. A second run interprets Dynamo's graph."""

from __future__ import annotations

import copy
import functools
import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Interpreter, traceback

from .._ir.place import Place, module_of, source_path
from .._runtime.failure import Failure
from . import held_error, modules, scaler, watcher
from .calls import Recording, this_thread
from .cause import Cause
from .diagnosis import diagnose, error_for
from .selection import Selection

_CALL = "inductor_device_assert.call"
_PLACE = ("stack_trace", "nn_module_stack", "custom")

_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The outermost modules that were running as graphs were compiled."""


class Traced:
    """One of Dynamo's graphs, as it was before Inductor changed it."""

    def __init__(self, gm: GraphModule, selection: Selection) -> None:
        self.gm, self.graph, self.selection = gm, copy.deepcopy(gm.graph), selection
        self.seeds: dict[torch.device, int] = {}
        self.random_on: list[torch.device] = []
        self.anchor: tuple[int, str] | None = None
        """A parameter, whose path from the root tells where in a model the graph was called."""
        for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
            if self.anchor is None and "_parameters" in (source := _source(node)):
                self.anchor = position, module_of({"nn_module_stack": {"": (source, None)}}) or ""
        for node in self.graph.nodes:
            node.meta = {key: node.meta[key] for key in _PLACE if key in node.meta}
        if (root := modules.outermost()) is not None:
            _roots.add(root)

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        thread = this_thread

        @functools.wraps(compiled)
        def call(*args: Any) -> Any:
            outer = thread.graph_call
            current = thread.graph_call = GraphCall(self, args, thread.call)
            try:
                if current.within is None and watcher.open_watchers and (w := watcher.current()):
                    results = w.run(current, current.needs_gradient(args), compiled, args, {})
                else:
                    results = compiled(*args)
                current.returned(results)
                return results
            finally:
                thread.graph_call = outer

        return call


def input_names(gm: GraphModule) -> tuple[str, ...]:
    """What the user calls each of the graph's inputs."""
    return tuple(
        re.sub(r"^((self|fn|args\.0|__self__)\.)+", "", source_path(_source(node))) or node.name
        for node in gm.graph.find_nodes(op="placeholder")
    )


def _source(node: torch.fx.Node) -> str:
    return getattr(getattr(node, "_dynamo_source", None), "name", "")


class GraphCall(Recording):
    """Inside a call of a module that can run again as a whole, it keeps no arguments."""

    def __init__(self, traced: Traced, args: tuple[Any, ...], within: Recording | None) -> None:
        is_alone = within is None or not within.may_run_again
        super().__init__(traced.random_on if is_alone else [])
        self._traced, self.within = traced, within
        self.step = within.step if within else None
        self._rerun = self if is_alone else within
        self._anchor = args[traced.anchor[0]] if traced.anchor else None
        self._is_in_backward = self.may_overflow = False
        self.args = list(args) if is_alone else []
        if traced.seeds:
            self._rerun.note_seeds(traced.seeds)  # type: ignore[union-attr]
        if self._rerun is self:
            self._rerun = None  # A cycle would keep the arguments until the next collection.

    def needs_gradient(self, args: tuple[Any, ...]) -> bool:
        return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)

    def returned(self, results: Any) -> None:
        selection = self._traced.selection
        if self.within is not None and not selection.is_partial:
            self.within.tested = [x for n, x in enumerate(results) if n not in selection.untested]
        if not (selection.tests_gradients and torch.is_grad_enabled()):
            return
        ends = [(n, x) for n, x in enumerate(results) if getattr(x, "grad_fn", None) is not None]
        node = next((x.grad_fn for _, x in ends if "CompiledFunction" in x.grad_fn.name()), None)
        if node is not None:
            numbers = {x.output_nr: n for n, x in ends if x.grad_fn is node}
            kept = node.metadata
            kept[_CALL] = self
            node.register_prehook(functools.partial(_start_backward, kept, numbers))
            # The loss may live on for a step, and must not keep the arguments alive.
            node.register_hook(lambda *_: kept.pop(_CALL, None) and None)

    def holds(self, failure: Failure) -> bool:
        role, selection = failure.site.automatic, self._traced.selection
        if self.may_overflow and role not in ("", "operand"):
            return True
        if role != "crossing":
            return False
        # Otherwise what the function goes on to return is tested, by a module's call or its graph.
        is_tested_later = selection.by_block and (
            self.within is not None or selection.ends_in_break
        )
        return held_error.hold(failure, "inf" in selection.checks) or is_tested_later

    def error(self, failure: Failure) -> BaseException:
        site = failure.site
        failure = replace(failure, site=replace(site, place=self._from_root(site.place)))
        found: Cause | str | None = None
        if site.automatic != "operand" or any(x != x for x in (failure.values or {}).values()):
            counts_infinity = "inf" in self._traced.selection.checks
            found = diagnose([self._rerun or self], self._is_in_backward, counts_infinity)
            is_own = isinstance(found, Cause) and not found.is_input
            if not is_own and (earlier := held_error.earlier()):
                return earlier.error()
        error = failure.error() if found is None else error_for(failure, found)
        return self.step.failed(error, found, self._rerun or self) if self.step else error

    def run(self, args: list[Any]) -> list[Any]:
        interpreter = Interpreter(self._traced.gm, graph=self._traced.graph)
        interpreter.extra_traceback = False
        with traceback.preserve_node_meta():
            return list(interpreter.run(*args))

    def locate(self) -> Place:
        return self._from_root(Place.of(traceback.get_current_meta()))

    def names(self) -> list[str]:
        return list(self._traced.selection.inputs)

    def obstacle(self) -> str | None:
        plain = (x for x in self.args if type(x) in (torch.Tensor, nn.Parameter))
        if any(x.layout == torch.strided and x.numel() and not x.data_ptr() for x in plain):
            return "its parameters have been freed"
        return None

    @functools.cached_property
    def _root_and_prefix(self) -> tuple[nn.Module | None, str]:
        if self._traced.anchor is None:
            return None, ""
        given = self.step.root if self.step else None
        local = self._traced.anchor[1]
        for root in [
            given,
            self.within.root if self.within else None,
            modules.outermost(),
            *_roots,
        ]:
            for name, x in (
                root.named_parameters(remove_duplicate=False) if root is not None else ()
            ):
                if x is self._anchor and f".{name}".endswith(f".{local}"):
                    return root, name.removesuffix(local)
        return None, ""

    @property
    def root(self) -> nn.Module | None:  # type: ignore[override]
        return self._root_and_prefix[0]

    def _from_root(self, place: Place) -> Place:
        module = (self._root_and_prefix[1] + (place.module or "")).rstrip(".")
        return replace(place, module=module or None)


def _start_backward(kept: dict[str, Any], numbers: dict[int, int], gradients: Any) -> None:
    if call := kept.get(_CALL):
        call._is_in_backward, call.may_overflow = True, scaler.is_scaled_backward()
        for position, number in numbers.items():
            call.note_gradient(number, gradients[position])


def find_call() -> GraphCall | None:
    """The call whose forward or backward is running. Generated modules import this."""
    if (call := this_thread.graph_call) is not None:
        return call
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node.metadata.get(_CALL) or _ScaledOrNot.current()


class _ScaledOrNot:
    """For a second backward pass through a graph, whose call is gone."""

    may_overflow = True

    @classmethod
    def current(cls) -> Any:
        return cls() if scaler.is_scaled_backward() else None

    def holds(self, failure: Failure) -> bool:
        return failure.site.automatic == "gradient"

    def error(self, failure: Failure) -> BaseException:
        return failure.error()
