"""Triton that reads and writes the record, which a kernel takes as one more argument."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.triton import TritonCSEVariable, TritonKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V

from .._install.patches import Function
from .._ir.message import ascii_text
from .._runtime import layout
from .._runtime.wrapper_calls import scratch_record
from . import host_code
from .buffers import Report
from .state import State, current, state_of

_ARGUMENT = "record_ptr"
_LARGE = 1 << 21


class _Kernel:
    traps = False


def codegen_kernel(
    original: Function, kernel: TritonKernel, *args: object, **kwargs: object
) -> str:
    only_reads = not (kernel.args.output_buffers or kernel.args.inplace_buffers)
    if only_reads and kernel.args.workspace_args and len(kernel.numels) == 2 and state_of(V.graph):
        # With one load in flight for each thread, it would get half of the memory's bandwidth.
        is_large = V.graph.sizevars.statically_known_geq(kernel.numels["x"], _LARGE)
        if is_large and _may_use_ptx(kernel):
            kernel.min_elem_per_thread = max(kernel.min_elem_per_thread, 16)
    if not ((state := state_of(V.graph)) and state.part(_Kernel, kernel).traps):
        return original(kernel, *args, **kwargs)
    # This flag is also what makes Triton keep `tl.device_assert`.
    with config.patch(assert_indirect_indexing=True):
        return original(kernel, *args, **kwargs)


def bench(
    original: Function, tuner: CachingAutotuner, launcher: object, *args: object, **kwargs: object
) -> float:
    """Tune on one scratch copy of the record. A copy in each timed run would blur the times."""
    mutated = tuner.mutated_arg_names
    if _ARGUMENT not in mutated:
        return original(tuner, launcher, *args, **kwargs)
    scratch, position = list(args), tuner.fn.arg_names.index(_ARGUMENT)
    scratch[position] = scratch_record(args[position], sum(map(torch.is_tensor, args)) == 1)
    tuner.mutated_arg_names = [name for name in mutated if name != _ARGUMENT]
    try:
        return original(tuner, launcher, *scratch, **kwargs)
    finally:
        tuner.mutated_arg_names = mutated


def imports(original: Function) -> str:
    ours = "from inductor_device_assert._runtime import kernels as checks\n"
    return original() + ours if state_of(V.graph) else original()


def _record(kernel: TritonKernel) -> str:
    state = current()
    if all(arg.inner_name != _ARGUMENT for arg in kernel.args.workspace_args):
        kernel.args.workspace_args.append(
            WorkspaceArg(
                count=sympy.Integer(state.layout.size),
                zero_mode=WorkspaceZeroMode.ZERO_ON_CALL,  # So tuning runs get a scratch copy.
                device=V.graph.get_current_device_or_throw(),
                outer_name=host_code.DEVICE_RECORD,
                inner_name=_ARGUMENT,
                dtype=torch.int64,
            )
        )
    return _ARGUMENT


def _may_use_ptx(kernel: TritonKernel) -> bool:
    """A template may give its warps different jobs, and then a thread's share is unknown."""
    on_nvidia = V.graph.get_current_device_or_throw().type == "cuda" and not torch.version.hip
    return on_nvidia and not isinstance(kernel, TritonTemplateKernel)


def check(
    kernel: TritonKernel,
    offset: sympy.Expr,
    element: sympy.Expr,
    ok: TritonCSEVariable,
    values: list[TritonCSEVariable],
    code: str,
) -> None:
    """Only a thread or block that holds a failure goes on to work out where it is."""
    indexing = kernel.indexing(offset, dense_indexing=True)
    in_range = f" & {indexing.mask_str}" if indexing.has_mask() else ""
    index = kernel.indexing(element, dense_indexing=True).index_str
    bad = kernel.cse.newvar(dtype=torch.bool, shape=ok.shape)
    shown = "".join(f"{value}, " for value in values)
    lines, arguments = kernel.stores, f"{_record(kernel)}, {code}, {bad}, {index}"
    lines.writeline(f"{bad} = (({ok} == 0){in_range}) & tl.full([1], True, tl.int1)")
    if _may_use_ptx(kernel):
        lines.writeline(f"checks.fail_by_thread({arguments}, ({shown}))")
    else:
        lines.writeline(f"if checks.in_block({bad}):")
        lines.writeline(f"    checks.fail({arguments}, ({shown}))")
    if not kernel.inside_reduction:
        kernel.outside_loop_vars.update([ok, *values])


def passed(kernel: TritonKernel, code: str) -> TritonCSEVariable:
    ones = ["1"] * kernel.triton_tensor_ndim()
    line = f"tl.broadcast_to(checks.passed({_record(kernel)}, {code}), [{', '.join(ones)}])"
    return kernel.cse.generate(kernel.loads, line, dtype=torch.bool, shape=tuple(ones))


@contextmanager
def only_if_passed(kernel: TritonKernel, code: str) -> Iterator[None]:
    line = f"checks.passed({_record(kernel)}, {code})"
    flag = kernel.cse.generate(kernel.loads, line, dtype=torch.bool, shape=())
    kernel.stores.writeline(f"if {flag}:")
    with kernel.stores.indent():
        yield


def rounded(kernel: TritonKernel, x: TritonCSEVariable, dtype: torch.dtype) -> TritonCSEVariable:
    line = f"{x}.to({triton_type(dtype)}).to(tl.float32)"
    result = kernel.cse.generate(kernel.compute, line, dtype=torch.float32, shape=x.shape)
    result.update_on_args("to_dtype", (x,), {})
    return result


def report(kernel: TritonKernel, node: Report, state: State) -> None:
    state.part(_Kernel, kernel).traps = True
    lines = kernel.stores
    lines.writeline(f"trap = checks.report({_record(kernel)}, {node.code}, {node.ends_call})")
    for number in range(layout.number(node.since), layout.number(node.code)):
        text = ascii_text(state.sites[number])
        lines.writeline(f'tl.device_assert(trap != {layout.code(number)}, "{text}")')
