"""Inductor's wrapper code: pass the record to kernels, and put the guard around the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from .._install.patches import Function
from .._runtime.wrapper_calls import TEST_ON_HOST
from . import aot_code, client, host_code
from .buffers import Report
from .exposure import protect_exposed
from .host_code import DEVICE_RECORD
from .state import state_of


def codegen(original: Function, graph: GraphLowering) -> Any:
    if not state_of(graph):
        return original(graph)
    options = {
        # Overlapped launches wait only for the buffers that Inductor knows of, not for the record.
        "triton.enable_pdl": False,
        "custom_should_partition_ops": [*config.custom_should_partition_ops, TEST_ON_HOST.name()],
    }
    with config.patch(options):
        wrapper_code, kernel_code = original(graph)
    if graph.aot_mode and graph.cpp_wrapper:
        wrapper_code.value = aot_code.let_text_reach_python(wrapper_code.value)
    return wrapper_code, kernel_code


def unless_record(
    original: Function, wrapper: PythonWrapperCodegen, workspace: WorkspaceArg
) -> None:
    if workspace.outer_name != DEVICE_RECORD:
        original(wrapper, workspace)


def _passes(call_args: Sequence[object], name: str) -> bool:
    return any(isinstance(arg, str) and arg == name for arg in call_args)


def kernel_call(
    original: Function,
    wrapper: PythonWrapperCodegen,
    kernel_name: str,
    call_args: Sequence[object],
    **k: object,
) -> None:
    if _passes(call_args, DEVICE_RECORD):
        host_code.declare_device_record(wrapper)
        if isinstance(getattr(V.graph.scheduler.current_node, "node", None), Report):
            kernel_name = host_code.report_kernel(kernel_name)
    elif _passes(call_args, host_code.cpu_record_address()):
        host_code.declare_cpu_record(wrapper)
    original(wrapper, kernel_name, call_args, **k)


def tuning_call(
    original: Function,
    wrapper: PythonWrapperCodegen,
    kernel_name: str,
    call_args: Sequence[object],
    **k: object,
) -> None:
    """Compile-time tuning runs on random data. Each kernel gets a record that nobody reads."""
    if config.triton.autotune_at_compile_time and _passes(call_args, DEVICE_RECORD):
        wrapper.kernel_autotune_calls.writeline(
            f"{DEVICE_RECORD} = torch.zeros({host_code.record_size()}, "
            f"dtype=torch.int64, device='{k['device']}')"
        )
    original(wrapper, kernel_name, call_args, **k)


def end_of_module(
    original: Function, wrapper: PythonWrapperCodegen, module: IndentedBuffer
) -> None:
    if (state := state_of(V.graph)) and (state.sites or state.device or state.reads_cpu_record):
        module.writelines(host_code.module_footer(state))
    original(wrapper, module)


def post_compile(
    original: Function, compiled: CompiledFxGraph, *args: object, **kwargs: object
) -> None:
    """A replayed CUDA graph runs none of the module's code, so it needs a guard of its own."""
    asserts = getattr(compiled.current_callable, "device_asserts", None)
    original(compiled, *args, **kwargs)
    is_guarded = hasattr(compiled.current_callable, "device_asserts")
    if asserts and compiled.cudagraph_info and not is_guarded:
        compiled.current_callable = asserts.guard(compiled.current_callable)
    protect_exposed(compiled)
    client.current.get().loaded(compiled)
