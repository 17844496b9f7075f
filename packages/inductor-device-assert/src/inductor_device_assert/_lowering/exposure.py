"""What a compiled graph could still do after an earlier call in a `deferred()` block has failed.

Outside a block, a graph with no checks compiles to stock's code. If that writes to an input or uses
an index, it gets a Dynamo guard that fails inside a block, where it is compiled again to read the
status. What stays exposed, such as a custom op that writes, makes the host wait first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, eval_frame
from torch._dynamo.guards import GuardBuilder
from torch._guards import CompileContext, Guard
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch.fx import GraphModule

from .._install.patches import Function
from .._ir import hazards
from .._ir.fx import all_nodes, graphs
from .._runtime import threads
from .._runtime.deferred_block import open_blocks
from .._runtime.exposed import wait_after, wait_first
from . import client
from .partition import BACKWARD_INDEXES
from .state import CPP, TRITON, generator, protected_kinds, state_of, written_after_the_graph

_REPLACED = "<replaced for a block>"
_EXPOSURE = "assert_exposure"
"""On a `CompiledFxGraph`, which caches pickle: so it holds only builtin types."""

_curable: weakref.WeakKeyDictionary[CompileContext, set[str]] = weakref.WeakKeyDictionary()
"""For a frame that Dynamo is compiling, the kinds of kernel that a block would have protected."""


def devices_to_protect(gm: GraphModule) -> list[torch.device]:
    """Where a graph that is compiled now should read the status, even if it has no checks."""
    if not (kinds := protected_kinds()):
        return []
    found = _indexing_devices(gm)
    found += [d for d in hazards.writing_devices(gm.graph) if generator(d) == TRITON]
    return [device for device in found if generator(device) in kinds]


def _indexing_devices(gm: GraphModule) -> list[torch.device]:
    return [device for module in graphs(gm) for device in hazards.unsafe_devices(module.graph)]


def note_exposure(
    original: Function,
    compiled: CompiledFxGraph,
    call: object,
    graph: GraphLowering,
    gm: GraphModule,
    *args: object,
    **kwargs: object,
) -> None:
    original(compiled, call, graph, gm, *args, **kwargs)
    client.current.get().after_lowering(compiled, gm)
    state, nodes = state_of(graph), all_nodes(gm)
    if state is None:
        inputs = [graph.graph_inputs.get(name) for name in graph.mutated_inputs]
        written = {x.get_device_or_error() for x in inputs if isinstance(x, ir.IRNode)}
        writes, indexing = bool(inputs), set(_indexing_devices(gm))
    else:
        written, writes, indexing = state.unmasked_on, bool(state.unmasked_on), state.ungated_on
    writes |= any(map(hazards.acts_on_the_world, nodes))
    # Backward can't be compiled again by itself, so forward asks for it.
    curable = {
        generator(d) for d in (*indexing, *gm.graph.output_node().meta.get(BACKWARD_INDEXES, ()))
    }
    if state is None or state.device is None:
        curable |= {TRITON} & set(map(generator, written))
    is_exposed = writes or bool(indexing) or any(map(hazards.is_opaque_hazard, nodes))
    later = () if graph.is_backward else written_after_the_graph()
    vars(compiled)[_EXPOSURE] = is_exposed, writes, curable & {CPP, TRITON}, later


def protect_exposed(compiled: CompiledFxGraph) -> None:
    """This is called for a graph from a cache too."""
    is_exposed, writes, curable, later = vars(compiled).get(_EXPOSURE, (False, False, set(), ()))
    if later and compiled.current_callable is not None:
        compiled.current_callable = wait_after(compiled.current_callable, later)
    if is_exposed and compiled.current_callable is not None:
        written = tuple(compiled.mutated_input_idxs)
        compiled.current_callable = wait_first(compiled.current_callable, writes, written)
    if curable and (context := CompileContext.try_get()):
        _curable.setdefault(context, set()).update(curable)


def add_guard(original: Function, builder: GuardBuilder, guard: Guard) -> None:
    original(builder, guard)
    context = CompileContext.try_get()
    if missing := _curable.get(context, set()) - protected_kinds() if context else set():
        is_stale = partial(_is_stale, missing, weakref.ref(builder.f_code))
        guard_on(builder, guard, is_stale, "not inside a deferred() block", always=False)
    if not threads.in_backward() and any(map(_is_replaced, _entries(builder.f_code))):
        is_too_new = partial(_is_too_new, torch.autograd._get_sequence_nr())
        guard_on(
            builder, guard, is_too_new, "not recomputing a checkpoint from before this code", True
        )


def _is_stale(missing: set[str], code: Any) -> bool:
    if missing.isdisjoint(protected_kinds()):
        return False
    # At its limit, Dynamo would run the frame in eager.
    has_room = sum(not _is_replaced(entry) for entry in _entries(code())) < config.recompile_limit
    is_allowed = eval_frame._stance.stance == "default" and not config.error_on_recompile
    return has_room and is_allowed and may_compile_here()


def _is_too_new(compiled_at: int) -> bool:
    """A checkpoint must recompute with the code that ran in forward, which saves other tensors."""
    node = torch._C._current_autograd_node()
    return node is not None and node._sequence_nr() < compiled_at


def _entries(code: CodeType) -> list[Any]:
    return eval_frame._debug_get_cache_entry_list(code)


def _is_replaced(entry: Any) -> bool:
    return _REPLACED in entry.guard_manager.id_matched_objs


def may_compile_here() -> bool:
    return not (threads.in_backward() or threads.may_be_capturing())


def guard_on(
    builder: GuardBuilder, guard: Guard, is_stale: Callable[[], bool], reason: str, always: bool
) -> None:
    """Unless `always`, the code is never stale while no block is open, which is quick to tell.

    Saved guards stay stock's, so that they load without the package.
    """
    guards = weakref.ref(builder.guard_manager)

    def passes(scope: object) -> bool:
        if not ((always or open_blocks) and is_stale()):
            return True
        # Dynamo counts towards its limit on recompiles only the entries whose objects are the
        # frame's. The user did not ask for this one, so give it an object that no frame has.
        guards().id_matched_objs[_REPLACED] = weakref.ref(guard_on)  # type: ignore[union-attr]
        return False

    if not builder.save_guards:
        builder.get_global_guard_manager().add_lambda_guard(passes, [reason], guard.user_stack)
