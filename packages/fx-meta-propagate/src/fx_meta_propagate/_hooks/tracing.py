"""Record each node's place while export traces a model."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.fx.traceback as fx_traceback
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from .. import _keys
from .._graphs import nodes
from .._inherit import STEERING, Meta, without
from .._module_stacks import Stack
from .._origin import annotation_of
from .._plain import plain
from . import frames

_ROOT = "_export_root"
# A true value for `preserve_node_meta`, which tells our own request from the user's or torch's.
_ONLY_FOR_US: Any = object()


class Asked(NamedTuple):
    """A guard as it was met while tracing. `_requirements.Guard` is its final form."""

    place: Meta
    essential: bool
    message: str | None = None
    #: True for a slice's test of a bound, whose two answers agree when its sides are equal.
    clamps: bool = False
    #: True if only the guards of an earlier trace have asked, so that a later asker knows better.
    replayed: bool = False
    #: True for a branch or a loop of the model's own.
    by_model: bool = False


@dataclass
class Export:
    """The state of the export in progress."""

    #: The tracer of the main graph. Each cond or loop body has another.
    tracer: Any = None
    #: The annotation around the running module call, which an Interpreter in it would hide.
    annotation: dict[str, Any] = field(default_factory=dict)
    #: Whether stock torch would be dropping annotations here, as non-strict export does.
    stock_drops_annotations: bool = False
    #: Who asked for each runtime assert, by ShapeEnv.
    requests: dict[Any, dict[Any, Meta]] = field(default_factory=dict)
    #: Who asked for each guard, by an expression and the value that it must have.
    guards: dict[tuple[Any, Any], Asked] = field(default_factory=dict)
    #: Requests whose module stack is still in Dynamo's form.
    from_dynamo: list[dict[str, Any]] = field(default_factory=list)
    nodes_by_name: dict[Graph, dict[str, Node]] = field(default_factory=dict)

    @property
    def in_python(self) -> bool:
        """Whether the model's Python is running. A graph being retraced has only a wrapper."""
        return self.tracer is not None and len(self.tracer.module_stack) > 1


current: ContextVar[Export | None] = ContextVar("export", default=None)


def export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Export]:
    """Run one of export's traces. This returns its result, and what was recorded on the way."""
    token = current.set(state := Export())
    meta = fx_traceback.get_current_meta()
    enable = fx_traceback.has_preserved_node_meta() or _ONLY_FOR_US
    try:
        with fx_traceback.preserve_node_meta(enable):
            if "custom" in meta:  # some versions of annotate() edit the caller's dict in place
                meta["custom"] = dict(meta["custom"])
            return original(*args, **kwargs), state
    finally:
        current.reset(token)


def call_module(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state, meta = current.get(), fx_traceback.get_current_meta()
    if state is None or "from_node" in meta:  # the latter: inside an Interpreter already
        return original(*args, **kwargs)
    outer, state.annotation = state.annotation, dict(annotation_of(meta))
    try:
        return original(*args, **kwargs)
    finally:
        state.annotation = outer


def create_node(original: Callable[..., Node], tracer: Any, /, *args: Any, **kwargs: Any) -> Node:
    state = current.get()
    if state is None:
        return original(tracer, *args, **kwargs)
    state.tracer = state.tracer or tracer
    if tracer is state.tracer:
        state.stock_drops_annotations = fx_traceback.has_preserved_node_meta() is _ONLY_FOR_US
    wants_trace, tracer.record_stack_traces = tracer.record_stack_traces, False
    try:
        node = original(tracer, *args, **kwargs)
    finally:
        tracer.record_stack_traces = wants_trace
    if node.op in ("placeholder", "output"):
        # Re-export fails if an input's old annotation differs from the one around the new export.
        node.meta.pop("custom", None)
        return node
    complete(node.meta, state, frames.walk(export.__code__))
    if not wants_trace:
        node.meta.pop("stack_trace", None)
    if state.in_python:
        node.meta["nn_module_stack"] = (
            _named_types(tracer.module_stack)
            if tracer is state.tracer
            else module_stack(state, node.meta["nn_module_stack"])
        )
    return node


def complete(meta: dict[str, Any], state: Export, stack: frames.Stack) -> None:
    """Add what the Python stack knows to `meta`, which holds what a running graph knows."""
    frame = stack.generated
    if frame and (node := frames.running_node(frame, frame.f_lineno, state.nodes_by_name)):
        _adopt(meta, node.meta)
    outside, known = frames.format_frames(stack.outside), meta.get("stack_trace", "")
    if known.startswith(outside.strip()):
        outside = ""
    if outside or stack.inside:
        known = known and f"  {known.strip()}\n"
        meta["stack_trace"] = (outside + known + frames.format_frames(stack.inside)).strip()
    if state.annotation:
        meta["custom"] = {**state.annotation, **annotation_of(meta)}
    if state.stock_drops_annotations and not STEERING.isdisjoint(annotation_of(meta)):
        # Inductor acts on these keys, so recording them would change the compiled program.
        meta["custom"] = without(meta["custom"], STEERING)


def _adopt(meta: dict[str, Any], inner: Meta) -> None:
    """Take over from a node whose generated code is being traced. Its modules are not ours."""
    annotation = {**annotation_of(meta), **annotation_of(inner)}
    keys = ("stack_trace", *_keys.unknown_to_torch())
    meta.update({key: copy.copy(inner[key]) for key in keys if inner.get(key) is not None})
    meta["custom"] = annotation


def module_stack(state: Export, inner: Stack) -> Stack:
    """The running modules, then those of `inner`, in the form that the finished graph has.

    `inner` comes from a cond or loop body. Dynamo traced that on its own, and keyed modules by id.
    """
    root = state.tracer
    stack = dict(root.module_stack)
    for key, (path, type_) in inner.items():
        module_id, at, call = key.partition("@")
        if module_id.isdigit():
            paths = root.module_id_cache.get(int(module_id)) or [
                path for proxy, path in root.proxy_paths.items() if id(proxy) == int(module_id)
            ]
            stack.update({path + at + call: (path, type_) for path in paths[:1]})
        elif (full := f"{_ROOT}.{_strip_root(path)}") in root.submodule_paths.values():
            stack.setdefault(full + at + call, (full, type_))
    return _named_types(
        {"L__self__" + _strip_root(k): (_strip_root(p), t) for k, (p, t) in stack.items()}
    )


def _strip_root(path: str) -> str:
    """Export traces the model as a child of a wrapper, under this name."""
    return path.removeprefix(_ROOT).removeprefix(".")


def name_modules(original: Callable[..., None], gm: GraphModule, root_cls: type) -> None:
    """Strict export renames the modules of Dynamo's main graph. The rest must follow suit."""
    original(gm, root_cls)
    state = current.get()
    if state is None:
        return
    entries: Stack = {}
    for node in nodes(gm):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = stack = _named_types(
                {k: (_strip_root(p), t) for k, (p, t) in stack.items() if p != _ROOT}
            )
            entries |= stack
    root = dict(list(entries.items())[:1])
    for request in state.from_dynamo:
        keys = request.get("nn_module_stack", ())
        request["nn_module_stack"] = root | {key: entries[key] for key in keys if key in entries}


def _named_types(stack: Stack) -> Stack:
    def name(cls: Any) -> Any:
        return f"{cls.__module__}.{cls.__qualname__}" if isinstance(cls, type) else cls

    return {key: (path, name(cls)) for key, (path, cls) in stack.items()}


def foreign_keys(annotation: Meta) -> list[str]:
    """During export, `torch.compiler.disable` annotates what it wraps, torch's own code too."""
    return [key for key in annotation if type(key) is str and key.startswith("_torchdynamo_")]


def drop_foreign_keys(module: Module) -> None:
    """Some versions write them into the very dict of the node being retraced, which that node
    shares with its copies. So they are deleted in place.
    """
    for gm in module.modules():
        for node in gm.graph.nodes if isinstance(gm, GraphModule) else ():
            annotation = node.meta.get("custom")
            if not isinstance(annotation, dict):
                continue
            for key in foreign_keys(annotation):
                del annotation[key]
            if not annotation:
                del node.meta["custom"]


def replace_unprintable(gm: GraphModule) -> None:
    """torch prints annotations with the graph, and Inductor prints each graph that it compiles."""
    seen: dict[int, tuple[Any, Any]] = {}  # Holding an object keeps its id from being reused.

    def printable(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value
            try:
                str(value), repr(value)
            except Exception:
                seen[id(value)] = value, plain(value)
        return seen[id(value)][1]

    for node in nodes(gm):
        if annotation := annotation_of(node.meta):
            node.meta["custom"] = {printable(k): printable(v) for k, v in annotation.items()}
