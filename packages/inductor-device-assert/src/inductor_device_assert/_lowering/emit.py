"""Kernel code: turn loads and stores of the nodes in `buffers` into accesses to the record."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import CSEProxy, CSEVariable
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V

from .._install.patches import Function
from .._ir.conditions import HALF
from . import emit_cpp, emit_triton
from .buffers import Check, Gate, Report
from .state import state_of


@dataclass
class _Emitted:
    """For one kernel."""

    values: list[CSEVariable] = field(default_factory=list)
    """The values to show that have been stored ahead of a check's condition."""


def _language(kernel: object) -> Any:
    return emit_triton if isinstance(kernel, TritonKernel) else emit_cpp


def _argument(kernel: Any, code: int) -> str:
    """Inductor's way to pass a constant at launch, which it uses for random seeds' offsets."""
    return kernel.args.seed_offset("check_code", code)


def load(original: Function, proxy: CSEProxy, name: str, index: sympy.Expr) -> Any:
    if state_of(V.graph) and isinstance(node := V.graph.name_to_buffer.get(name), Gate):
        return _language(proxy.kernel).passed(proxy.kernel, _argument(proxy.kernel, node.code))
    return original(proxy, name, index)


def store(
    original: Function,
    proxy: CSEProxy,
    name: str,
    index: sympy.Expr,
    value: CSEVariable,
    mode: object = None,
) -> None:
    state = state_of(V.graph)
    kernel: Any = proxy.kernel
    node = state and V.graph.name_to_buffer.get(name)
    if isinstance(node, Check):
        # Inductor takes a node with no store to be in another kernel. It would then write what the
        # node reads to memory, perhaps over a result that has reused that memory.
        kernel.store_buffer_names.add(name)
        kernel.must_keep_buffers.add(name)
    if state and isinstance(node, Check):
        values = state.part(_Emitted, kernel).values
        if len(values) < len(node.shown):
            values.append(value)
        else:
            state.part(_Emitted, kernel).values = []
            code = _argument(kernel, node.code)
            _language(kernel).check(kernel, index, node.element(index), value, values, code)
    elif state and isinstance(node, Report):
        emit_triton.report(kernel, node, state)
    elif state and name in state.masked_writes:
        with emit_triton.only_if_passed(kernel, _argument(kernel, state.masked_writes[name])):
            original(proxy, name, index, value, mode)
    else:
        original(proxy, name, index, value, mode)


def to_dtype(
    original: Function,
    proxy: CSEProxy,
    x: CSEVariable,
    dtype: torch.dtype,
    *args: object,
    **kwargs: object,
) -> Any:
    options = dict(zip(("src_dtype", "use_compute_types"), args, strict=False), **kwargs)
    source, kernel = options.get("src_dtype"), proxy.kernel
    is_as_stored = source in HALF and not options.get("use_compute_types", True)
    in_check = isinstance(getattr(kernel.current_node, "node", None), Check)
    if is_as_stored and in_check and dtype == torch.float32:
        return _language(kernel).rounded(kernel, x, source)
    return original(proxy, x, dtype, *args, **kwargs)
