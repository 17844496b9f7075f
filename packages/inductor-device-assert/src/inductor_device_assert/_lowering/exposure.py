"""What a compiled graph could still do after an earlier call in a `deferred()` block has failed.

Outside a block, a graph with no checks compiles to stock's code. If that writes to an input or uses
an index, it gets a Dynamo guard that fails inside a block, where it is compiled again to read the
status. What stays exposed, such as a custom op that writes, makes the host wait first.
"""

from __future__ import annotations

import weakref
from functools import partial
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
from .._runtime.exposed import wait_first
from .partition import BACKWARD_INDEXES
from .state import CPP, TRITON, generator, protected_kinds, state_of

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
    vars(compiled)[_EXPOSURE] = is_exposed, writes, curable & {CPP, TRITON}


def protect_exposed(compiled: CompiledFxGraph) -> None:
    """This is called for a graph from a cache too."""
    is_exposed, writes, curable = vars(compiled).get(_EXPOSURE, (False, False, set()))
    if is_exposed and compiled.current_callable is not None:
        written = tuple(compiled.mutated_input_idxs)
        compiled.current_callable = wait_first(compiled.current_callable, writes, written)
    if curable and (context := CompileContext.try_get()):
        _curable.setdefault(context, set()).update(curable)


def add_guard(original: Function, builder: GuardBuilder, guard: Guard) -> None:
    """Saved guards stay stock's, so that they load without the package."""
    original(builder, guard)
    context = CompileContext.try_get()
    missing = _curable.get(context, set()) - protected_kinds() if context else set()
    if missing and not builder.save_guards:
        test = partial(_may_run, missing, weakref.ref(builder.guard_manager))
        reason = ["not inside inductor_device_assert.deferred()"]
        builder.get_global_guard_manager().add_lambda_guard(test, reason, guard.user_stack)


def _may_run(missing: set[str], guards: Any, scope: object) -> bool:
    if not open_blocks or missing.isdisjoint(protected_kinds()) or not _may_compile():
        return True
    # The new code serves outside a block too. Dynamo counts towards its limit on recompiles only
    # the entries whose objects are the frame's, so give this one an object that no frame has.
    guards().id_matched_objs["<deferred>"] = weakref.ref(_may_run)
    return False


def _may_compile() -> bool:
    """A checkpoint must recompute in backward with the code that ran in forward."""
    is_allowed = eval_frame._stance.stance == "default" and not config.error_on_recompile
    return is_allowed and torch._C._current_graph_task_id() < 0 and not threads.may_be_capturing()
