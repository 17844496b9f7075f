"""Kernel code: turn loads and stores of the nodes in `nodes` into accesses to the record."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.codegen.common import CSEProxy
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.ops_handler import OpCounterCSE
from torch._inductor.virtualized import V

from ..._capture.conditions import HALF
from ..patches import Function, Patches
from . import emit_cpp, emit_triton
from .nodes import WATCH, Check, Gate, Report, Watch, is_kind
from .plan import plan_of


def apply(patches: Patches) -> None:
    patches.wrap(CSEProxy, "load", _load)
    patches.wrap(CSEProxy, "store", _store)
    patches.wrap(CSEProxy, "to_dtype", _to_dtype)
    patches.wrap(CSEProxy, "device_assert_async", _watch)
    patches.wrap(OpCounterCSE, "_default", _count)
    emit_cpp.apply(patches)
    emit_triton.apply(patches)


def _language(kernel: Any) -> Any:
    return emit_triton if isinstance(kernel, TritonKernel) else emit_cpp


def _argument(kernel: Any, code: int) -> str:
    """Inductor's way to pass a constant at launch, which it uses for random seeds' offsets."""
    return kernel.args.seed_offset("check_code", code)


def _load(original: Function, proxy: Any, name: str, index: Any) -> Any:
    if plan_of(V.graph) and isinstance(node := V.graph.name_to_buffer.get(name), Gate):
        return _language(proxy.kernel).passed(proxy.kernel, _argument(proxy.kernel, node.code))
    return original(proxy, name, index)


def _store(
    original: Function, proxy: Any, name: str, index: Any, value: Any, mode: Any = None
) -> None:
    plan, kernel = plan_of(V.graph), proxy.kernel
    node = plan and V.graph.name_to_buffer.get(name)
    if isinstance(node, (Check, Watch)):
        # A kernel tells its nodes by their stores. Were this one missing, what it reads would be
        # written to memory for it, perhaps over the result that has taken that memory.
        kernel.store_buffer_names.add(name)
        kernel.must_keep_buffers.add(name)
    if isinstance(node, Check):
        values = vars(kernel).setdefault("check_values", [])
        if len(values) < len(node.shown):
            values.append(value)
        else:
            del kernel.check_values
            code = _argument(kernel, node.code)
            _language(kernel).check(kernel, index, node.element(index), value, values, code)
    elif isinstance(node, Watch):
        pass
    elif plan and isinstance(node, Report):
        emit_triton.report(kernel, node, plan)
    elif plan and name in plan.masked_writes:
        with emit_triton.only_if_passed(kernel, _argument(kernel, plan.masked_writes[name])):
            original(proxy, name, index, value, mode)
    else:
        original(proxy, name, index, value, mode)


def _watch(original: Function, proxy: Any, value: Any, message: str) -> None:
    plan, kernel = plan_of(V.graph), proxy.kernel
    if plan is None or not message.startswith(WATCH):
        return original(proxy, value, message)
    # A value that is computed anew for each of its readers brings its watch each time.
    if (message, str(value)) not in (done := vars(kernel).setdefault("watches_done", set())):
        done.add((message, str(value)))
        _, kind, number = message.split()
        word = f"({_argument(kernel, 2 * (plan.layout.flags + int(number)) + 1)} >> 1)"
        # The handlers around the proxy may answer with a variable that they define only later.
        with V.set_ops_handler(proxy):
            _language(kernel).watch(kernel, is_kind(value, kind).value, word)
    return None


def _count(original: Function, counter: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Counted as ops, watches would have Inductor keep more values in memory."""
    if name == "device_assert_async" and args[1].startswith(WATCH):
        return None
    return original(counter, name, args, kwargs)


def _to_dtype(original: Function, proxy: Any, x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("src_dtype", "use_compute_types"), args, strict=False), **kwargs)
    source, kernel = options.get("src_dtype"), proxy.kernel
    is_as_stored = source in HALF and not options.get("use_compute_types", True)
    in_check = isinstance(getattr(kernel.current_node, "node", None), Check)
    if is_as_stored and in_check and dtype == torch.float32:
        return _language(kernel).rounded(kernel, x, source)
    return original(proxy, x, dtype, *args, **kwargs)
